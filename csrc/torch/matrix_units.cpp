#include "matrix_units.h"

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
#include <torch/csrc/stable/library.h>

#include "tensors.h"

namespace fastcnn::ops {
namespace {

Tensor as_tensor(const Matrix& matrix) {
  return torch::stable::from_blob(const_cast<BFloat16*>(matrix.data), {matrix.rows, matrix.columns},
                                  {matrix.row_step, matrix.column_step},
                                  torch::stable::Device(torch::headeronly::DeviceType::CPU),
                                  ScalarType::BFloat16);
}

void multiply_in_library(const Matrix& a, const Matrix& b, BFloat16* out) {
  const OnlyThisThread alone;  // how the library divides a sum may depend on its threads
  const Tensor product = as_tensor({out, a.rows, b.columns, b.columns, 1});
  TORCH_ERROR_CODE_CHECK(
      aoti_torch_cpu_mm_out(product.get(), as_tensor(a).get(), as_tensor(b).get()));
}

// Arm's library rounds its running sum to bfloat16 after every 500 or so terms, so its error grows
// with the sum's length. There a long sum is taken in parts, which are added in float32.
#ifdef __aarch64__
constexpr int64_t kLongestSum = 512;
#else
constexpr int64_t kLongestSum = std::numeric_limits<int64_t>::max();
#endif

void multiply(const Matrix& a, const Matrix& b, BFloat16* out) {
  if (a.columns <= kLongestSum) return multiply_in_library(a, b, out);
  std::vector<float> sums(a.rows * b.columns);
  for (int64_t first = 0; first < a.columns; first += kLongestSum) {
    multiply_in_library(a.some_columns(first, kLongestSum), b.some_rows(first, kLongestSum), out);
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += float(out[i]);
  }
  for (size_t i = 0; i < sums.size(); ++i) out[i] = BFloat16(sums[i]);
}

MatrixUnits units{0, multiply};

// 0 says that there are none. It must not be called while a kernel runs.
void set_bfloat16_speedup(double speedup) { units.speedup = speedup; }

}  // namespace

const MatrixUnits* matrix_units() { return units.speedup > 0 ? &units : nullptr; }

STABLE_TORCH_LIBRARY_FRAGMENT(fastcnn_cpu, m) {
  m.def("set_bfloat16_speedup(float speedup) -> ()");
}
STABLE_TORCH_LIBRARY_IMPL(fastcnn_cpu, CompositeExplicitAutograd, m) {
  m.impl("set_bfloat16_speedup", TORCH_BOX(&set_bfloat16_speedup));
}

}  // namespace fastcnn::ops
