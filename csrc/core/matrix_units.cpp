#include "core/matrix_units.h"

namespace fastcnn {

double bfloat16_product_cost(const Context& context, int64_t rows, int64_t depth, int64_t columns,
                             int64_t calls) {
  constexpr double kCall = 150'000;  // 30 us
  constexpr double kRepacking = 4;   // the other operand, in rows of a float32 product
  // This is an estimate, where the other routes' costs are measured. So the units must win clearly.
  constexpr double kMargin = 1.25;
  const auto padded = [](int64_t size) { return double(round_up(size, NarrowMatrix::kPadding)); };
  const double per_row = padded(depth) / context.matrix_units->speedup + 6;
  const double per_vector = padded(rows) * per_row + kRepacking * padded(depth);
  return kMargin * (per_vector * padded(columns) / context.kernels<float>().lanes + calls * kCall);
}

NarrowMatrix::NarrowMatrix(int64_t rows, int64_t columns)
    : rows_(round_up(rows, kPadding)),
      columns_(round_up(columns, kPadding)),
      memory_(rows_ * columns_ * sizeof(BFloat16)) {
  for (int64_t i = 0; i < rows_; ++i) {
    std::fill(row(i) + (i < rows ? columns : 0), row(i + 1), BFloat16(0.0f));
  }
}

bool NarrowMatrix::is_finite() const {
  constexpr int16_t kExponent = 0x7F80;
  const BFloat16* values = row(0);
  int16_t largest = 0;
  for (int64_t i = 0; i < rows_ * columns_; ++i) {
    largest = std::max<int16_t>(largest, values[i].bits & kExponent);
  }
  return largest < kExponent;
}

}  // namespace fastcnn
