// Embeddings and filters in bfloat16, for products on the matrix units.
#pragma once

#include "core/conv_pool/filters.h"
#include "core/conv_pool/texts.h"
#include "core/matrix_units.h"

namespace fastcnn {

// A row for each id.
inline NarrowMatrix narrow_embeddings(const Context& context, const Embeddings& source,
                                      const std::vector<int64_t>& ids) {
  const int64_t count = ids.size(), dim = source.dim;
  if (source.storage == Storage::bfloat16 && !source.static_table) {
    return {context.threads, count, dim, [&](int64_t i, BFloat16* row) {
              if (ids[i] == kOutside) return void(std::fill_n(row, dim, BFloat16(0.0f)));
              std::memcpy(row, source.table + ids[i] * source.row_bytes, source.row_bytes);
            }};
  }
  const Rows<float> rows(context, source, ids);
  const Kernels<float>& kernels = context.kernels<float>();
  return {context.threads, count, dim, [&](int64_t i, BFloat16* row) {
            kernels.narrow(rows.pointers[i], dim, Storage::bfloat16, row);
          }};
}

// A row for each tap of filters [count, width, dim], in the order of a projection's columns.
inline NarrowMatrix narrow_taps(const Kernels<float>& kernels, const Filters<float>& block,
                                int64_t dim) {
  return {Threads(1), block.count * block.width, dim, [&](int64_t column, BFloat16* row) {
            kernels.narrow(block.tap_of_column(column, dim), dim, Storage::bfloat16, row);
          }};
}

}  // namespace fastcnn
