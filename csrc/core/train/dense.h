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
  void apply(float* values, int64_t begin, int64_t end) const;
};

// logits [texts, classes] = features [texts, features] * weight^T + bias
struct Classifier {
  const float *weight, *bias;
  int64_t classes, features;

  // Applies the dropout to `inputs` in place first.
  void forward(const Context& context, const Dropout& dropout, float* inputs, int64_t texts,
               float* logits) const;

  // `input_gradient` is for the inputs before dropout. Those that are 0 get none, which is right
  // for both dropout and ReLU.
  void backward(const Context& context, const float* inputs, float kept_scale,
                const float* logit_gradient, int64_t texts, float* input_gradient,
                float* weight_gradient, float* bias_gradient) const;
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
