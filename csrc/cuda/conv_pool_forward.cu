// Lookup + convolutions + ReLU + max over positions, as an implicit matrix product.
//
// A block scores 8 segments of 16 windows against 64 filters, and raises each (text, filter)'s key
// with an atomic maximum, whose result does not depend on the order.
#include <algorithm>
#include <cstdio>

#include "product.cuh"

namespace fastcnn::cuda {
namespace {

using Key = unsigned long long;
constexpr int kSegment = 16, kSegments = kPositions / kSegment;
// A thread moves four columns at a time, of every 32nd row.
constexpr int kRowThreads = kDepth / 4, kRowStep = kProductThreads / kRowThreads;
constexpr int kInputRows = kPositions / kRowStep, kWeightRows = kFilters / kRowStep;
constexpr int kFinishThreads = 256;

// Keys order as the pooling does: NaN, then the higher score, then the first window.
__device__ Key make_key(float score, int window) {
  const unsigned bits = __float_as_uint(score);
  const unsigned ordered = score != score ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
  return Key(ordered) << 32 | ~unsigned(window);
}

__device__ float score_of(Key key) {
  const unsigned ordered = unsigned(key >> 32);
  return __uint_as_float(ordered >> 31 ? ordered ^ 1u << 31 : ~ordered);
}

// A matrix of `dim` columns, read as raw bits so that no instruction waits for a load too early.
struct Rows {
  const void* data;
  Dtype dtype;
  int dim;

  // Four columns of a row; zeros for row -1 and past the last column.
  __device__ uint4 fetch(int64_t row, int column) const {
    const int count = row < 0 ? 0 : dim - column;
    if (dtype != Dtype::float32) return fetch_each<uint16_t>(row * dim + column, count);
    if (dim % 4 || uintptr_t(data) % 16) return fetch_each<uint32_t>(row * dim + column, count);
    return count > 0 ? static_cast<const uint4*>(data)[(row * dim + column) / 4] : uint4{};
  }

  template <class Bits>
  __device__ uint4 fetch_each(int64_t at, int count) const {
    const Bits* bits = static_cast<const Bits*>(data) + at;
    return {count > 0 ? bits[0] : 0u, count > 1 ? bits[1] : 0u, count > 2 ? bits[2] : 0u,
            count > 3 ? bits[3] : 0u};
  }

  __device__ float4 decode(uint4 bits) const {
    const auto one = [&](unsigned value) {
      if (dtype == Dtype::float16) return float(__ushort_as_half(uint16_t(value)));
      return __uint_as_float(dtype == Dtype::float32 ? value : value << 16);
    };
    return {one(bits.x), one(bits.y), one(bits.z), one(bits.w)};
  }
};

template <class Element>
struct alignas(4 * sizeof(Element)) Quad {
  Element values[4];
};

template <class Product>
__device__ void put(typename Product::Element* tile, int row, float4 v) {
  using Element = typename Product::Element;
  auto* quads = reinterpret_cast<Quad<Element>*>(tile + row * kPitch<Element>);
  quads[threadIdx.x % kRowThreads] = {
      {Product::round(v.x), Product::round(v.y), Product::round(v.z), Product::round(v.w)}};
}

struct Segment {
  int text, first_window, windows;  // how many of its windows count
};

// All texts' first segments come first, then their second ones, so that padding fills whole tiles.
__device__ Segment find_segment(int index, const Texts& texts, const int64_t* lengths,
                                const Width& width) {
  const int text = index % texts.batch, first = index / texts.batch * kSegment;
  int length = texts.length;
  if (lengths && lengths[text] < length) length = lengths[text] < 0 ? 0 : int(lengths[text]);
  const int last = max(length + width.left + width.right - width.taps, 0);
  return {text, first, min(last + 1 - first, kSegment)};
}

template <class Product>
__device__ __forceinline__ void score_tile(Key* keys, const Texts& texts, const Filters& filters,
                                           const int64_t* lengths, int blocks) {
  using Element = typename Product::Element;
  // Holds the two operands, and afterwards the scores.
  alignas(32) __shared__ float memory[kPositions * kScorePitch];
  __shared__ Segment segments[kSegments];
  Element* x = reinterpret_cast<Element*>(memory);
  Element* w = x + kPositions * kPitch<Element>;
  static_assert((kPositions + kFilters) * kPitch<Element> * sizeof(Element) <= sizeof(memory));

  const int thread = threadIdx.x, block = blockIdx.x % blocks;
  const Width& width = width_of(filters, &Width::first_item, block);
  const int first_filter = (block - width.first_item) * kFilters, taps = width.taps;
  if (thread < kSegments) {
    segments[thread] =
        find_segment(blockIdx.x / blocks * kSegments + thread, texts, lengths, width);
  }
  __syncthreads();
  const auto row_at = [&](int position, int tap) {
    const Segment& segment = segments[position / kSegment];
    const int window = position % kSegment;
    if (window >= segment.windows) return -1;
    return source_row(texts, segment.text, segment.first_window + window + tap - width.left);
  };

  // A window that repeats the one before it cannot be the first maximum.
  bool fresh = false;
  if (thread < kPositions) {
    fresh = segments[thread / kSegment].first_window == 0;
    for (int tap = 0; tap < taps; ++tap) fresh |= row_at(thread, tap) != row_at(thread, tap - 1);
  }
  if (!__syncthreads_or(fresh)) return;

  const Rows table{texts.table, texts.dtype, texts.dim};
  const Rows second{texts.static_table, texts.dtype, texts.dim};
  const Rows weight{width.weight, filters.dtype, texts.dim};
  const int own_row = thread / kRowThreads, own_column = thread % kRowThreads * 4;
  const int steps = int(ceil_div(texts.dim, kDepth));
  int rows[kInputRows];
  uint4 next_x[kInputRows], next_w[kWeightRows];
  int column = 0;
  const auto fetch = [&](int tap, int step) {
    column = step * kDepth + own_column;
#pragma unroll
    for (int i = 0; i < kInputRows; ++i) {
      if (step == 0) rows[i] = row_at(own_row + i * kRowStep, tap);
      next_x[i] = table.fetch(rows[i], column);
    }
#pragma unroll
    for (int i = 0; i < kWeightRows; ++i) {
      const int64_t filter = first_filter + own_row + i * kRowStep;
      next_w[i] = weight.fetch(filter < width.count ? filter * taps + tap : -1, column);
    }
  };

  Product product;
  fetch(0, 0);
  for (int tap = 0, step = 0; tap < taps;) {
#pragma unroll
    for (int i = 0; i < kInputRows; ++i) {
      float4 v = table.decode(next_x[i]);
      if (second.data) {
        const float4 more = second.decode(second.fetch(rows[i], column));
        v = {v.x + more.x, v.y + more.y, v.z + more.z, v.w + more.w};
      }
      put<Product>(x, own_row + i * kRowStep, v);
    }
#pragma unroll
    for (int i = 0; i < kWeightRows; ++i) {
      put<Product>(w, own_row + i * kRowStep, weight.decode(next_w[i]));
    }
    __syncthreads();
    if (++step == steps) step = 0, ++tap;
    if (tap < taps) fetch(tap, step);  // in flight during the product
    product.add(x, w);
    __syncthreads();
  }
  product.write(memory);
  __syncthreads();

  const int filter = thread % kFilters;
  if (first_filter + filter >= width.count) return;
  for (int s = thread / kFilters; s < kSegments; s += kProductThreads / kFilters) {
    const Segment& segment = segments[s];
    Key best = 0;
    for (int i = 0; i < segment.windows; ++i) {
      const float score = memory[(s * kSegment + i) * kScorePitch + filter];
      const Key key = make_key(score, segment.first_window + i);
      if (key > best) best = key;
    }
    const int feature = width.first_feature + first_filter + filter;
    if (best) atomicMax(keys + int64_t(segment.text) * filters.features + feature, best);
  }
}

// With void, this multiplies in full float32.
template <class Operand>
__global__ void __launch_bounds__(kProductThreads, 2)
    score(Key* keys, const __grid_constant__ Texts texts, const __grid_constant__ Filters filters,
          const int64_t* lengths, int blocks) {
  score_tile<ProductFor<Operand>>(keys, texts, filters, lengths, blocks);
}

// Bias and ReLU, and the checks of the input.
__global__ void __launch_bounds__(kFinishThreads)
    finish(const Pooled pooled, const Texts texts, const __grid_constant__ Filters filters,
           const int64_t* lengths) {
  const int64_t at = int64_t(blockIdx.x) * kFinishThreads + threadIdx.x;
  if (texts.ids && at < int64_t(texts.batch) * texts.length) {
    const long long id = texts.ids[at], rows = texts.rows;
    if (id < 0 || id >= rows)
      printf("fastcnn: id %lld is outside the table's %lld rows\n", id, rows);
    assert(id >= 0 && id < rows);
  }
  if (lengths && at < texts.batch) {
    const long long length = lengths[at];
    if (length < 0) printf("fastcnn: lengths holds the negative value %lld\n", length);
    assert(length >= 0);
  }
  if (at >= int64_t(texts.batch) * filters.features) return;

  const int feature = int(at % filters.features);
  const Width& width = width_of(filters, &Width::first_feature, feature);
  float value = score_of(pooled.keys[at]);
  if (width.bias) value += load(width.bias, filters.dtype, feature - width.first_feature);
  const bool dead = pooled.relu && value <= 0;
  store(pooled.features, pooled.dtype, at, dead ? 0 : value);
  pooled.windows[at] = dead ? -1 : int(~unsigned(pooled.keys[at]));
}

}  // namespace

void probe(int device) {
  cudaFuncAttributes attributes;
  check(cudaSetDevice(device));
  check(cudaFuncGetAttributes(&attributes, finish));
}

void conv_pool_forward(Queue queue, const Pooled& pooled, const Texts& texts, Filters filters,
                       const int64_t* lengths, bool tf32) {
  int last_window = 0;
  const int blocks = number_items(filters, [&](const Width& width) {
    last_window = std::max(last_window, texts.length + width.left + width.right - width.taps);
    return int(ceil_div(width.count, kFilters));
  });
  const int64_t tiles = ceil_div(int64_t(texts.batch) * (last_window / kSegment + 1), kSegments);
  with_type(pooled.dtype, [&](auto type) {
    const bool exact = pooled.dtype == Dtype::float32 && !tf32;
    launch(queue, exact ? score<void> : score<decltype(type)>, tiles * blocks, kProductThreads,
           pooled.keys, texts, filters, lengths, blocks);
  });
  const int64_t items = int64_t(texts.batch) * std::max(filters.features, texts.length);
  launch(queue, finish, ceil_div(items, kFinishThreads), kFinishThreads, pooled, texts, filters,
         lengths);
}

}  // namespace fastcnn::cuda
