// The TextCNN's operators. fastcnn/backends/records.py defines their arguments.
#include <torch/csrc/stable/library.h>

#include "core/conv_pool/backward.h"
#include "core/conv_pool/forward.h"
#include "textcnn.h"

namespace fastcnn::ops {
namespace {

std::tuple<Tensor, Tensor> conv_pool_forward(
    int64_t level, std::optional<Tensor> ids, Tensor table, std::optional<Tensor> static_table,
    std::vector<Tensor> weights, std::vector<Tensor> biases, std::optional<Tensor> lengths,
    std::vector<int64_t> padding, ScalarType dtype, bool relu) {
  const Context context = context_at(level, dtype);
  const Texts texts = read_texts(ids, table, static_table, lengths);
  return with_compute_type(table, [&](auto zero) -> std::tuple<Tensor, Tensor> {
    Precision<decltype(zero)> precision(context);
    auto layers = read_layers(precision, weights, biases, padding);
    for (auto& layer : layers) layer.relu = relu;
    const Tensor features = allocate(table, {texts.batch, count_features(layers)}, dtype);
    const Tensor windows = allocate(table, features.sizes(), ScalarType::Int);
    fastcnn::conv_pool_forward(context, texts, layers, precision.output(features),
                               write<int32_t>(windows));
    precision.finish();
    return {features, windows};
  });
}

enum class TableForm : int64_t { none, dense, sparse };

// The table's, its rows if it is sparse, each layer's weights', and the biases'. Weights that were
// not wanted get an empty tensor.
using Gradients = std::tuple<std::optional<Tensor>, std::optional<Tensor>, std::vector<Tensor>,
                             std::optional<Tensor>>;

// `wanted` has a flag for each layer's weights and one for the biases. `mapping`, if given, takes
// the dense gradient: see `clear_mapping`.
Gradients conv_pool_backward(int64_t level, Tensor grad, Tensor windows, std::optional<Tensor> ids,
                             Tensor table, std::optional<Tensor> static_table,
                             std::vector<Tensor> weights, std::vector<int64_t> padding,
                             int64_t padding_idx, int64_t table_form, std::optional<Tensor> mapping,
                             std::vector<int64_t> wanted) {
  const Context context = context_at(level, grad.scalar_type());
  const Texts texts = read_texts(ids, table, static_table, std::nullopt);
  const TableForm form{table_form};
  return with_compute_type(table, [&](auto zero) {
    using T = decltype(zero);
    Precision<T> precision(context);
    const Winners<T> winners(context, texts, read_layers(precision, weights, {}, padding),
                             precision.input(grad), read<int32_t>(windows), padding_idx,
                             form == TableForm::sparse);
    Gradients grads;
    auto& [table_grad, rows, weight_grads, bias_grad] = grads;
    if (form == TableForm::sparse) {
      const int64_t count = winners.count_trained();
      rows = allocate(grad, {count}, ScalarType::Long);
      std::copy_n(winners.trained_ids(), count, write<int64_t>(*rows));
      table_grad = allocate(table, {count, texts.dim});
      sparse_table_gradient(winners, precision.output(*table_grad));
    } else if (form == TableForm::dense) {
      table_grad = mapping ? *mapping : allocate(table, table.sizes());
      dense_table_gradient(winners, write<void>(*table_grad), mapping.has_value());
    }

    std::vector<T*> weight_outputs;
    for (size_t i = 0; i < weights.size(); ++i) {
      weight_grads.push_back(wanted[i] ? allocate(weights[i], weights[i].sizes())
                                       : allocate(weights[i], {0}));
      weight_outputs.push_back(wanted[i] ? precision.output(weight_grads[i]) : nullptr);
    }
    if (wanted.back()) bias_grad = allocate(weights[0], {winners.stride});
    filter_gradients(winners, weight_outputs, bias_grad ? precision.output(*bias_grad) : nullptr);
    precision.finish();
    return grads;
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastcnn_cpu, m) {
  m.def(
      "conv_pool_forward(int level, Tensor? ids, Tensor table, Tensor? static_table, "
      "Tensor[] weights, Tensor[] biases, Tensor? lengths, int[] padding, ScalarType dtype, "
      "bool relu) -> (Tensor, Tensor)");
  m.def(
      "conv_pool_backward(int level, Tensor grad, Tensor windows, Tensor? ids, Tensor table, "
      "Tensor? static_table, Tensor[] weights, int[] padding, int padding_idx, int table_form, "
      "Tensor(a!)? mapping, int[] wanted) -> (Tensor?, Tensor?, Tensor[], Tensor?)");
}
STABLE_TORCH_LIBRARY_IMPL(fastcnn_cpu, CPU, m) {
  m.impl("conv_pool_forward", TORCH_BOX(&conv_pool_forward));
  m.impl("conv_pool_backward", TORCH_BOX(&conv_pool_backward));
}

}  // namespace fastcnn::ops
