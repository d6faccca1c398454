// Local response normalisation, alone or behind ReLU and a max-pool:
//   y[c] = x[c] / (k + alpha / size * sum of x[c']^2 over the `size` channels c' around c)^beta
#pragma once

#include "core/context.h"

namespace fastcnn {

struct LrnOptions {
  bool channels_last;
  int64_t pool;  // if positive (channels-last only), ReLU and a max-pool this wide come first
  int64_t size;  // behind a pool, 0 leaves the normalisation out
  double alpha, beta, k;
};

// [samples, channels, length], or [samples, length, channels]. Pooling divides y's length.
struct LrnInput {
  const void* data;
  Storage storage;  // y's and the gradients' too
  int64_t samples, channels, length;
};

// Writes y to `out` if `grad` is null. Otherwise `grad` is y's gradient, and `out` receives x's.
template <class T>
void lrn(const Context& context, const LrnOptions& options, const LrnInput& x, const void* grad,
         void* out);

}  // namespace fastcnn
