// A TextCNN's tensors, as the core describes them.
#pragma once

#include "core/conv_pool/filters.h"
#include "core/conv_pool/texts.h"
#include "precision.h"

namespace fastcnn::ops {

// `table` is [rows, dim], or a float input [batch, length, dim].
inline Embeddings read_embeddings(const Tensor& table,
                                  const std::optional<Tensor>& static_table = std::nullopt) {
  const int64_t dim = table.size(table.dim() - 1);
  const int64_t rows = table.dim() == 3 ? table.size(0) * table.size(1) : table.size(0);
  const int64_t row_bytes = dim * table.element_size();
  return {read<char>(table), read<char>(static_table), storage_of(table), rows, dim, row_bytes};
}

inline Texts read_texts(const std::optional<Tensor>& ids, const Tensor& table,
                        const std::optional<Tensor>& static_table,
                        const std::optional<Tensor>& lengths) {
  const Tensor& batch = ids ? *ids : table;
  return {read_embeddings(table, static_table), read<int64_t>(ids), read<int64_t>(lengths),
          batch.size(0), batch.size(1)};
}

template <class T>
std::vector<Filters<T>> read_layers(Precision<T>& precision, const std::vector<Tensor>& weights,
                                    const std::vector<Tensor>& biases,
                                    const std::vector<int64_t>& padding) {
  std::vector<Filters<T>> layers;
  for (size_t i = 0; i < weights.size(); ++i) {
    const Tensor& weight = weights[i];
    add_layer(layers, {precision.input(weight),
                       biases.empty() ? nullptr : precision.input(biases[i]), weight.size(0),
                       weight.size(2), padding[2 * i], padding[2 * i + 1], weight.dim() == 3});
  }
  return layers;
}

}  // namespace fastcnn::ops
