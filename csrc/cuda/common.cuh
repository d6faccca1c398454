// Launching, number formats, and the lookup of a position's row.
#pragma once

#undef NDEBUG  // a bad id must stop the program, as it does in PyTorch
#include <cassert>

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "kernels.h"

namespace fastcnn::cuda {

constexpr int kWarp = 32;

__host__ __device__ constexpr int64_t ceil_div(int64_t count, int64_t size) {
  return (count + size - 1) / size;
}

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

template <class... Parameters, class... Arguments>
void launch(Queue queue, void (*kernel)(Parameters...), int64_t blocks, int threads,
            const Arguments&... arguments) {
  if (blocks == 0) return;
  if (blocks > INT32_MAX) throw std::runtime_error("the input is too large for one CUDA grid");
  check(cudaSetDevice(queue.device));
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(unsigned(blocks));
  config.blockDim = dim3(threads);
  config.stream = static_cast<cudaStream_t>(queue.stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// Calls `body` with a value of the C++ type.
template <class Body>
void with_type(Dtype dtype, Body body) {
  switch (dtype) {
    case Dtype::float32: return body(float());
    case Dtype::float16: return body(__half());
    case Dtype::bfloat16: return body(__nv_bfloat16());
  }
}

// For accesses outside the inner loops, where a branch is cheaper than another instantiation.
__device__ inline float load(const void* data, Dtype dtype, int64_t at) {
  if (dtype == Dtype::float32) return static_cast<const float*>(data)[at];
  if (dtype == Dtype::float16) return float(static_cast<const __half*>(data)[at]);
  return float(static_cast<const __nv_bfloat16*>(data)[at]);
}

__device__ inline void store(void* data, Dtype dtype, int64_t at, float value) {
  if (dtype == Dtype::float32)
    static_cast<float*>(data)[at] = value;
  else if (dtype == Dtype::float16)
    static_cast<__half*>(data)[at] = __half(value);
  else
    static_cast<__nv_bfloat16*>(data)[at] = __nv_bfloat16(value);
}

// The row of the table at a position, or -1 for a zero vector. A bad id reads nothing.
__device__ inline int source_row(const Texts& texts, int text, int position) {
  if (position < 0 || position >= texts.length) return -1;
  const int flat = text * texts.length + position;
  if (!texts.ids) return flat;
  const int64_t id = texts.ids[flat];
  return id >= 0 && id < texts.rows ? int(id) : -1;
}

// Numbers the widths' work, `items(width)` for each, and returns the total.
template <class Items>
int number_items(Filters& filters, Items items) {
  int total = 0;
  for (int i = 0; i < filters.size; ++i) {
    filters.widths[i].first_item = total;
    total += items(filters.widths[i]);
  }
  return total;
}

// The last width whose `start` is not past `index`.
__device__ inline const Width& width_of(const Filters& filters, int Width::* start, int index) {
  int i = 0;
  while (i + 1 < filters.size && filters.widths[i + 1].*start <= index) ++i;
  return filters.widths[i];
}

}  // namespace fastcnn::cuda
