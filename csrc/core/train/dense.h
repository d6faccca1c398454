// What a TextCNN trains beside its table: dropout, the classifier, and AdamW.
#pragma once

#include <vector>

#include "core/context.h"
#include "core/memory.h"

namespace fastcnn {

// The mask is a function of the seed and of each value's place, so any thread can draw any part.
struct Dropout {
  float share;
  uint32_t seed;

  float kept_scale() const { return 1 / (1 - share); }
  void apply(Threads threads, float* values, int64_t count) const;
};

// logits [texts, classes] = features [texts, features] * weight^T + bias
struct Classifier {
  const float *weight, *bias;
  int64_t classes, features;

  void forward(const Context& context, const float* inputs, int64_t texts, float* logits) const;
  void backward(const Context& context, const float* inputs, const float* logit_gradient,
                int64_t texts, float* input_gradient, float* weight_gradient,
                float* bias_gradient) const;
};

// Every weight but the table's, end to end, with Adam's two moments.
struct DenseWeights {
  float *data, *means, *squares;
  int64_t size;
};

// One step of `torch.optim.AdamW` with its default betas and eps. `steps` counts this one too.
struct AdamW {
  double rate, weight_decay;
  int64_t steps;

  // The gradient is the sum of `gradients`.
  void step(const Context& context, const DenseWeights& weights,
            const std::vector<Scratch>& gradients) const;
};

}  // namespace fastcnn
