// Products on a processor's bfloat16 units: AMX, AVX512-BF16 or Arm's BF16. The core has no code
// for those. A binding lends it a library's product, which tasks call on parts of their work.
#pragma once

#include "core/context.h"
#include "core/memory.h"

namespace fastcnn {

// Element (r, c) is data[r * row_step + c * column_step].
struct Matrix {
  const BFloat16* data;
  int64_t rows, columns, row_step, column_step;

  Matrix transposed() const { return {data, columns, rows, column_step, row_step}; }
  Matrix some_rows(int64_t first, int64_t count) const {
    return {data + first * row_step, std::min(count, rows - first), columns, row_step, column_step};
  }
  Matrix some_columns(int64_t first, int64_t count) const {
    return transposed().some_rows(first, count).transposed();
  }
};

struct MatrixUnits {
  double speedup;  // of a large product, over float32
  // out[a.rows, b.columns] = a * b on the calling thread alone, summed in float32. On x86 it is
  // rounded once, which screening relies on.
  void (*multiply)(const Matrix& a, const Matrix& b, BFloat16* out);
};

// Of a product on the units in some `calls`, with its padding and its result's conversion, in the
// terms of conv_pool/cost_model.h.
double bfloat16_product_cost(const Context& context, int64_t rows, int64_t depth, int64_t columns,
                             int64_t calls);

// The most rows in one product. The library repacks its other operand in every call.
constexpr int64_t kProductRows = 1024;

// A matrix in bfloat16, padded with zeros to multiples of kPadding rows and columns. That fills the
// units' tiles, and leaves few shapes, for each of which the library compiles a kernel.
class NarrowMatrix {
 public:
  static constexpr int64_t kPadding = 32;

  NarrowMatrix() = default;

  // Only the padding is set.
  NarrowMatrix(int64_t rows, int64_t columns);

  // Calls fill(index, row) for each row.
  template <class Fill>
  NarrowMatrix(Threads threads, int64_t rows, int64_t columns, const Fill& fill)
      : NarrowMatrix(rows, columns) {
    threads.for_work(rows * columns / 4).run_ranges(rows, 128, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) fill(i, row(i));
    });
  }

  BFloat16* row(int64_t index) const { return memory_.as<BFloat16>() + index * columns_; }
  Matrix padded() const { return {row(0), rows_, columns_, columns_, 1}; }
  bool is_finite() const;

 private:
  int64_t rows_ = 0, columns_ = 0;
  Scratch memory_;
};

// Computes a * b, and calls take(index, row) with each of its first `rows` rows.
template <class Take>
void multiply_rows(const MatrixUnits& units, const Matrix& a, const Matrix& b, int64_t rows,
                   const Take& take) {
  const Scratch products(std::min(a.rows, kProductRows) * b.columns * sizeof(BFloat16));
  for (int64_t first = 0; first < rows; first += kProductRows) {
    units.multiply(a.some_rows(first, kProductRows), b, products.as<BFloat16>());
    for (int64_t i = 0; i < std::min(kProductRows, rows - first); ++i) {
      take(first + i, products.as<BFloat16>() + i * b.columns);
    }
  }
}

}  // namespace fastcnn
