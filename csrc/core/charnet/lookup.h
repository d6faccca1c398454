// The character net's first layer, a convolution over one-hot vectors:
//   scores[b, t] = sum over taps j of table[j, ids[b, t + j]]
#pragma once

#include "core/charnet/conv.h"

namespace fastcnn {

// `shape.channels` is the number of symbols. `ids` is [batch, length], and `table` is
// [width, symbols, filters].
template <class T>
void char_lookup_forward(const Context& context, ConvShape shape, const int64_t* ids,
                         const T* table, T* scores);

// The table's gradient comes in this many parts, so that threads need not share one.
inline int64_t count_gradient_parts(const ConvShape& shape) {
  return std::clamp<int64_t>(shape.rows / (32 * shape.channels), 1, 16);
}

// Writes `parts` [count_gradient_parts(shape), width, symbols, filters], for the caller to sum.
template <class T>
void char_lookup_backward(const Context& context, ConvShape shape, const T* grad,
                          const int64_t* ids, T* parts);

}  // namespace fastcnn
