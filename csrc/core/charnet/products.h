// The convolutions of conv.h as bfloat16 products, on the matrix units. Each returns false, having
// done nothing, where conv.h is expected to be faster or the result is wanted in float32.
#pragma once

#include "core/charnet/conv.h"

namespace fastcnn {

// Weights [filters, channels, width] as a model stores them.
struct StoredWeights {
  const void* data;
  Storage storage;
};

bool char_products_forward(const Context& context, const ConvShape& shape, const float* x,
                           StoredWeights weights, const float* bias, float* scores);

bool char_products_input_gradient(const Context& context, const ConvShape& shape, const float* grad,
                                  StoredWeights weights, float* grad_x);

bool char_products_weight_gradient(const Context& context, const ConvShape& shape,
                                   const float* grad, const float* x, float* grad_weights);

}  // namespace fastcnn
