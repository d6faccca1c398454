// The TextCNN's operators. fastcnn/backends/interface.py defines their arguments.
#include <torch/csrc/stable/library.h>

#include "core/conv_pool/backward.h"
#include "core/conv_pool/forward.h"
#include "textcnn.h"

namespace fastcnn::ops {
namespace {

std::tuple<Tensor, Tensor> conv_pool_forward(int64_t level, std::optional<Tensor> ids, Tensor table,
                                             std::optional<Tensor> static_table,
                                             std::vector<Tensor> weights,
                                             std::vector<Tensor> biases,
                                             std::optional<Tensor> lengths,
                                             std::vector<int64_t> padding, ScalarType dtype) {
  const Context context = context_at(level);
  const Texts texts = read_texts(ids, table, static_table, lengths);
  return with_compute_type(table, [&](auto zero) -> std::tuple<Tensor, Tensor> {
    Precision<decltype(zero)> precision(context);
    const auto layers = read_layers(precision, weights, biases, padding);
    const Tensor features = allocate(table, {texts.batch, count_features(layers)}, dtype);
    const Tensor windows = allocate(table, features.sizes(), ScalarType::Int);
    fastcnn::conv_pool_forward(context, texts, layers, precision.output(features),
                               write<int32_t>(windows));
    precision.finish();
    return {features, windows};
  });
}

enum class TableForm : int64_t { none, dense, sparse };

// `wanted` has a flag for each layer's weights and one for the biases. `mapping`, if given, takes
// the dense gradient: see `clear_mapping`.
std::vector<Tensor> conv_pool_backward(int64_t level, Tensor grad, Tensor windows,
                                       std::optional<Tensor> ids, Tensor table,
                                       std::optional<Tensor> static_table,
                                       std::vector<Tensor> weights, std::vector<int64_t> padding,
                                       int64_t padding_idx, int64_t table_form,
                                       std::optional<Tensor> mapping, std::vector<int64_t> wanted) {
  const Context context = context_at(level);
  const Texts texts = read_texts(ids, table, static_table, std::nullopt);
  const TableForm form{table_form};
  return with_compute_type(table, [&](auto zero) {
    using T = decltype(zero);
    Precision<T> precision(context);
    const Winners<T> winners(context, texts, read_layers(precision, weights, {}, padding),
                             precision.input(grad), read<int32_t>(windows), padding_idx,
                             form == TableForm::sparse);
    std::vector<Tensor> grads;
    const auto output = [&](const Tensor& like, Sizes shape) {
      return precision.output(grads.emplace_back(allocate(like, shape)));
    };
    if (form == TableForm::sparse) {
      const int64_t count = winners.count_trained();
      grads = {allocate(grad, {count}, ScalarType::Long)};
      std::copy_n(winners.trained_ids(), count, write<int64_t>(grads[0]));
      sparse_table_gradient(winners, output(table, {count, texts.dim}));
    } else if (form == TableForm::dense) {
      grads = {mapping ? *mapping : allocate(table, table.sizes())};
      dense_table_gradient(winners, write<void>(grads[0]), mapping.has_value());
    }

    std::vector<T*> weight_grads;
    for (size_t i = 0; i < weights.size(); ++i) {
      weight_grads.push_back(wanted[i] ? output(weights[i], weights[i].sizes()) : nullptr);
    }
    T* bias_grad = wanted.back() ? output(weights[0], {winners.stride}) : nullptr;
    filter_gradients(winners, weight_grads, bias_grad);
    precision.finish();
    return grads;
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastcnn_cpu, m) {
  m.def(
      "conv_pool_forward(int level, Tensor? ids, Tensor table, Tensor? static_table, "
      "Tensor[] weights, Tensor[] biases, Tensor? lengths, int[] padding, ScalarType dtype) "
      "-> (Tensor, Tensor)");
  m.def(
      "conv_pool_backward(int level, Tensor grad, Tensor windows, Tensor? ids, Tensor table, "
      "Tensor? static_table, Tensor[] weights, int[] padding, int padding_idx, int table_form, "
      "Tensor(a!)? mapping, int[] wanted) -> Tensor[]");
}
STABLE_TORCH_LIBRARY_IMPL(fastcnn_cpu, CPU, m) {
  m.impl("conv_pool_forward", TORCH_BOX(&conv_pool_forward));
  m.impl("conv_pool_backward", TORCH_BOX(&conv_pool_backward));
}

}  // namespace fastcnn::ops
