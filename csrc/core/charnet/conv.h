// The character net's convolutions:
//   scores[b, t, f] = bias[f] + sum over c and j of x[b, t + j, c] * weights[f, c, j]
// ReLU and pooling leave most of the scores' gradient zero, and the backward pass skips that part.
#pragma once

#include "core/context.h"

namespace fastcnn {

// x is [batch, length, channels], weights are [filters, channels, width], and scores are
// [batch, windows, filters]. Each gradient has the shape of what it is the gradient of.
struct ConvShape {
  int64_t batch, length, channels, filters, width;
  int64_t windows = length - width + 1;
  int64_t rows = batch * windows;  // of scores

  // Where the window of a row of scores starts in x, in positions and in elements.
  int64_t position(int64_t row) const { return row / windows * length + row % windows; }
  int64_t start(int64_t row) const { return position(row) * channels; }
  // The elements in a window, and in a filter.
  int64_t span() const { return width * channels; }
};

// `bias` may be null.
template <class T>
void char_conv_forward(const Context& context, ConvShape shape, const T* x, const T* weights,
                       const T* bias, T* scores);

template <class T>
void char_conv_input_gradient(const Context& context, ConvShape shape, const T* grad,
                              const T* weights, T* grad_x);

template <class T>
void char_conv_weight_gradient(const Context& context, ConvShape shape, const T* grad, const T* x,
                               T* grad_weights);

}  // namespace fastcnn
