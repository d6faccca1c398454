// A chunk is some consecutive texts of a batch, rewritten for pooling. Ids become slots (see
// Slots), padding is written out, and a long run of one id is cut short.
#pragma once

#include "core/conv_pool/filters.h"
#include "core/conv_pool/texts.h"

namespace fastcnn {

// How far the layers' windows reach around a text.
struct Extent {
  int64_t widest = 0, left = 0, right = 0;  // the largest of any layer
  int64_t positions;                        // the most that a text takes, with its padding

  template <class T>
  Extent(const Texts& texts, const std::vector<Filters<T>>& layers) {
    for (const auto& layer : layers) {
      widest = std::max(widest, layer.width);
      left = std::max(left, layer.left);
      right = std::max(right, layer.right);
    }
    if (double(texts.length) + left + right > 1 << 30) {  // windows are numbered in int32
      throw std::length_error("a text of " + std::to_string(texts.length) +
                              " positions with padding " + std::to_string(std::max(left, right)) +
                              " is over 2^30");
    }
    positions = left + std::max(texts.length + right, widest);
  }
};

struct Chunk {
  int64_t first_text = 0;
  std::vector<int64_t> ids;  // by slot
  // These four are described in PoolJob.
  std::vector<int32_t> slots, origin, sizes;
  std::vector<int64_t> starts;

  Chunk() = default;

  // `texts` is a copy, so that it stays in registers.
  template <class T>
  Chunk(const Texts texts, int64_t begin, int64_t end, const std::vector<Filters<T>>& layers)
      : first_text(begin), sizes(end - begin), starts(end - begin) {
    const auto [widest, left, right, positions] = Extent(texts, layers);
    Slots distinct((end - begin) * texts.length, texts.rows);
    const int64_t most = (end - begin) * positions;
    const Scratch memory(2 * most * sizeof(int32_t));
    int32_t *const slot_list = memory.as<int32_t>(), *const origin_list = slot_list + most;
    int64_t count = 0;
    const auto append = [&](int32_t slot, int64_t position) {
      slot_list[count] = slot;
      origin_list[count++] = static_cast<int32_t>(position);
    };

    for (int64_t b = begin; b < end; ++b) {
      const int64_t length = texts.length_of(b);
      for (int64_t t = -left; t < 0; ++t) append(distinct.of(kOutside), t);
      starts[b - begin] = count;
      for (int64_t t = 0, stop; t < length; t = stop) {
        const int64_t id = texts.id(b, t);
        for (stop = t + 1; stop < length && texts.repeats(b, stop);) ++stop;
        // `widest` copies of an id hold every distinct window of its run. The windows inside the
        // run tie, so only the first can win; the others that matter reach past its end.
        const int32_t slot = distinct.of(id);
        append(slot, t);
        for (int64_t at = std::max(t + 1, stop - widest + 1); at < stop; ++at) append(slot, at);
      }
      sizes[b - begin] = static_cast<int32_t>(count - starts[b - begin]);
      for (int64_t t = length; t < std::max(length + right, widest); ++t) {
        append(distinct.of(t < texts.length ? texts.id(b, t) : kOutside), t);
      }
    }
    slots.resize(count + kLookahead);
    std::copy_n(slot_list, count, slots.begin());
    origin.assign(origin_list, origin_list + count);
    ids = distinct.ids();
  }

  template <class T>
  int64_t count_windows(const Filters<T>& block) const {
    int64_t count = 0;
    for (const int32_t size : sizes) count += block.windows(size);
    return count;
  }

  // `features` and `windows` are those of the whole batch, `stride` wide.
  template <class T>
  void pool(const Kernels<T>& kernels, const Filters<T>& block, const T* padded_bias,
            const void* const* projections, bool beyond_cache, T* features, int32_t* windows,
            int64_t stride) const {
    const int64_t at = first_text * stride + block.feature;
    kernels.pool({projections, beyond_cache, slots.data(), origin.data(), starts.data(),
                  sizes.data(), static_cast<int64_t>(sizes.size()), block.count, block.width,
                  block.left, block.right, padded_bias, block.relu, features + at,
                  windows ? windows + at : nullptr, stride});
  }
};

template <class T>
int64_t count_chunks(const Texts& texts, const std::vector<Filters<T>>& layers, int64_t positions) {
  return std::min(ceil_div(texts.batch * Extent(texts, layers).positions, positions), texts.batch);
}

// How many chunks, of `tasks` each, keep some threads busy.
inline int64_t chunks_to_occupy(int64_t threads, const Texts& texts, int64_t tasks) {
  // Cutting costs a float input nothing, as it has no tokens to share.
  const int64_t tasks_per_thread = threads == 1 ? 1 : texts.ids ? 2 : 6;
  return std::min(ceil_div(tasks_per_thread * threads, tasks), texts.batch);
}

// Cuts a batch into `chunks`. For each it calls prepare(begin, end), then work(prepared, task) for
// each of `tasks`. Only one chunk per thread exists at a time, so that memory does not grow with
// the batch.
template <class Prepare, class Work>
void run_chunks(const Texts& texts, int64_t chunks, int64_t tasks, Threads threads,
                const Prepare& prepare, const Work& work) {
  for (int64_t first = 0; first < chunks; first += threads.count()) {
    const int64_t count = std::min(threads.count(), chunks - first);
    std::vector<decltype(prepare(0, 0))> prepared(count);
    threads.run_tasks(count, [&](int64_t i) {
      prepared[i] =
          prepare(texts.batch * (first + i) / chunks, texts.batch * (first + i + 1) / chunks);
    });
    threads.run_tasks(count * tasks, [&](int64_t i) { work(prepared[i % count], i / count); });
  }
}

}  // namespace fastcnn
