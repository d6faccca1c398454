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
    for (int64_t j = 0, at = 0; j < dim; at += widths[j++]) {
      const int largest = (1 << widths[j]) - 1;
      const int code = (bytes[at >> 3] | bytes[(at >> 3) + 1] << 8) >> (at & 7) & largest;
      coefficients[j] += (code - largest * 0.5f) * step[j] * scales[row];
    }
  }
};

}  // namespace fastcnn
