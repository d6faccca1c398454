#include "core/train/textcnn.h"

#include "core/conv_pool/backward.h"
#include "core/conv_pool/forward.h"

namespace fastcnn {

void TrainedTextCnn::read(const int32_t* ids, int64_t texts, int64_t length) {
  dense_gradients_.clear();
  table_.gather(ids, texts, length);
  features_ = Scratch(texts * classifier_.features * sizeof(float));
  windows_ = Scratch(texts * classifier_.features * sizeof(int32_t));
}

void TrainedTextCnn::forward(const Dropout& dropout, bool may_round, float* logits) {
  Context context = context_;
  context.may_round = may_round;
  conv_pool_forward(context, table_.texts(), layers_, features_.as<float>(),
                    windows_.as<int32_t>());
  dropout.apply(context_.threads, features_.as<float>(), texts() * classifier_.features);
  classifier_.forward(context_, features_.as<float>(), texts(), logits);
  kept_scale_ = dropout.kept_scale();
}

void TrainedTextCnn::backward(const float* logit_gradient) {
  float* const gradient = dense_gradients_.emplace_back(dense_.size * sizeof(float)).as<float>();
  const auto gradient_of = [&](const float* weights) { return gradient + (weights - dense_.data); };

  const int64_t count = texts() * classifier_.features;
  const Scratch memory(count * sizeof(float));
  const float* const features = features_.as<float>();
  float* const feature_gradient = memory.as<float>();
  classifier_.backward(context_, features, logit_gradient, texts(), feature_gradient,
                       gradient_of(classifier_.weight), gradient_of(classifier_.bias));
  // A feature of 0 was stopped by dropout or by ReLU, and either stops its gradient.
  const float kept_scale = kept_scale_;
  for (int64_t i = 0; i < count; ++i) feature_gradient[i] *= features[i] != 0 ? kept_scale : 0;

  const Texts texts = table_.texts();
  const Winners<float> winners(context_, texts, layers_, feature_gradient, windows_.as<int32_t>(),
                               BatchTable::kPadding, false);
  float* const table_gradient = table_.add_gradient();
  std::vector<float*> filters;
  for (const auto& layer : layers_) filters.push_back(gradient_of(layer.weights));
  // Side by side, each gradient keeps its rows in one core's cache. On two cores that beat sharing
  // out first one and then the other. Further threads join the loops inside.
  winners.threads.run_tasks(2, [&](int64_t task) {
    task == 0 ? dense_table_gradient(winners, table_gradient, false)
              : filter_gradients(winners, filters, gradient_of(layers_[0].bias));
  });
}

void TrainedTextCnn::step(const AdamW& adam, float table_rate) {
  if (dense_gradients_.empty()) throw std::logic_error("a step needs a backward pass first");
  table_.adagrad(table_rate);
  adam.step(context_, dense_, dense_gradients_);
}

}  // namespace fastcnn
