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
  std::vector<Filters<float>> layers;  // shapes only: their pointers are null
  std::vector<RowBlock> blocks;
  int64_t dim, features, classes, class_columns;
  int64_t row_size = 0;
  int64_t widest = 0, left = 0, right = 0;  // the most of any layer

  // `sizes` is dim, classes, and then each layer's filter count, width, left and right padding.
  FrozenLayout(const int64_t* sizes, int64_t count);

  // Without classes there is no classifier, and the "logits" are the features.
  int64_t outputs() const { return classes ? classes : features; }

  int64_t packed_size() const { return class_bias() + classes; }

  int64_t columns(const RowBlock& block) const {
    return round_up(block.filters * block.width, kRowLine);
  }
  int64_t panel(const RowBlock& block) const { return block.bias - columns(block) * dim; }
  int64_t class_panel() const { return blocks.back().bias + kRowBlockFilters; }
  int64_t class_bias() const { return class_panel() + features * class_columns; }
};

// Fills `packed` [packed_size()] from the layers' weights and biases, and the classifier's
// [classes, features] and [classes].
void frozen_pack(const Context& context, const FrozenLayout& layout,
                 const std::vector<Filters<float>>& layers, const float* class_weight,
                 const float* class_bias, float* packed);

// Whether the matrix units build a bfloat16 table faster, from bfloat16 embeddings and filters.
bool frozen_prefers_units(const Context& context, const FrozenLayout& layout);

// Writes the filters of `packed` for the matrix units, as `narrow_panel` [dim, row_size].
void frozen_narrow_panel(const Context& context, const FrozenLayout& layout, const float* packed,
                         BFloat16* narrow_panel);

// Writes `projections` [count + 1, row_size] in `storage`: those of `ids`, then the zero
// vector's. `narrow_panel` is as in FrozenTable.
void frozen_tabulate(const Context& context, const FrozenLayout& layout, const float* packed,
                     const Embeddings& embeddings, const int64_t* ids, int64_t count,
                     Storage storage, void* projections, const BFloat16* narrow_panel = nullptr);

struct FrozenTable {
  const float* packed;
  const void* projections;  // kOverread readable bytes must follow the last row
  Storage storage;
  // By id: its row of projections, or a negative number. Others may be adding rows meanwhile.
  const int32_t* row_of;
  int32_t zero_row;  // the zero vector's
  bool relu = true;  // if false, a feature is the plain maximum plus the bias
  // Null, or the table is in bfloat16 and all projections are to be made on the matrix units.
  const BFloat16* narrow_panel = nullptr;
};

// What to do about the ids that are not in the table.
struct Untabulated {
  virtual Rows<float> vectors(const Context& context, const std::vector<int64_t>& ids) const = 0;
  // Is shown each one's row of projections, which it may add to the table.
  virtual void keep(int64_t /*id*/, const void* /*row*/) const {}
};

// Windows pool over the first `length` ids. Past them they read the rest, and then zero vectors.
struct FrozenText {
  const int64_t* ids;
  int64_t id_count, length;
};

// Writes `logits` [texts, outputs()]. Every id must be below `vocabulary_size`.
void frozen_logits(const Context& context, const FrozenLayout& layout, const FrozenTable& table,
                   const Untabulated& untabulated, int64_t vocabulary_size,
                   const std::vector<FrozenText>& texts, float* logits);

// `frozen_logits` of a padded batch, whose embeddings are read only for untabulated ids. `filters`
// is null, or holds each layer's weights [count, width, dim] and then its bias, and lets a batch
// that is hardly tabulated bypass the table.
void frozen_forward(const Context& context, const FrozenLayout& layout, const FrozenTable& table,
                    const float* filters, const Texts& texts, float* logits);

// logits [texts, classes] = features [texts, features] * class_weight^T + class_bias
void frozen_classify(const Context& context, const FrozenLayout& layout, const float* packed,
                     const float* features, int64_t texts, float* logits);

}  // namespace fastcnn
