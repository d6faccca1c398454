// A block's matrix product: [kPositions, kDepth] times [kFilters, kDepth], both in shared memory.
#pragma once

#include <mma.h>

#include <type_traits>

#include "common.cuh"

namespace fastcnn::cuda {

constexpr int kPositions = 128, kFilters = 64, kDepth = 32, kProductThreads = 256;
constexpr int kScorePitch = kFilters + 4;

// 16 bytes of padding spread a column over the banks.
template <class Element>
constexpr int kPitch = kDepth + 16 / sizeof(Element);

// Full float32 precision, and any that the tensor cores lack. A thread sums 8 by 4 scores.
class PlainProduct {
 public:
  using Element = float;
  __device__ static float round(float value) { return value; }

  __device__ void add(const float* x, const float* w) {
    x += threadIdx.x / 16 * kPitch<float>;
    w += threadIdx.x % 16 * kPitch<float>;
#pragma unroll 2
    for (int d = 0; d < kDepth; ++d) {
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        sums_[i] += x[i / 4 * 16 * kPitch<float> + d] * w[i % 4 * 16 * kPitch<float> + d];
      }
    }
  }

  __device__ void write(float* scores) const {
    scores += threadIdx.x / 16 * kScorePitch + threadIdx.x % 16;
#pragma unroll
    for (int i = 0; i < 32; ++i) scores[i / 4 * 16 * kScorePitch + i % 4 * 16] = sums_[i];
  }

 private:
  float sums_[32] = {};
};

// How operands of type T enter the tensor cores: their format, and the depth of one step.
template <class T>
struct TensorCoreInput {
  using Format = T;
  static constexpr int kStep = 16;
  __device__ static T round(float value) { return T(value); }
};

// Volta's and Turing's tensor cores take only float16. Ampere's add bfloat16 and TF32.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
template <class T>
constexpr bool kHasTensorCores = std::is_same_v<T, __half>;
#else
template <class T>
constexpr bool kHasTensorCores = !std::is_void_v<T>;

template <>
struct TensorCoreInput<float> {
  using Format = nvcuda::wmma::precision::tf32;
  static constexpr int kStep = 8;
  __device__ static float round(float value) { return nvcuda::wmma::__float_to_tf32(value); }
};
#endif

// With float, this multiplies in TF32. A warp sums 32 by 32 scores.
template <class T>
class TensorCoreProduct {
  using Input = TensorCoreInput<T>;
  static constexpr int kStep = Input::kStep;
  template <class Use, class Layout>
  using Operand = nvcuda::wmma::fragment<Use, 16, 16, kStep, typename Input::Format, Layout>;

 public:
  using Element = T;
  __device__ static T round(float value) { return Input::round(value); }

  __device__ TensorCoreProduct() {
#pragma unroll
    for (int i = 0; i < 4; ++i) nvcuda::wmma::fill_fragment(sums_[i], 0.0f);
  }

  __device__ void add(const T* x, const T* w) {
    using namespace nvcuda::wmma;
#pragma unroll 1  // more fragments in flight would spill
    for (int d = 0; d < kDepth; d += kStep) {
      Operand<matrix_a, row_major> a[2];
      Operand<matrix_b, col_major> b[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        load_matrix_sync(a[i], x + (first_position() + 16 * i) * kPitch<T> + d, kPitch<T>);
        load_matrix_sync(b[i], w + (first_filter() + 16 * i) * kPitch<T> + d, kPitch<T>);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) mma_sync(sums_[i], a[i / 2], b[i % 2], sums_[i]);
    }
  }

  __device__ void write(float* scores) const {
    scores += first_position() * kScorePitch + first_filter();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      nvcuda::wmma::store_matrix_sync(scores + i / 2 * 16 * kScorePitch + i % 2 * 16, sums_[i],
                                      kScorePitch, nvcuda::wmma::mem_row_major);
    }
  }

 private:
  __device__ static int first_position() { return threadIdx.x / kWarp / 2 * 32; }
  __device__ static int first_filter() { return threadIdx.x / kWarp % 2 * 32; }

  nvcuda::wmma::fragment<nvcuda::wmma::accumulator, 16, 16, kStep, float> sums_[4];
};

// With void, this multiplies in full float32.
template <class T>
using ProductFor = std::conditional_t<kHasTensorCores<T>, TensorCoreProduct<T>, PlainProduct>;

}  // namespace fastcnn::cuda
