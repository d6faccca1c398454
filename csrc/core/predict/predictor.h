// Texts to logits, for a trained TextCNN. It is a frozen model (core/frozen.h) whose table of
// projections starts empty and gains a row for each token that it meets, while the budget lasts.
//
// Every call may be made from any thread, and before or after a fork.
#pragma once

#include <variant>

#include "core/frozen.h"
#include "core/predict/compressed_table.h"
#include "core/predict/lexicon.h"
#include "core/predict/linear_term.h"
#include "core/predict/shared_rows.h"

namespace fastcnn {

class Predictor : Untabulated {
 public:
  // All that these point to must outlive the predictor. The lexicon must not grow.
  struct Model {
    Lexicon* lexicon;
    const PairTable* pairs;
    int64_t max_length, vocabulary_size, dim, classes;
    std::variant<const float*, CompressedTable> vectors;  // the former is [vocabulary_size, dim]
    std::vector<Filters<float>> layers;
    const float *class_weight, *class_bias;
    LinearTerm linear;
  };

  struct Outcome {
    int64_t cut = 0;  // how many texts had more than `max_length` tokens
    // The texts that `Lexicon::split` refused. Their logits mean nothing.
    std::vector<int64_t> refused;
  };

  // `memory_budget` is the most bytes of tokens' projections to keep.
  Predictor(Level level, Model model, int64_t memory_budget);

  // Writes `logits` [texts, classes].
  Outcome logits(const std::vector<TextView>& texts, bool needs_composing, Threads threads,
                 float* logits) const;

  // As `conv_pool_forward` of `ids` [texts, length], and their `logits` too.
  void winning_windows(const int32_t* ids, int64_t texts, int64_t length, float* logits,
                       float* features, int32_t* windows) const;

  const FrozenLayout& layout() const { return layout_; }
  int64_t tabulated_rows() const { return table_.size() - 1; }  // without the zero vector's

 private:
  Outcome score(const TextView* texts, int64_t count, bool needs_composing, float* logits) const;
  Rows<float> vectors(const Context& context, const std::vector<int64_t>& ids) const override;
  void keep(int64_t id, const void* row) const override { table_.add(id, row); }

  const Context one_thread_;
  const Model model_;
  const FrozenLayout layout_;
  const Scratch packed_;
  const SharedRows table_;
};

}  // namespace fastcnn
