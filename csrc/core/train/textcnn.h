// A TextCNN under training: forward, backward and optimizers, a batch at a time.
//
// fastcnn/training/textcnn/network.py says what each call does, and its PyTorch twin is the
// reference. No result depends on the number of threads.
#pragma once

#include "core/conv_pool/filters.h"
#include "core/train/batch_table.h"
#include "core/train/dense.h"

namespace fastcnn {

class TrainedTextCnn {
 public:
  // The layers, whose biases must follow one another, and the classifier all lie in `dense`.
  TrainedTextCnn(const Context& context, const TrainedTable& table, const DenseWeights& dense,
                 std::vector<Filters<float>> layers, const Classifier& classifier)
      : context_(context),
        table_(context_, table),
        dense_(dense),
        layers_(std::move(layers)),
        classifier_(classifier) {}

  int64_t texts() const { return table_.texts().batch; }
  int64_t classes() const { return classifier_.classes; }

  void read(const int32_t* ids, int64_t texts, int64_t length);
  void forward(const Dropout& dropout, bool may_round, float* logits);
  void backward(const float* logit_gradient);
  void move_against(float size) { table_.move_along_gradient(size); }
  void step(const AdamW& adam, float table_rate);

 private:
  const Context context_;
  BatchTable table_;
  const DenseWeights dense_;
  const std::vector<Filters<float>> layers_;
  const Classifier classifier_;

  Scratch features_, windows_;  // of the last forward pass; the features are after dropout
  float kept_scale_ = 1;
  std::vector<Scratch> dense_gradients_;  // one for each backward pass, laid out as `dense_`
};

}  // namespace fastcnn
