// Where tokens hardly repeat, the projection is a dense product and PyTorch's is as fast. But only
// each filter's best window matters. So score all windows in int16, which x86 multiplies twice as
// fast as float32, and score again in float32 those within the proven error bound of the best.
// No int16 value reaches the result.
#pragma once

#include "core/conv_pool/chunk.h"

namespace fastcnn {

// The cost of screening `distinct` rows, where projecting one in float32 costs 1. Infinite for a
// `dim` that cannot be screened.
double screening_cost(int64_t distinct, int64_t texts, int64_t positions, int64_t dim,
                      int64_t taps);

// A chunk's rows as int16 pairs, each row with its own scale.
struct QuantizedRows {
  std::vector<const int32_t*> pointers;  // empty if some row is not finite, or is enormous
  std::vector<float> scales;
  Scratch memory;

  QuantizedRows() = default;
  QuantizedRows(Threads threads, const Screen& screen, const std::vector<const float*>& rows,
                int64_t dim);
};

// Pools filters [count, width, dim] over `rows`, which is by position. Returns false if a value is
// not finite or too many windows are close to the best: scoring them all then gives the same
// result.
bool screen_block(const Screen& screen, const Chunk& chunk, const float* const* rows,
                  const QuantizedRows& quantized, const Filters<float>& block, int64_t dim,
                  float* features, int32_t* windows, int64_t stride);

}  // namespace fastcnn
