// Reads the rows of a compressed table, which fastcnn/runtime/compressed_table.py defines and
// checks.
#pragma once

#include <algorithm>
#include <cstdint>

namespace fastcnn {

struct CompressedTable {
  const uint8_t *grades, *bits;
  const float *steps, *scales;
  const int64_t* starts;
  const uint8_t* codes;
  const int32_t* firsts;
  int64_t tokens, dim;

  // Writes an id's `dim` coefficients: its vector, before the product with the table's basis.
  void decode(int64_t id, float* coefficients) const {
    std::fill_n(coefficients, dim, 0.0f);
    add_row(id, coefficients);
    if (id >= tokens) add_row(firsts[id - tokens], coefficients);
  }

 private:
  void add_row(int64_t row, float* coefficients) const {
    const uint8_t *widths = bits + grades[row] * dim, *bytes = codes + starts[row];
    const float* step = steps + grades[row] * dim;
    const float scale = scales[row];
    // Unpacking and scaling are separate loops, so that the compiler vectorises the second.
    constexpr int64_t kAtOnce = 64;
    int32_t twice_levels[kAtOnce];  // 2 * (code - middle code)
    for (int64_t first = 0, at = 0; first < dim; first += kAtOnce) {
      const int64_t count = std::min(kAtOnce, dim - first);
      for (int64_t j = 0; j < count; at += widths[first + j++]) {
        const int largest = (1 << widths[first + j]) - 1;
        const int code = (bytes[at >> 3] | bytes[(at >> 3) + 1] << 8) >> (at & 7) & largest;
        twice_levels[j] = 2 * code - largest;
      }
      for (int64_t j = 0; j < count; ++j) {
        coefficients[first + j] += twice_levels[j] * 0.5f * step[first + j] * scale;
      }
    }
  }
};

}  // namespace fastcnn
