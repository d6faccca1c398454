// Between torch's tensors and plain pointers. Shapes, dtypes and contiguity are checked in Python.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <vector>

#include "core/context.h"
#include "core/memory.h"
#include "matrix_units.h"
#include "openmp.h"

namespace fastcnn::ops {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

// Null unless a test is watching: see route_probe.cpp.
extern RouteProbe* route_probe;

// Every operator's first argument is the instruction set. `result` is the type that it computes.
inline Context context_at(int64_t level, ScalarType result = ScalarType::Float) {
  return {static_cast<Level>(level), torch_threads(), route_probe, matrix_units(),
          result == ScalarType::BFloat16};
}

// Calls `run` with a zero of the type that a tensor is computed in: double or float.
template <class Run>
auto with_compute_type(const Tensor& tensor, const Run& run) {
  return tensor.scalar_type() == ScalarType::Double ? run(0.0) : run(0.0f);
}

inline Storage storage_of(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case ScalarType::BFloat16: return Storage::bfloat16;
    case ScalarType::Half: return Storage::float16;
    default: return Storage::native;
  }
}

template <class T>
const T* read(const Tensor& tensor) {
  return static_cast<const T*>(tensor.const_data_ptr());
}

template <class T>
const T* read(const std::optional<Tensor>& tensor) {
  return tensor ? read<T>(*tensor) : nullptr;
}

template <class T>
T* write(const Tensor& tensor) {
  return static_cast<T*>(tensor.mutable_data_ptr());
}

inline Tensor allocate(const Tensor& like, Sizes shape, ScalarType dtype) {
  Tensor tensor = torch::stable::new_empty(like, shape, dtype);
  prefer_huge_pages(tensor.mutable_data_ptr(), tensor.numel() * tensor.element_size());
  return tensor;
}

inline Tensor allocate(const Tensor& like, Sizes shape) {
  return allocate(like, shape, like.scalar_type());
}

}  // namespace fastcnn::ops
