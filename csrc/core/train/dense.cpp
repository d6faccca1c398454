#include "core/train/dense.h"

namespace fastcnn {
namespace {

constexpr int64_t kTextsPerTask = 24, kWeightsPerTask = 4096;

// Each bit of the result depends on every bit of `x`. These are MurmurHash3's final steps.
inline uint32_t scrambled(uint32_t x) {
  x = (x ^ x >> 16) * 0x85EBCA6B;
  x = (x ^ x >> 13) * 0xC2B2AE35;
  return x ^ x >> 16;
}

}  // namespace

void Dropout::apply(float* values, int64_t begin, int64_t end) const {
  if (share == 0) return;
  const int32_t lowest_kept = share * 0x1p24f;
  const float scale = kept_scale();
  uint32_t counter = seed + begin;
  for (int64_t i = begin; i < end; ++i) {
    values[i] *= int32_t(scrambled(counter++) >> 8) >= lowest_kept ? scale : 0;
  }
}

void Classifier::forward(const Context& context, const Dropout& dropout, float* inputs,
                         int64_t texts, float* logits) const {
  const Kernels<float>& kernels = context.kernels<float>();
  const int64_t columns = round_up(classes, kernels.lanes);
  const Scratch panel(features * columns * sizeof(float));
  kernels.pack(weight, classes, 1, features, false, panel.as<float>(), columns);
  const Threads threads = context.threads.for_work(texts * features * (columns / 8 + 2));
  threads.run_ranges(texts, kTextsPerTask, [&](int64_t begin, int64_t end) {
    dropout.apply(inputs, begin * features, end * features);
    const float* rows[kTextsPerTask];
    for (int64_t text = begin; text < end; ++text) rows[text - begin] = inputs + text * features;
    const Scratch products(kTextsPerTask * columns * sizeof(float));
    kernels.project(rows, end - begin, features, panel.as<float>(), columns, columns,
                    products.as<float>());
    for (int64_t text = begin; text < end; ++text) {
      const float* row = products.as<float>() + (text - begin) * columns;
      for (int64_t c = 0; c < classes; ++c) logits[text * classes + c] = row[c] + bias[c];
    }
  });
}

void Classifier::backward(const Context& context, const float* inputs, float kept_scale,
                          const float* logit_gradient, int64_t texts, float* input_gradient,
                          float* weight_gradient, float* bias_gradient) const {
  const auto add_terms = context.kernels<float>().add_terms;
  const auto for_text = [&](int64_t text, Term<float>* terms) {
    for (int64_t c = 0; c < classes; ++c) {
      terms[c] = {weight + c * features, kept_scale * logit_gradient[text * classes + c]};
    }
    float* const out = input_gradient + text * features;
    const float* const in = inputs + text * features;
    add_terms(terms, classes, 0, features, true, out);
    for (int64_t f = 0; f < features; ++f) out[f] = in[f] != 0 ? out[f] : 0;
  };
  const auto for_class = [&](int64_t c, Term<float>* terms) {
    double sum = 0;
    for (int64_t text = 0; text < texts; ++text) {
      terms[text] = {inputs + text * features, logit_gradient[text * classes + c]};
      sum += terms[text].scale;
    }
    add_terms(terms, texts, 0, features, true, weight_gradient + c * features);
    bias_gradient[c] = sum;
  };
  const Threads threads = context.threads.for_work(texts * features * (classes / 4 + 1));
  threads.run_ranges(classes + texts, kTextsPerTask, [&](int64_t begin, int64_t end) {
    std::vector<Term<float>> terms(std::max(classes, texts));
    for (int64_t i = begin; i < end; ++i) {
      i < classes ? for_class(i, terms.data()) : for_text(i - classes, terms.data());
    }
  });
}

void AdamW::step(const Context& context, const DenseWeights& weights,
                 const std::vector<Scratch>& gradients) const {
  constexpr double beta1 = 0.9, beta2 = 0.999;
  AdamRow constants{};
  constants.decay1 = beta1, constants.gain1 = 1 - beta1;
  constants.decay2 = beta2, constants.gain2 = 1 - beta2;
  constants.step_size = rate / (1 - std::pow(beta1, steps));
  constants.root_scale = 1 / std::sqrt(1 - std::pow(beta2, steps));
  constants.eps = 1e-8f;
  const float shrink = 1 - rate * weight_decay;
  std::vector<Term<float>> terms;
  for (const Scratch& pass : gradients) terms.emplace_back(pass.as<float>(), 1);

  const LevelKernels& kernels = kernels_at(context.level);
  const Threads threads = context.threads.for_work(2.0 * weights.size);
  threads.run_ranges(weights.size, kWeightsPerTask, [&](int64_t begin, int64_t end) {
    float gradient[kWeightsPerTask];
    AdamRow part = constants;
    part.width = end - begin, part.grad = gradient, part.weights = weights.data + begin;
    part.mean = weights.means + begin, part.square = weights.squares + begin;
    kernels.f32.add_terms(terms.data(), terms.size(), begin, part.width, true, gradient);
    for (int64_t i = 0; i < part.width; ++i) part.weights[i] *= shrink;
    kernels.adam_row(part);
  });
}

}  // namespace fastcnn
