#include "core/train/dense.h"

#include <numeric>

namespace fastcnn {
namespace {

constexpr int64_t kRowsPerTask = 96, kColumnsPerTask = 64, kWeightsPerTask = 4096;

// Each bit of the result depends on every bit of `x`. These are MurmurHash3's final steps.
inline uint32_t scrambled(uint32_t x) {
  x = (x ^ x >> 16) * 0x85EBCA6B;
  x = (x ^ x >> 13) * 0xC2B2AE35;
  return x ^ x >> 16;
}

// c[rows x columns] = a[rows x depth] * b[depth x columns]. If `transposed`, b is stored as
// [columns x depth].
void multiply(const Context& context, const float* a, const float* b, bool transposed, int64_t rows,
              int64_t depth, int64_t columns, float* c) {
  const Kernels<float>& kernels = context.kernels<float>();
  const int64_t blocks = ceil_div(columns, kColumnsPerTask);
  const Threads threads = context.threads.for_work(double(rows) * depth * columns / 16);
  threads.run_tasks(blocks * ceil_div(rows, kRowsPerTask), [&](int64_t task) {
    const int64_t top = task / blocks * kRowsPerTask, left = task % blocks * kColumnsPerTask;
    const int64_t height = std::min(kRowsPerTask, rows - top);
    const int64_t width = std::min(kColumnsPerTask, columns - left);
    const int64_t pitch = round_up(width, kernels.lanes);
    const Scratch memory((depth + height) * pitch * sizeof(float));
    float *const panel = memory.as<float>(), *const products = panel + depth * pitch;
    if (transposed) kernels.pack(b + left * depth, width, 1, depth, false, panel, pitch);
    for (int64_t d = 0; !transposed && d < depth; ++d) {
      float* const line = panel + d * pitch;
      std::fill(std::copy_n(b + d * columns + left, width, line), line + pitch, 0.0f);
    }
    const float* starts[kRowsPerTask];
    for (int64_t row = 0; row < height; ++row) starts[row] = a + (top + row) * depth;
    kernels.project(starts, height, depth, panel, pitch, pitch, products);
    for (int64_t row = 0; row < height; ++row) {
      std::copy_n(products + row * pitch, width, c + (top + row) * columns + left);
    }
  });
}

}  // namespace

void Dropout::apply(Threads threads, float* values, int64_t count) const {
  if (share == 0) return;
  threads.for_work(2.0 * count).run_ranges(count, kWeightsPerTask, [&](int64_t begin, int64_t end) {
    const int32_t lowest_kept = share * 0x1p24f;
    const float scale = kept_scale();
    uint32_t counter = seed + begin;
    for (int64_t i = begin; i < end; ++i) {
      values[i] *= int32_t(scrambled(counter++) >> 8) >= lowest_kept ? scale : 0;
    }
  });
}

void Classifier::forward(const Context& context, const float* inputs, int64_t texts,
                         float* logits) const {
  multiply(context, inputs, weight, true, texts, features, classes, logits);
  for (int64_t text = 0; text < texts; ++text) {
    for (int64_t c = 0; c < classes; ++c) logits[text * classes + c] += bias[c];
  }
}

void Classifier::backward(const Context& context, const float* inputs, const float* logit_gradient,
                          int64_t texts, float* input_gradient, float* weight_gradient,
                          float* bias_gradient) const {
  multiply(context, logit_gradient, weight, false, texts, classes, features, input_gradient);
  const Scratch memory(classes * texts * sizeof(float));
  float* const by_class = memory.as<float>();
  context.kernels<float>().transpose(logit_gradient, 1, texts, classes, by_class);
  multiply(context, by_class, inputs, false, classes, texts, features, weight_gradient);
  for (int64_t c = 0; c < classes; ++c) {
    bias_gradient[c] = std::accumulate(by_class + c * texts, by_class + (c + 1) * texts, 0.0);
  }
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
