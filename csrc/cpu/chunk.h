// Some texts of a batch, rewritten for pooling: as slots of distinct ids, with long runs cut short.
#pragma once

#include "filters.h"
#include "texts.h"

namespace fastcnn {

struct Chunk {
  int64_t first_text = 0;
  std::vector<int64_t> ids;  // by slot
  // These four are described in PoolJob.
  std::vector<int32_t> slots, origin, sizes;
  std::vector<int64_t> starts;

  Chunk() = default;

  template <class T>
  Chunk(const Texts& texts, int64_t begin, int64_t end, const std::vector<Filters<T>>& layers)
      : first_text(begin), sizes(end - begin), starts(end - begin) {
    int64_t widest = 0, left = 0, right = 0;
    for (const auto& layer : layers) {
      widest = std::max(widest, layer.width);
      left = std::max(left, layer.left);
      right = std::max(right, layer.right);
    }
    Slots distinct(std::min((end - begin) * texts.length, texts.rows) + 1);
    slots.reserve((end - begin) * (left + texts.length + right) + kLookahead);
    origin.reserve(slots.capacity());
    const auto append = [&](int32_t slot, int64_t position) {
      slots.push_back(slot);
      origin.push_back(static_cast<int32_t>(position));
    };

    for (int64_t b = begin; b < end; ++b) {
      const int64_t length =
          texts.lengths ? std::min(texts.lengths[b], texts.length) : texts.length;
      for (int64_t t = -left; t < 0; ++t) append(distinct.of(kOutside), t);
      starts[b - begin] = slots.size();
      for (int64_t t = 0, stop; t < length; t = stop) {
        const int64_t id = texts.id(b, t);
        for (stop = t + 1; stop < length && texts.repeats(b, stop);) ++stop;
        // `widest` copies of an id hold every distinct window of its run. The windows inside the
        // run tie, so only the first can win; the others that matter reach past its end.
        const int32_t slot = distinct.of(id);
        append(slot, t);
        for (int64_t at = std::max(t + 1, stop - widest + 1); at < stop; ++at) append(slot, at);
      }
      sizes[b - begin] = static_cast<int32_t>(slots.size() - starts[b - begin]);
      for (int64_t t = length; t < std::max(length + right, widest); ++t) {
        append(distinct.of(t < texts.length ? texts.id(b, t) : kOutside), t);
      }
    }
    slots.resize(slots.size() + kLookahead);
    ids = std::move(distinct.ids);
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
            const void* const* projections, Storage storage, T* features, int32_t* windows,
            int64_t stride) const {
    const int64_t at = first_text * stride + block.feature;
    kernels.pool({projections, storage, slots.data(), origin.data(), starts.data(), sizes.data(),
                  static_cast<int64_t>(sizes.size()), block.count, block.width, block.left,
                  block.right, padded_bias, features + at, windows ? windows + at : nullptr,
                  stride});
  }
};

// Cuts a batch into chunks of about `positions`, and into at least `fewest`. For each it calls
// prepare(begin, end), then work(prepared, task) for each of `tasks`. Only one chunk per thread
// exists at a time, so that memory does not grow with the batch.
template <class Prepare, class Work>
void run_chunks(const Texts& texts, int64_t positions, int64_t fewest, int64_t tasks,
                int64_t threads, const Prepare& prepare, const Work& work) {
  const int64_t wanted = std::max(fewest, ceil_div(texts.batch * texts.length, positions));
  const int64_t chunks = std::min(wanted, texts.batch);
  for (int64_t first = 0; first < chunks; first += threads) {
    const int64_t count = std::min(threads, chunks - first);
    std::vector<decltype(prepare(0, 0))> wave(count);
    run_tasks(count, threads, [&](int64_t i) {
      wave[i] = prepare(texts.batch * (first + i) / chunks, texts.batch * (first + i + 1) / chunks);
    });
    run_tasks(count * tasks, threads, [&](int64_t i) { work(wave[i % count], i / count); });
  }
}

}  // namespace fastcnn
