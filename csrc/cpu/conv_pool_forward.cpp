// Forward: project each distinct token once onto a block of filters, then gather, add and pool.
#include <torch/csrc/stable/library.h>

#include "chunk.h"

namespace fastcnn {
namespace {

// A longer chunk repeats more tokens; a float input repeats none, so its chunks stay in cache.
constexpr int64_t kIdPositions = 1 << 16, kFloatPositions = 1 << 11;
constexpr int64_t kLargestBlock = 64;

// The largest block that leaves each thread several tasks, and its projections in the L2 cache.
template <class T>
int64_t block_size(const std::vector<Filters<T>>& layers, int64_t distinct, int64_t dim,
                   int64_t threads) {
  const int64_t features = count_features(layers), taps = count_taps(layers);
  const int64_t bytes = (distinct + dim) * kLargestBlock * taps / features * sizeof(T);
  if (bytes <= 768 << 10 && features >= 4 * threads * kLargestBlock) return kLargestBlock;
  return threads == 1 || features >= 2 * threads * 32 ? 32 : 16;
}

template <class T>
struct Gathered {
  Chunk chunk;
  Rows<T> rows;
};

template <class T>
std::tuple<Tensor, Tensor> forward(const Kernels<T>& kernels, const Texts& texts,
                                   const std::vector<Filters<T>>& layers, const Tensor& like) {
  const int64_t stride = count_features(layers), dim = texts.dim;
  const Tensor feature_tensor = allocate(like, {texts.batch, stride}, kDtype<T>);
  const Tensor window_tensor = allocate(like, {texts.batch, stride}, ScalarType::Int);
  T* features = write<T>(feature_tensor);
  int32_t* windows = write<int32_t>(window_tensor);

  const int64_t positions = texts.batch * texts.length;
  const int64_t chunk_positions = texts.ids ? kIdPositions : kFloatPositions;
  const double vectors = double(count_taps(layers)) / kernels.lanes + layers.size();
  const int64_t threads = threads_for((positions + 8) * vectors * (dim + 8));
  const int64_t distinct = std::min({positions, chunk_positions, texts.rows});
  const auto blocks = split(layers, block_size(layers, distinct, dim, threads), dim);
  const int64_t tasks = blocks.size();

  run_chunks(
      texts, chunk_positions, threads == 1 ? 1 : ceil_div(2 * threads, tasks), tasks, threads,
      [&](int64_t begin, int64_t end) {
        Chunk chunk(texts, begin, end, layers);
        Rows<T> rows(kernels, texts, chunk.ids);
        return Gathered<T>{std::move(chunk), std::move(rows)};
      },
      [&](const Gathered<T>& gathered, int64_t task) {
        const Filters<T>& block = blocks[task];
        const int64_t count = gathered.chunk.ids.size(), columns = block.columns(kernels.lanes);
        const Scratch memory((dim + count) * columns * sizeof(T) + kOverread);
        const Scratch pointers(count * sizeof(void*));
        T *panel = memory.as<T>(), *projected = panel + dim * columns;
        kernels.pack(block.weights, block.count, block.width, dim, block.conv1d, panel, columns);
        kernels.project(gathered.rows.pointers.data(), count, dim, panel, columns, projected);

        const void** projections = pointers.as<const void*>();
        for (int64_t slot = 0; slot < count; ++slot) projections[slot] = projected + slot * columns;
        T bias[kLargestBlock] = {};
        if (block.bias) std::copy_n(block.bias, block.count, bias);
        gathered.chunk.pool(kernels, block, bias, projections, Storage::native, features, windows,
                            stride);
      });
  return {feature_tensor, window_tensor};
}

std::tuple<Tensor, Tensor> conv_pool_forward(int64_t level, std::optional<Tensor> ids, Tensor table,
                                             std::optional<Tensor> static_table,
                                             std::vector<Tensor> weights, std::vector<Tensor> biases,
                                             std::optional<Tensor> lengths,
                                             std::vector<int64_t> padding) {
  const Texts texts(ids, table, static_table, lengths);
  const auto run = [&](auto zero) {
    using T = decltype(zero);
    return forward(kernels_at<T>(level), texts, read_layers<T>(weights, biases, padding), table);
  };
  return is_double(table) ? run(0.0) : run(0.0f);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastcnn_cpu, m) {
  m.def(
      "conv_pool_forward(int level, Tensor? ids, Tensor table, Tensor? static_table, "
      "Tensor[] weights, Tensor[] biases, Tensor? lengths, int[] padding) -> (Tensor, Tensor)");
}
STABLE_TORCH_LIBRARY_IMPL(fastcnn_cpu, CPU, m) {
  m.impl("conv_pool_forward", TORCH_BOX(&conv_pool_forward));
}

}  // namespace fastcnn
