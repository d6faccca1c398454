// The optimizer's operator. fastcnn/backends/support/adam.py defines its arguments.
#include <torch/csrc/stable/library.h>

#include "core/adam.h"
#include "tensors.h"

namespace fastcnn::ops {
namespace {

void adam_rows(int64_t level, Tensor table, Tensor exp_avg, Tensor exp_avg_sq, Tensor rows,
               Tensor values, Tensor stamps, Tensor levels, Tensor slots, Tensor peaks,
               std::vector<double> constants) {
  AdamStep step;
  if (constants.size() * sizeof(double) != sizeof step) {
    throw std::invalid_argument("adam_rows was given the wrong number of constants");
  }
  std::memcpy(&step, constants.data(), sizeof step);
  const AdamTable state{table.size(0),
                        table.size(1),
                        write<float>(table),
                        write<float>(exp_avg),
                        write<float>(exp_avg_sq),
                        write<AdamStamp>(stamps),
                        write<double>(levels),
                        write<double>(peaks),
                        write<int32_t>(slots)};
  fastcnn::adam_rows(context_at(level), step, state,
                     {rows.numel(), read<int64_t>(rows), read<float>(values)});
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastcnn_cpu, m) {
  m.def(
      "adam_rows(int level, Tensor(a!) table, Tensor(b!) exp_avg, Tensor(c!) exp_avg_sq, "
      "Tensor rows, Tensor values, Tensor(d!) stamps, Tensor(e!) levels, Tensor(f!) slots, "
      "Tensor(g!) peaks, float[] constants) -> ()");
}
STABLE_TORCH_LIBRARY_IMPL(fastcnn_cpu, CPU, m) { m.impl("adam_rows", TORCH_BOX(&adam_rows)); }

}  // namespace fastcnn::ops
