// The character net's operators. fastcnn/backends/interface.py defines their arguments.
#include <torch/csrc/stable/library.h>

#include "core/charnet/lookup.h"
#include "core/charnet/products.h"
#include "precision.h"

namespace fastcnn::ops {
namespace {

ConvShape conv_shape(const Tensor& x, const Tensor& weight) {
  return {x.size(0), x.size(1), weight.size(1), weight.size(0), weight.size(2)};
}

StoredWeights stored(const Tensor& weight) { return {read<void>(weight), storage_of(weight)}; }

Tensor char_conv_forward(int64_t level, Tensor x, Tensor weight, std::optional<Tensor> bias,
                         ScalarType dtype) {
  const Context context = context_at(level, dtype);
  const ConvShape shape = conv_shape(x, weight);
  const Tensor scores = allocate(x, {shape.batch, shape.windows, shape.filters});
  if (char_products_forward(context, shape, read<float>(x), stored(weight), read<float>(bias),
                            write<float>(scores))) {
    return scores;
  }
  with_compute_type(x, [&](auto zero) {
    using T = decltype(zero);
    fastcnn::char_conv_forward(context, shape, read<T>(x), Precision<T>(context).input(weight),
                               read<T>(bias), write<T>(scores));
  });
  return scores;
}

Tensor char_conv_input_gradient(int64_t level, Tensor grad, Tensor x, Tensor weight,
                                ScalarType dtype) {
  const Context context = context_at(level, dtype);
  const ConvShape shape = conv_shape(x, weight);
  const Tensor grad_x = allocate(x, x.sizes());
  if (char_products_input_gradient(context, shape, read<float>(grad), stored(weight),
                                   write<float>(grad_x))) {
    return grad_x;
  }
  with_compute_type(x, [&](auto zero) {
    using T = decltype(zero);
    fastcnn::char_conv_input_gradient(context, shape, read<T>(grad),
                                      Precision<T>(context).input(weight), write<T>(grad_x));
  });
  return grad_x;
}

// In the type of `x`.
Tensor char_conv_weight_gradient(int64_t level, Tensor grad, Tensor x, Tensor weight,
                                 ScalarType dtype) {
  const Context context = context_at(level, dtype);
  const ConvShape shape = conv_shape(x, weight);
  const Tensor grad_weight = allocate(x, weight.sizes());
  if (char_products_weight_gradient(context, shape, read<float>(grad), read<float>(x),
                                    write<float>(grad_weight))) {
    return grad_weight;
  }
  with_compute_type(x, [&](auto zero) {
    using T = decltype(zero);
    fastcnn::char_conv_weight_gradient(context, shape, read<T>(grad), read<T>(x),
                                       write<T>(grad_weight));
  });
  return grad_weight;
}

Tensor char_lookup_forward(int64_t level, Tensor ids, Tensor table) {
  const ConvShape shape{ids.size(0), ids.size(1), table.size(1), table.size(2), table.size(0)};
  const Tensor scores = allocate(table, {shape.batch, shape.windows, shape.filters});
  with_compute_type(table, [&](auto zero) {
    using T = decltype(zero);
    fastcnn::char_lookup_forward(context_at(level), shape, read<int64_t>(ids), read<T>(table),
                                 write<T>(scores));
  });
  return scores;
}

Tensor char_lookup_backward(int64_t level, Tensor grad, Tensor ids, int64_t symbols) {
  const int64_t width = ids.size(1) - grad.size(1) + 1;
  const ConvShape shape{ids.size(0), ids.size(1), symbols, grad.size(2), width};
  const Tensor parts = allocate(grad, {count_gradient_parts(shape), width, symbols, shape.filters});
  with_compute_type(grad, [&](auto zero) {
    using T = decltype(zero);
    fastcnn::char_lookup_backward(context_at(level), shape, read<T>(grad), read<int64_t>(ids),
                                  write<T>(parts));
  });
  return parts;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastcnn_cpu, m) {
  m.def(
      "char_conv_forward(int level, Tensor x, Tensor weight, Tensor? bias, ScalarType dtype) -> "
      "Tensor");
  m.def(
      "char_conv_input_gradient(int level, Tensor grad, Tensor x, Tensor weight, ScalarType dtype) "
      "-> Tensor");
  m.def(
      "char_conv_weight_gradient(int level, Tensor grad, Tensor x, Tensor weight, ScalarType "
      "dtype) -> Tensor");
  m.def("char_lookup_forward(int level, Tensor ids, Tensor table) -> Tensor");
  m.def("char_lookup_backward(int level, Tensor grad, Tensor ids, int symbols) -> Tensor");
}
STABLE_TORCH_LIBRARY_IMPL(fastcnn_cpu, CPU, m) {
  m.impl("char_conv_forward", TORCH_BOX(&char_conv_forward));
  m.impl("char_conv_input_gradient", TORCH_BOX(&char_conv_input_gradient));
  m.impl("char_conv_weight_gradient", TORCH_BOX(&char_conv_weight_gradient));
  m.impl("char_lookup_forward", TORCH_BOX(&char_lookup_forward));
  m.impl("char_lookup_backward", TORCH_BOX(&char_lookup_backward));
}

}  // namespace fastcnn::ops
