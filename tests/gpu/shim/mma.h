// For tests only: warp matrix operations, with CUDA's rules on alignment. A fragment's layout is
// unspecified, so here a warp's first lane holds all of it.
#pragma once

#include "cuda_runtime.h"

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major };
namespace precision {
struct tf32;
}

// Operands are [16, K], as row-major A and column-major B both lie in memory.
template <class Use, int M, int N, int K, class T, class Layout = void>
struct fragment {
  static_assert(M == 16 && N == 16 && (K == 16 || K == 8));
  static_assert(std::is_same_v<Use, matrix_a> == std::is_same_v<Layout, row_major>);
  static_assert(std::is_same_v<Use, matrix_b> == std::is_same_v<Layout, col_major>);
  static constexpr int kDepth = K;
  float values[16][16];
};

inline float truncate_to_tf32(float value) {
  return __uint_as_float(__float_as_uint(value) & ~0x1FFFu);
}

inline float __float_to_tf32(float value) {
  return value != value ? value
                        : truncate_to_tf32(__uint_as_float(__float_as_uint(value) + 0x1000));
}

template <class T>
bool leads_aligned(const T* data, unsigned pitch) {
  if (uintptr_t(data) % 32 || pitch * sizeof(T) % 16) shim::stop("a fragment is misaligned");
  return threadIdx.x % 32 == 0;
}

template <class Fragment>
void fill_fragment(Fragment& fragment, float value) {
  for (auto& row : fragment.values) std::fill_n(row, 16, value);
}

template <class Fragment, class T>
void load_matrix_sync(Fragment& fragment, const T* data, unsigned pitch) {
  if (!leads_aligned(data, pitch)) return;
  for (int i = 0; i < 16; ++i) {
    for (int k = 0; k < Fragment::kDepth; ++k) {
      fragment.values[i][k] = truncate_to_tf32(float(data[i * pitch + k]));
    }
  }
}

template <class Sums, class A, class B>
void mma_sync(Sums& result, const A& a, const B& b, const Sums& start) {
  if (threadIdx.x % 32) return;
  for (int i = 0; i < 16; ++i) {
    for (int j = 0; j < 16; ++j) {
      float sum = 0;
      for (int k = 0; k < A::kDepth; ++k) sum += a.values[i][k] * b.values[j][k];
      result.values[i][j] = start.values[i][j] + sum;
    }
  }
}

template <class Sums>
void store_matrix_sync(float* data, const Sums& sums, unsigned pitch, layout_t) {
  if (!leads_aligned(data, pitch)) return;
  for (int i = 0; i < 16; ++i) std::copy_n(sums.values[i], 16, data + i * pitch);
}

}  // namespace nvcuda::wmma
