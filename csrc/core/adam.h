// Adam on the rows of a table that have a gradient or are still moving.
// fastcnn/backends/support/adam.py is the same step in PyTorch, and defines each field.
#pragma once

#include "core/context.h"

namespace fastcnn {

// One step's scalars.
struct AdamStep {
  double gain1, gain2, eps, step_size, root_scale, steps, clock1, clock2, fade_clock, rest_level;
};

// The clocks at the step that last wrote a row's moments.
struct AdamStamp {
  double clock1, clock2, steps;
};

struct AdamTable {
  int64_t rows, width;
  float *weights, *mean, *square;  // [rows, width]: the table and its two moments
  AdamStamp* stamps;               // by row
  double* levels;                  // by row: the logarithm of how fast it moves
  double* peaks;                   // by block of 32 rows: an upper bound on their levels
  int32_t* slots;                  // by row: working memory, -1 between steps
};

// Rows may come in any order, and repeat.
struct SparseGradient {
  int64_t count;
  const int64_t* rows;
  const float* values;  // [count, width]
};

void adam_rows(const Context& context, const AdamStep& step, const AdamTable& table,
               const SparseGradient& gradient);

}  // namespace fastcnn
