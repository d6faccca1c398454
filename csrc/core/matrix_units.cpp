#include "core/matrix_units.h"

namespace fastcnn {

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
