// The CUDA launchers as operators. Python checks the arguments, allocates the outputs and names
// the stream, so this needs only the part of the stable ABI that a CPU build of PyTorch has too.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <vector>

#include "kernels.h"

namespace fastcnn::cuda {
namespace {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Optional = std::optional<Tensor>;
using Tensors = std::vector<Tensor>;

Dtype dtype_of(const Tensor& tensor) {
  const ScalarType type = tensor.scalar_type();
  if (type == ScalarType::Half) return Dtype::float16;
  if (type == ScalarType::BFloat16) return Dtype::bfloat16;
  STD_TORCH_CHECK(type == ScalarType::Float, "the CUDA kernels take float32, float16 or bfloat16");
  return Dtype::float32;
}

template <class T = void>
const T* read(const Optional& tensor) {
  return tensor ? static_cast<const T*>(tensor->const_data_ptr()) : nullptr;
}

template <class T = void>
T* write(const Optional& tensor) {
  return tensor && tensor->numel() ? static_cast<T*>(tensor->mutable_data_ptr()) : nullptr;
}

int narrow(int64_t size) {
  STD_TORCH_CHECK(size < 1 << 30, "a size of ", size, " is too large for the CUDA kernels");
  return int(size);
}

Queue queue_of(int64_t device, int64_t stream) {
  return {int(device), reinterpret_cast<void*>(stream)};
}

Texts texts_of(const Optional& ids, const Tensor& table, const Optional& static_table) {
  const Tensor& shaped = ids ? *ids : table;
  return {read<int64_t>(ids),
          read(table),
          read(static_table),
          table.size(0),
          narrow(shaped.size(0)),
          narrow(shaped.size(1)),
          narrow(table.size(table.dim() - 1)),
          dtype_of(table)};
}

Filters filters_of(const Tensors& weights, const std::vector<int64_t>& padding) {
  STD_TORCH_CHECK(weights.size() <= kMaxWidths, "the CUDA kernels take at most ", kMaxWidths,
                  " filter widths, not ", weights.size());
  Filters filters = {};
  filters.dtype = dtype_of(weights[0]);
  for (const Tensor& weight : weights) {
    Width& width = filters.widths[filters.size];
    width.weight = read(weight);
    width.count = narrow(weight.size(0));
    width.taps = narrow(weight.size(weight.dim() - 2));
    width.left = narrow(padding[2 * filters.size]);
    width.right = narrow(padding[2 * filters.size + 1]);
    width.first_feature = filters.features;
    filters.features += width.count;
    ++filters.size;
  }
  return filters;
}

void probe_op(int64_t device) { probe(int(device)); }

void forward_op(int64_t device, int64_t stream, Tensor features, Tensor windows, Tensor keys,
                Optional ids, Tensor table, Optional static_table, Tensors weights, Tensors biases,
                Optional lengths, std::vector<int64_t> padding, bool relu, bool tf32) {
  Filters filters = filters_of(weights, padding);
  for (size_t i = 0; i < biases.size(); ++i) filters.widths[i].bias = read(biases[i]);
  const Pooled pooled{write(features), write<int>(windows), write<unsigned long long>(keys),
                      dtype_of(features), relu};
  conv_pool_forward(queue_of(device, stream), pooled, texts_of(ids, table, static_table), filters,
                    read<int64_t>(lengths), tf32);
}

void backward_op(int64_t device, int64_t stream, Tensors weight_grads, Optional bias_grad,
                 Optional input_grad, bool by_token, Tensor grad, Tensor windows, Optional ids,
                 Tensor table, Optional static_table, Tensors weights, std::vector<int64_t> padding,
                 int64_t padding_idx) {
  Filters filters = filters_of(weights, padding);
  for (int i = 0; i < filters.size; ++i) {
    filters.widths[i].weight_grad = write(weight_grads[i]);
    filters.widths[i].grad_is_conv1d = !weight_grads[i].is_contiguous();
  }
  const Gradients grads{read(grad),       read<int>(windows),       dtype_of(grad),
                        write(bias_grad), write<float>(input_grad), by_token,
                        padding_idx};
  conv_pool_backward(queue_of(device, stream), grads, texts_of(ids, table, static_table), filters);
}

void lrn_op(int64_t device, int64_t stream, Tensor result, Optional grad, Tensor x,
            bool channels_last, int64_t pool, bool normalise, int64_t before, int64_t after,
            double alpha, double beta, double k) {
  STD_TORCH_CHECK(before <= kMaxReach && after <= kMaxReach, "the LRN window is too wide");
  lrn(queue_of(device, stream),
      {write(result), read(grad), read(x), dtype_of(x), channels_last, normalise, x.size(0),
       x.size(channels_last ? 1 : 2), narrow(x.size(channels_last ? 2 : 1)), narrow(pool),
       int(before), int(after), float(alpha), float(beta), float(k), float(beta - float(beta))});
}

}  // namespace

STABLE_TORCH_LIBRARY(fastcnn_cuda, m) {
  m.def("probe(int device) -> ()");
  m.def(
      "conv_pool_forward(int device, int stream, Tensor(a!) features, Tensor(b!) windows, "
      "Tensor(c!) keys, Tensor? ids, Tensor table, Tensor? static_table, Tensor[] weights, "
      "Tensor[] biases, Tensor? lengths, int[] padding, bool relu, bool tf32) -> ()");
  m.def(
      "conv_pool_backward(int device, int stream, Tensor(a!)[] weight_grads, Tensor(b!)? "
      "bias_grad, "
      "Tensor(c!)? input_grad, bool by_token, Tensor grad, Tensor windows, Tensor? ids, "
      "Tensor table, Tensor? static_table, Tensor[] weights, int[] padding, int padding_idx) -> "
      "()");
  m.def(
      "lrn(int device, int stream, Tensor(a!) result, Tensor? grad, Tensor x, bool channels_last, "
      "int pool, bool normalise, int before, int after, float alpha, float beta, float k) -> ()");
}
STABLE_TORCH_LIBRARY_IMPL(fastcnn_cuda, CompositeExplicitAutograd, m) {
  m.impl("probe", TORCH_BOX(&probe_op));
  m.impl("conv_pool_forward", TORCH_BOX(&forward_op));
  m.impl("conv_pool_backward", TORCH_BOX(&backward_op));
  m.impl("lrn", TORCH_BOX(&lrn_op));
}

}  // namespace fastcnn::cuda
