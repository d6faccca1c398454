// Where tokens hardly repeat, the projection is a dense product and PyTorch's is as fast. But only
// each filter's best window matters. So score all windows in int16, which x86 multiplies twice as
// fast as float32, and score again in float32 those within the proven error bound of the best.
// No int16 value reaches the result. Matrix units screen in bfloat16, whose bound is wider.
#pragma once

#include <functional>

#include "core/conv_pool/chunk.h"
#include "core/matrix_units.h"

namespace fastcnn {

// The cost of screening `distinct` rows, where projecting one in float32 costs 1. Infinite for a
// `dim` that cannot be screened. The defaults are int16's: what a row's product costs, and how many
// windows are scored again for each text and filter.
double screening_cost(int64_t distinct, int64_t texts, int64_t positions, int64_t dim, int64_t taps,
                      double product = 0.58, double rescored = 1);

// The value of one int16 step for a vector of this squared length; NaN if it cannot be screened.
float scale_for(float squared_length);

// A chunk's rows, each divided by its own scale and rounded.
struct QuantizedRows {
  std::vector<float> scales;  // empty if some row is not finite, or is enormous
  // As int16 pairs,
  std::vector<const int32_t*> pointers;
  Scratch memory;
  // or in bfloat16 if there are `units`.
  const MatrixUnits* units = nullptr;
  NarrowMatrix narrow;
  float largest_change = 0;  // the furthest that rounding moved any of them

  QuantizedRows() = default;
  QuantizedRows(Threads threads, const Screen& screen, const MatrixUnits* units,
                const std::vector<const float*>& rows, int64_t dim);
};

// The projections [rows, columns] of int16 rows, unscaled to floats. Returns false if a value is
// not finite.
bool project_rounded(const Screen& screen, const QuantizedRows& rows, const Filters<float>& block,
                     int64_t dim, float* projected);

// One task: filters [count, width, dim] over a chunk's `rows`, which are by position.
struct ScreenedBlock {
  const Screen& screen;
  const Chunk& chunk;
  const float* const* rows;
  const Filters<float>& block;
  int64_t dim;
  float* features;
  int32_t* windows;
  int64_t stride;

  // A bound on the error of a product of two scaled vectors that rounding moved by `a` and `b`.
  float product_error(float a, float b) const;

  // Shortlists each text's windows, scores those exactly and writes the best. `describe` gives a
  // text's job its approximate products and their error. Returns false if too many are close.
  bool pool(const float* filter_scales,
            const std::function<void(int64_t text, ShortlistJob& job)>& describe) const;
};

// Returns false if a value is not finite or too many windows are close to the best: scoring them
// all then gives the same result.
bool screen_block(const ScreenedBlock& task, const QuantizedRows& quantized);

}  // namespace fastcnn
