// Forward: project each distinct token once onto a block of filters, then gather, add and pool.
#include "conv_pool_forward.h"

#include <torch/csrc/stable/library.h>

#include "screening.h"

namespace fastcnn {
namespace {

// A longer chunk repeats more tokens, but its projections leave the cache. Short rows are cheaper
// to project again than to fetch, and a float input repeats nothing.
int64_t positions_per_chunk(const Texts& texts) {
  return texts.ids ? std::clamp<int64_t>(16 * texts.dim * texts.dim, 1 << 11, 1 << 16) : 1 << 11;
}

// The most filters whose projections stay in the L2 cache, unless that leaves the product too
// narrow to be efficient, or the threads too few tasks.
int64_t block_size(int64_t width, int64_t length, int64_t bytes_per_tap, int64_t features,
                   int64_t threads) {
  int64_t size = kLargestBlock;
  const int64_t fewest = length < 6 * (width - 1) ? 32 : 16;  // short texts go tap by tap
  while (size > fewest && size * width > 64 && size * width * bytes_per_tap > 768 << 10) size /= 2;
  while (size > 16 && threads > 1 && features < 3 * threads * size) size /= 2;
  return size;
}

template <class T>
struct Gathered {
  Chunk chunk;
  Rows<T> rows;
  QuantizedRows quantized;
};

// Pools a block whose projections are `count` consecutive rows.
template <class T>
void pool_rows(const Kernels<T>& kernels, const Chunk& chunk, const Filters<T>& block,
               const T* rows, int64_t count, int64_t columns, T* features, int32_t* windows,
               int64_t stride) {
  const Scratch pointers(count * sizeof(void*));
  const void** projections = pointers.as<const void*>();
  for (int64_t slot = 0; slot < count; ++slot) projections[slot] = rows + slot * columns;
  T bias[kLargestBlock] = {};
  if (block.bias) std::copy_n(block.bias, block.count, bias);
  chunk.pool(kernels, block, bias, projections, Storage::native, features, windows, stride);
}

template <class T>
void project_and_pool(const Kernels<T>& kernels, const Gathered<T>& gathered,
                      const Filters<T>& block, int64_t dim, T* features, int32_t* windows,
                      int64_t stride) {
  const int64_t count = gathered.chunk.ids.size(), columns = block.columns(kernels.lanes);
  const Scratch memory((dim + count) * columns * sizeof(T) + kOverread);
  T *panel = memory.as<T>(), *projected = panel + dim * columns;
  kernels.pack(block.weights, block.count, block.width, dim, block.conv1d, panel, columns);
  kernels.project(gathered.rows.pointers.data(), count, dim, panel, columns, columns, projected);
  pool_rows(kernels, gathered.chunk, block, projected, count, columns, features, windows, stride);
}

// Texts barely longer than the filters have fewer windows than tokens. This scores the windows
// themselves, in the same order of operations, and pools them as tokens under filters of width 1.
template <class T>
void score_and_pool(const Kernels<T>& kernels, const Gathered<T>& gathered, Filters<T> block,
                    int64_t dim, T* features, int32_t* windows, int64_t stride) {
  const Chunk& chunk = gathered.chunk;
  Chunk scored;
  scored.first_text = chunk.first_text;
  std::vector<int64_t> starts;
  for (size_t text = 0; text < chunk.sizes.size(); ++text) {
    scored.starts.push_back(starts.size());
    scored.sizes.push_back(block.windows(chunk.sizes[text]));
    for (int64_t t = 0; t < scored.sizes.back(); ++t) {
      scored.slots.push_back(starts.size());
      starts.push_back(chunk.starts[text] - block.left + t);
      scored.origin.push_back(chunk.origin[starts.back()] + block.left);
    }
  }
  scored.slots.resize(starts.size() + kLookahead);

  const int64_t count = starts.size(), pitch = block.columns(kernels.lanes);
  const int64_t columns = round_up(block.count, kernels.lanes), size = count * columns;
  const Scratch memory((dim * pitch + 2 * size) * sizeof(T));
  T *panel = memory.as<T>(), *scores = panel + dim * pitch, *addend = scores + size;
  kernels.pack(block.weights, block.count, block.width, dim, block.conv1d, panel, pitch);
  std::vector<const T*> rows(count);
  for (int64_t tap = 0; tap < block.width; ++tap) {
    for (int64_t i = 0; i < count; ++i)
      rows[i] = gathered.rows.pointers[chunk.slots[starts[i] + tap]];
    kernels.project(rows.data(), count, dim, panel + tap * block.count, pitch, columns,
                    tap ? addend : scores);
    for (int64_t i = 0; tap && i < size; ++i) scores[i] += addend[i];
  }
  block.width = 1, block.left = block.right = 0;
  pool_rows(kernels, scored, block, scores, count, columns, features, windows, stride);
}

std::tuple<Tensor, Tensor> conv_pool_forward(int64_t level, std::optional<Tensor> ids, Tensor table,
                                             std::optional<Tensor> static_table,
                                             std::vector<Tensor> weights,
                                             std::vector<Tensor> biases,
                                             std::optional<Tensor> lengths,
                                             std::vector<int64_t> padding) {
  const Texts texts(ids, table, static_table, lengths);
  const auto run = [&](auto zero) -> std::tuple<Tensor, Tensor> {
    using T = decltype(zero);
    const auto layers = read_layers<T>(weights, biases, padding);
    const Tensor features = allocate(table, {texts.batch, count_features(layers)}, kDtype<T>);
    const Tensor windows = allocate(table, {texts.batch, count_features(layers)}, ScalarType::Int);
    pool_features(level, texts, layers, write<T>(features), write<int32_t>(windows));
    return {features, windows};
  };
  return is_double(table) ? run(0.0) : run(0.0f);
}

}  // namespace

template <class T>
void pool_features(int64_t level, const Texts& texts, const std::vector<Filters<T>>& layers,
                   T* features, int32_t* windows) {
  const Kernels<T>& kernels = kernels_at<T>(level);
  [[maybe_unused]] const Screen* screen = screen_at(level);
  const int64_t stride = count_features(layers), taps = count_taps(layers), dim = texts.dim;
  const int64_t positions = texts.batch * texts.length;
  const int64_t chunk_positions = positions_per_chunk(texts);
  const double vectors = double(taps) / kernels.lanes + layers.size();
  const int64_t threads = threads_for((positions + 8) * vectors * (dim + 8));
  const int64_t distinct = std::min({positions, chunk_positions, texts.rows});
  const auto blocks = split(layers, dim, [&](int64_t width) {
    return block_size(width, texts.length, (distinct + dim) * sizeof(T), stride, threads);
  });
  const int64_t tasks = blocks.size();

  run_chunks(
      texts, chunk_positions, threads == 1 ? 1 : ceil_div(2 * threads, tasks), tasks, threads,
      [&](int64_t begin, int64_t end) {
        Gathered<T> gathered{Chunk(texts, begin, end, layers), {}, {}};
        const Chunk& chunk = gathered.chunk;
        gathered.rows = Rows<T>(kernels, texts, chunk.ids);
        if constexpr (std::is_same_v<T, float>) {
          const int64_t count = chunk.ids.size();
          if (screen && screening_cost(count, end - begin, chunk.slots.size(), dim, taps) < count) {
            gathered.quantized = QuantizedRows(*screen, gathered.rows.pointers, dim);
          }
        }
        return gathered;
      },
      [&](const Gathered<T>& gathered, int64_t task) {
        const Filters<T>& block = blocks[task];
        const int64_t scored =
            gathered.chunk.count_windows(block) * round_up(block.count, kernels.lanes);
        const int64_t projected = gathered.chunk.ids.size() * block.columns(kernels.lanes);
        const double advantage = gathered.quantized.pointers.empty() ? 1.2 : 1.6;
        if (advantage * scored * block.width < projected) {
          return score_and_pool(kernels, gathered, block, dim, features, windows, stride);
        }
        if constexpr (std::is_same_v<T, float>) {
          if (!gathered.quantized.pointers.empty() &&
              screen_block(*screen, gathered.chunk, gathered.rows.pointers.data(),
                           gathered.quantized, block, dim, features, windows, stride)) {
            return;
          }
        }
        project_and_pool(kernels, gathered, block, dim, features, windows, stride);
      });
}
template void pool_features(int64_t, const Texts&, const std::vector<Filters<float>>&, float*,
                            int32_t*);

STABLE_TORCH_LIBRARY_FRAGMENT(fastcnn_cpu, m) {
  m.def(
      "conv_pool_forward(int level, Tensor? ids, Tensor table, Tensor? static_table, "
      "Tensor[] weights, Tensor[] biases, Tensor? lengths, int[] padding) -> (Tensor, Tensor)");
}
STABLE_TORCH_LIBRARY_IMPL(fastcnn_cpu, CPU, m) {
  m.impl("conv_pool_forward", TORCH_BOX(&conv_pool_forward));
}

}  // namespace fastcnn
