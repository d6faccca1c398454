// Inference from a table of projections, classifier included.
//
// A token's projection is its embedding times every filter tap. With fixed weights it is a
// constant, so a text then costs only gathers and additions. Tokens outside the table go through
// the routine that filled it, so a result does not depend on which rows were tabulated.
#pragma once

#include "core/conv_pool/filters.h"
#include "core/conv_pool/texts.h"

namespace fastcnn {

// Where things lie in a row of projections, and in the packed weights. The latter hold each
// block's panel and bias, and then the classifier's.
struct FrozenLayout {
  std::vector<Filters<float>> layers, blocks;  // shapes only: their pointers are null
  std::vector<int64_t> columns;                // by block, and one more: its first column in a row
  int64_t dim, features, classes, class_columns;

  // `sizes` is dim, classes, and then each layer's filter count, width, left and right padding.
  FrozenLayout(const int64_t* sizes, int64_t count);

  int64_t row_size() const { return columns.back(); }
  int64_t packed_size() const { return class_bias() + classes; }

  int64_t width(int64_t block) const { return columns[block + 1] - columns[block]; }
  int64_t panel(int64_t block) const { return columns[block] * dim + block * kLargestBlock; }
  int64_t bias(int64_t block) const { return panel(block) + width(block) * dim; }
  int64_t class_panel() const { return panel(blocks.size()); }
  int64_t class_bias() const { return class_panel() + features * class_columns; }
};

// Fills `packed` [packed_size()] from the layers' weights and biases, and the classifier's
// [classes, features] and [classes].
void frozen_pack(const Context& context, const FrozenLayout& layout,
                 const std::vector<Filters<float>>& layers, const float* class_weight,
                 const float* class_bias, float* packed);

// Writes `projections` [count + 1, row_size()] in `storage`: those of `ids`, then the zero
// vector's.
void frozen_tabulate(const Context& context, const FrozenLayout& layout, const float* packed,
                     const Embeddings& embeddings, const int64_t* ids, int64_t count,
                     Storage storage, void* projections);

struct FrozenTable {
  const float* packed;
  const void* projections;  // kOverread readable bytes must follow the last row
  Storage storage;
  const int32_t* row_of;  // by id: its row of projections, or -1
  int32_t zero_row;       // the zero vector's
  // Each layer's weights [count, width, dim] and then its bias. Unless this is null, a batch that
  // is hardly tabulated bypasses the table.
  const float* filters;
};

// Writes `logits` [texts, classes]. The embeddings of `texts` are read only for untabulated ids.
void frozen_forward(const Context& context, const FrozenLayout& layout, const FrozenTable& table,
                    const Texts& texts, float* logits);

}  // namespace fastcnn
