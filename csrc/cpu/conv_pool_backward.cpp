// Backward from the winning windows alone. Every gradient row is a weighted sum of other rows,
// made by one task in a fixed order: there are no atomics, and the result is deterministic.
#include <torch/csrc/stable/library.h>

#include "filter_gradient.h"
#include "table_gradient.h"

namespace fastcnn {
namespace {

enum class TableForm : int64_t { none, dense, rows };

template <class T>
void write_rows(const Kernels<T>& kernels, const Winners<T>& winners, T* rows) {
  clear(rows, winners.count_trained() * winners.texts.dim * sizeof(T));
  TableGradient<T>(kernels, winners, rows, false).write();
}

template <class T>
void write_dense(const Kernels<T>& kernels, const Winners<T>& winners, char* table, bool mapped) {
  const Texts& texts = winners.texts;
  const int64_t count = winners.count_trained(), *ids = winners.trained_ids();
  const size_t bytes = texts.rows * texts.row_bytes;
  mapped ? clear_mapping(table, bytes, ids, count, texts.row_bytes) : clear(table, bytes);
  if (texts.storage == Storage::native) {
    return TableGradient<T>(kernels, winners, reinterpret_cast<T*>(table), true).write();
  }
  const Scratch sums(count * texts.dim * sizeof(T));
  write_rows(kernels, winners, sums.as<T>());
  run_ranges(count, 256, threads_for(count * texts.dim / 4), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      kernels.narrow(sums.as<T>() + i * texts.dim, texts.dim, texts.storage,
                     table + ids[i] * texts.row_bytes);
    }
  });
}

// The result is as backends/interface.py says. `wanted` has a flag for each layer's weights and one
// for the biases. `mapping`, if given, takes the dense gradient: see `clear_mapping`.
std::vector<Tensor> conv_pool_backward(int64_t level, Tensor grad, Tensor windows,
                                       std::optional<Tensor> ids, Tensor table,
                                       std::optional<Tensor> static_table,
                                       std::vector<Tensor> weights, std::vector<int64_t> padding,
                                       int64_t padding_idx, int64_t table_form,
                                       std::optional<Tensor> mapping, std::vector<int64_t> wanted) {
  const Texts texts(ids, table, static_table, std::nullopt);
  const TableForm form{table_form};
  const auto run = [&](auto zero) {
    using T = decltype(zero);
    const Kernels<T>& kernels = kernels_at<T>(level);
    Precision<T> precision(kernels);
    const Winners<T> winners(texts, read_layers(precision, weights, {}, padding),
                             precision.input(grad), read<int32_t>(windows), padding_idx,
                             form == TableForm::rows);
    std::vector<Tensor> grads;
    const auto output = [&](const Tensor& like, Sizes shape) {
      return precision.output(grads.emplace_back(allocate(like, shape, like.scalar_type())));
    };
    if (form == TableForm::rows) {
      const int64_t count = winners.count_trained();
      grads = {allocate(grad, {count}, ScalarType::Long)};
      std::copy_n(winners.trained_ids(), count, write<int64_t>(grads[0]));
      write_rows(kernels, winners, output(table, {count, texts.dim}));
    } else if (form == TableForm::dense) {
      grads = {mapping ? *mapping : allocate(table, table.sizes(), table.scalar_type())};
      write_dense(kernels, winners, write<char>(grads[0]), mapping.has_value());
    }

    std::vector<T*> weight_grads;
    for (size_t i = 0; i < weights.size(); ++i) {
      weight_grads.push_back(wanted[i] ? output(weights[i], weights[i].sizes()) : nullptr);
    }
    T* bias_grad = wanted.back() ? output(weights[0], {winners.stride}) : nullptr;
    filter_gradients(kernels, winners, weight_grads, bias_grad);
    precision.finish();
    return grads;
  };
  return is_double(table) ? run(0.0) : run(0.0f);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastcnn_cpu, m) {
  m.def(
      "conv_pool_backward(int level, Tensor grad, Tensor windows, Tensor? ids, Tensor table, "
      "Tensor? static_table, Tensor[] weights, int[] padding, int padding_idx, int table_form, "
      "Tensor(a!)? mapping, int[] wanted) -> Tensor[]");
}
STABLE_TORCH_LIBRARY_IMPL(fastcnn_cpu, CPU, m) {
  m.impl("conv_pool_backward", TORCH_BOX(&conv_pool_backward));
}

}  // namespace fastcnn
