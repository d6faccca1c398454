// The character net's first layer: scores[b, t] is the sum over taps j of table[j, ids[b, t + j]].
#include <torch/csrc/stable/library.h>

#include "texts.h"

namespace fastcnn {
namespace {

constexpr int64_t kRowsPerTask = 2048;

template <class T>
Tensor forward(int64_t level, const Tensor& id_tensor, const Tensor& table_tensor) {
  const Kernels<T>& kernels = kernels_at<T>(level);
  const int64_t width = table_tensor.size(0), symbols = table_tensor.size(1);
  const int64_t filters = table_tensor.size(2), batch = id_tensor.size(0),
                length = id_tensor.size(1);
  const int64_t windows = length - width + 1, *ids = read<int64_t>(id_tensor);
  check_ids(ids, batch * length, symbols);
  const Tensor result = allocate(table_tensor, {batch, windows, filters}, kDtype<T>);
  const T* table = read<T>(table_tensor);
  T* scores = write<T>(result);
  const int64_t threads = threads_for(double(batch) * windows * filters);
  run_ranges(batch * windows, kRowsPerTask, threads, [&](int64_t begin, int64_t end) {
    std::vector<Term<T>> terms(width);
    for (int64_t row = begin; row < end; ++row) {
      const int64_t* window = ids + row / windows * length + row % windows;
      for (int64_t tap = 0; tap < width; ++tap) {
        terms[tap] = {table + (tap * symbols + window[tap]) * filters, 1};
      }
      kernels.add_terms(terms.data(), width, 0, filters, true, scores + row * filters);
    }
  });
  return result;
}

// Returns several partial gradients, [parts, width, symbols, filters], for the caller to sum.
template <class T>
Tensor backward(int64_t level, const Tensor& grad_tensor, const Tensor& id_tensor,
                int64_t symbols) {
  const Kernels<T>& kernels = kernels_at<T>(level);
  const int64_t batch = id_tensor.size(0), length = id_tensor.size(1),
                windows = grad_tensor.size(1);
  const int64_t filters = grad_tensor.size(2), width = length - windows + 1, rows = batch * windows;
  const int64_t parts = std::clamp<int64_t>(rows / (32 * symbols), 1, 16);
  const int64_t* ids = read<int64_t>(id_tensor);
  check_ids(ids, batch * length, symbols);
  const Tensor result = allocate(grad_tensor, {parts, width, symbols, filters}, kDtype<T>);
  const T* grad = read<T>(grad_tensor);
  T* tables = write<T>(result);
  run_tasks(parts, threads_for(double(rows) * filters), [&](int64_t part) {
    T* table = tables + part * width * symbols * filters;
    std::fill_n(table, width * symbols * filters, T(0));
    for (int64_t row = rows * part / parts; row < rows * (part + 1) / parts; ++row) {
      const int64_t* window = ids + row / windows * length + row % windows;
      const Term<T> term{grad + row * filters, 1};
      for (int64_t tap = 0; tap < width; ++tap) {
        kernels.add_terms(&term, 1, 0, filters, false,
                          table + (tap * symbols + window[tap]) * filters);
      }
    }
  });
  return result;
}

Tensor char_lookup_forward(int64_t level, Tensor ids, Tensor table) {
  return (is_double(table) ? forward<double> : forward<float>)(level, ids, table);
}

Tensor char_lookup_backward(int64_t level, Tensor grad, Tensor ids, int64_t symbols) {
  return (is_double(grad) ? backward<double> : backward<float>)(level, grad, ids, symbols);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastcnn_cpu, m) {
  m.def("char_lookup_forward(int level, Tensor ids, Tensor table) -> Tensor");
  m.def("char_lookup_backward(int level, Tensor grad, Tensor ids, int symbols) -> Tensor");
}
STABLE_TORCH_LIBRARY_IMPL(fastcnn_cpu, CPU, m) {
  m.impl("char_lookup_forward", TORCH_BOX(&char_lookup_forward));
  m.impl("char_lookup_backward", TORCH_BOX(&char_lookup_backward));
}

}  // namespace fastcnn
