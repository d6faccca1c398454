// The operators of a frozen TextCNN. core/frozen.h defines their arguments.
#include <torch/csrc/stable/library.h>

#include "core/frozen.h"
#include "textcnn.h"

namespace fastcnn::ops {
namespace {

FrozenLayout read_layout(const Tensor& sizes) { return {read<int64_t>(sizes), sizes.numel()}; }

int64_t frozen_row_size(Tensor sizes) { return read_layout(sizes).row_size; }

// Fills `projections` with the rows of `ids` and then the zero vector's. Returns the packed
// weights, and the narrow panel if the matrix units are used. Pass a bfloat16 `table` only with
// filters that this type holds exactly.
std::tuple<Tensor, std::optional<Tensor>> frozen_tabulate(int64_t level, Tensor sizes, Tensor ids,
                                                          Tensor table, std::vector<Tensor> weights,
                                                          std::vector<Tensor> biases,
                                                          Tensor class_weight, Tensor class_bias,
                                                          Tensor projections) {
  const Context context = context_at(level);
  const FrozenLayout layout = read_layout(sizes);
  const Tensor packed = allocate(table, {layout.packed_size()}, ScalarType::Float);
  const std::vector<int64_t> unpadded(2 * weights.size());
  Precision<float> precision(context);
  frozen_pack(context, layout, read_layers(precision, weights, biases, unpadded),
              read<float>(class_weight), read<float>(class_bias), write<float>(packed));
  std::optional<Tensor> narrow_panel;
  if (storage_of(table) == Storage::bfloat16 && storage_of(projections) == Storage::bfloat16 &&
      frozen_prefers_units(context, layout)) {
    narrow_panel = allocate(table, {layout.dim, layout.row_size});
    frozen_narrow_panel(context, layout, read<float>(packed), write<BFloat16>(*narrow_panel));
  }
  fastcnn::frozen_tabulate(context, layout, read<float>(packed), read_embeddings(table),
                           read<int64_t>(ids), ids.numel(), storage_of(projections),
                           write<void>(projections), read<BFloat16>(narrow_panel));
  return {packed, narrow_panel};
}

// `projections` ends with the zero vector's row and a spare one, for the kernels to overread.
Tensor frozen_forward(int64_t level, Tensor ids, std::optional<Tensor> lengths, Tensor sizes,
                      Tensor table, Tensor row_of, Tensor projections, Tensor packed,
                      std::optional<Tensor> filters, bool relu,
                      std::optional<Tensor> narrow_panel) {
  const FrozenLayout layout = read_layout(sizes);
  const Texts texts = read_texts(ids, table, std::nullopt, lengths);
  const int32_t zero_row = projections.size(0) - 2;
  const FrozenTable tabulated{read<float>(packed),
                              read<void>(projections),
                              storage_of(projections),
                              read<int32_t>(row_of),
                              zero_row,
                              relu,
                              read<BFloat16>(narrow_panel)};
  const Tensor logits = allocate(table, {texts.batch, layout.outputs()}, ScalarType::Float);
  fastcnn::frozen_forward(context_at(level), layout, tabulated, read<float>(filters), texts,
                          write<float>(logits));
  return logits;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastcnn_cpu, m) {
  m.def("frozen_row_size(Tensor sizes) -> int");
  m.def(
      "frozen_tabulate(int level, Tensor sizes, Tensor ids, Tensor table, Tensor[] weights, "
      "Tensor[] biases, Tensor class_weight, Tensor class_bias, Tensor(a!) projections) -> "
      "(Tensor, Tensor?)");
  m.def(
      "frozen_forward(int level, Tensor ids, Tensor? lengths, Tensor sizes, Tensor table, "
      "Tensor row_of, Tensor projections, Tensor constants, Tensor? filters, bool relu, Tensor? "
      "narrow_panel) -> Tensor");
}
STABLE_TORCH_LIBRARY_IMPL(fastcnn_cpu, CPU, m) {
  m.impl("frozen_row_size", TORCH_BOX(&frozen_row_size));
  m.impl("frozen_tabulate", TORCH_BOX(&frozen_tabulate));
  m.impl("frozen_forward", TORCH_BOX(&frozen_forward));
}

}  // namespace fastcnn::ops
