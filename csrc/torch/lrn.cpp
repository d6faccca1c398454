// The operators of local response normalisation. core/lrn.h defines their arguments.
#include <torch/csrc/stable/library.h>

#include "core/lrn.h"
#include "tensors.h"

namespace fastcnn::ops {
namespace {

// The forward pass if `grad` is null.
Tensor run(int64_t level, const Tensor& x, const void* grad, const LrnOptions& options) {
  const bool last = options.channels_last;
  const LrnInput input{read<void>(x), storage_of(x), x.size(0), x.size(last ? 2 : 1),
                       x.size(last ? 1 : 2)};
  const int64_t shrink = grad ? 1 : std::max<int64_t>(options.pool, 1);
  const Tensor result = allocate(x, {x.size(0), x.size(1) / shrink, x.size(2)});
  with_compute_type(x, [&](auto zero) {
    lrn<decltype(zero)>(context_at(level), options, input, grad, write<void>(result));
  });
  return result;
}

Tensor lrn_forward(int64_t level, Tensor x, bool channels_last, int64_t pool, int64_t size,
                   double alpha, double beta, double k) {
  return run(level, x, nullptr, {channels_last, pool, size, alpha, beta, k});
}

Tensor lrn_backward(int64_t level, Tensor grad, Tensor x, bool channels_last, int64_t pool,
                    int64_t size, double alpha, double beta, double k) {
  return run(level, x, read<void>(grad), {channels_last, pool, size, alpha, beta, k});
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastcnn_cpu, m) {
  m.def(
      "lrn_forward(int level, Tensor x, bool channels_last, int pool, int size, float alpha, "
      "float beta, float k) -> Tensor");
  m.def(
      "lrn_backward(int level, Tensor grad, Tensor x, bool channels_last, int pool, int size, "
      "float alpha, float beta, float k) -> Tensor");
}
STABLE_TORCH_LIBRARY_IMPL(fastcnn_cpu, CPU, m) {
  m.impl("lrn_forward", TORCH_BOX(&lrn_forward));
  m.impl("lrn_backward", TORCH_BOX(&lrn_backward));
}

}  // namespace fastcnn::ops
