// The gradients of lookup + convolutions + ReLU + max, from the winning windows alone.
//
// Both are weighted sums of rows. A warp's lanes each look for one row, and then the whole warp
// adds those found, in lane order. Only the sum over a token's positions uses atomics.
#include "common.cuh"

namespace fastcnn::cuda {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarp;
constexpr int kPerLane = 10, kColumns = kPerLane * kWarp;  // one pass for 300-column embeddings
constexpr unsigned kAllLanes = ~0u;

// Each lane offers a row of `matrix`, or -1, and its scale. Returns whether any offered one.
template <class T>
__device__ __forceinline__ bool add_rows(float (&sums)[kPerLane], const void* matrix, int64_t row,
                                         float scale, int column, int dim) {
  const unsigned offered = __ballot_sync(kAllLanes, row >= 0);
  for (unsigned pending = offered; pending; pending &= pending - 1) {
    const int lane = __ffs(pending) - 1;
    const T* values = static_cast<const T*>(matrix) + __shfl_sync(kAllLanes, row, lane) * dim;
    const float factor = __shfl_sync(kAllLanes, scale, lane);
    T loaded[kPerLane];  // all in flight before the first is used
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) loaded[i] = values[min(column + i * kWarp, dim - 1)];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) sums[i] += factor * float(loaded[i]);
  }
  return offered != 0;
}

// A block sums some columns of one tap of one filter over the batch.
template <class T>
__global__ void __launch_bounds__(kThreads)
    filter_grads(const Gradients grads, const Texts texts, const __grid_constant__ Filters filters,
                 int items) {
  __shared__ float partial[kWarps][kColumns], partial_bias[kThreads];
  const int item = blockIdx.x % items, first_column = blockIdx.x / items * kColumns;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const Width& width = width_of(filters, &Width::first_item, item);
  const int filter = (item - width.first_item) / width.taps;
  const int tap = (item - width.first_item) % width.taps, feature = width.first_feature + filter;
  const bool owns_bias = grads.bias && tap == 0 && first_column == 0;
  if (!width.weight_grad && !owns_bias) return;

  float sums[kPerLane] = {}, bias_sum = 0;
  for (int64_t first = warp * kWarp; first < texts.batch; first += kThreads) {
    const int64_t text = first + lane, at = text * filters.features + feature;
    const int window = text < texts.batch ? grads.windows[at] : -1;
    const float flowing = window >= 0 ? load(grads.features, grads.dtype, at) : 0;
    bias_sum += flowing;
    if (!width.weight_grad) continue;
    const int64_t row = flowing != 0 ? source_row(texts, int(text), window + tap - width.left) : -1;
    add_rows<T>(sums, texts.table, row, flowing, first_column + lane, texts.dim);
    if (texts.static_table) {
      add_rows<T>(sums, texts.static_table, row, flowing, first_column + lane, texts.dim);
    }
  }
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) partial[warp][lane + i * kWarp] = sums[i];
  partial_bias[threadIdx.x] = bias_sum;
  __syncthreads();

  if (owns_bias && warp == 0) {
    float total = 0;
    for (int w = 0; w < kWarps; ++w) total += partial_bias[w * kWarp + lane];
    for (int half = kWarp / 2; half; half /= 2) total += __shfl_sync(kAllLanes, total, lane ^ half);
    if (lane == 0) store(grads.bias, filters.dtype, feature, total);
  }
  if (!width.weight_grad) return;
  for (int i = threadIdx.x; i < min(kColumns, texts.dim - first_column); i += kThreads) {
    float total = 0;
    for (int w = 0; w < kWarps; ++w) total += partial[w][i];
    const int64_t column = first_column + i;
    const int64_t within =
        width.grad_is_conv1d ? column * width.taps + tap : int64_t(tap) * texts.dim + column;
    store(width.weight_grad, filters.dtype, int64_t(filter) * width.taps * texts.dim + within,
          total);
  }
}

// A warp sums, for some columns of one position, the taps of the winning windows that cover it.
template <class T>
__global__ void __launch_bounds__(kThreads, 5)
    input_grad(const Gradients grads, const Texts texts, const __grid_constant__ Filters filters,
               int passes) {
  const int lane = threadIdx.x % kWarp, column = blockIdx.x % passes * kColumns + lane;
  const int64_t flat = int64_t(blockIdx.x / passes) * kWarps + threadIdx.x / kWarp;
  if (flat >= int64_t(texts.batch) * texts.length) return;
  const int text = int(flat / texts.length), position = int(flat % texts.length);
  const int64_t source = source_row(texts, text, position);
  if (source < 0 || source == grads.padding_idx) return;

  float sums[kPerLane] = {};
  bool covered = false;
  for (int i = 0; i < filters.size; ++i) {
    const Width& width = filters.widths[i];
    for (int first = 0; first < width.count; first += kWarp) {
      const int64_t filter = first + lane;
      const int64_t at = int64_t(text) * filters.features + width.first_feature + filter;
      const int window = filter < width.count ? grads.windows[at] : -1;
      const int tap = position + width.left - window;
      const bool covers = window >= 0 && tap >= 0 && tap < width.taps;
      const float flowing = covers ? load(grads.features, grads.dtype, at) : 0;
      const int64_t row = flowing != 0 ? filter * width.taps + tap : -1;
      covered |= add_rows<T>(sums, width.weight, row, flowing, column, texts.dim);
    }
  }
  if (!covered) return;
  float* target = grads.input + (grads.by_token ? source : flat) * texts.dim;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (column + i * kWarp >= texts.dim) continue;
    if (grads.by_token)
      atomicAdd(target + column + i * kWarp, sums[i]);
    else
      target[column + i * kWarp] = sums[i];
  }
}

}  // namespace

void conv_pool_backward(Queue queue, const Gradients& grads, const Texts& texts, Filters filters) {
  const int passes = int(ceil_div(texts.dim, kColumns));
  const int items =
      number_items(filters, [](const Width& width) { return width.count * width.taps; });
  with_type(texts.dtype, [&](auto type) {
    launch(queue, filter_grads<decltype(type)>, int64_t(items) * passes, kThreads, grads, texts,
           filters, items);
  });
  if (!grads.input) return;
  const int64_t blocks = ceil_div(int64_t(texts.batch) * texts.length, kWarps) * passes;
  with_type(filters.dtype, [&](auto type) {
    launch(queue, input_grad<decltype(type)>, blocks, kThreads, grads, texts, filters, passes);
  });
}

}  // namespace fastcnn::cuda
