// The vectors of one batch's distinct ids, as a small table that stays in the cache.
#pragma once

#include "core/conv_pool/texts.h"

namespace fastcnn {

// An id's vector is its row of `rows` plus, for a pair of tokens, the row of its first token.
struct TrainedTable {
  float* rows;
  const float* static_rows;     // null, or a second table that is added and never changes
  const int32_t* first_tokens;  // by id; a token's is itself
  float* squares;               // by id, Adagrad's sums; null if the table is frozen
  int64_t size, dim;
};

class BatchTable {
 public:
  static constexpr int64_t kPadding = 0;  // in both tables, the zero vector that is never trained

  BatchTable(const Context& context, const TrainedTable& whole)
      : context_(context), whole_(whole) {}

  // Starts a batch of ids [texts, length].
  void gather(const int32_t* ids, int64_t texts, int64_t length);

  // The batch, as ids into the small table.
  Texts texts() const;

  // Room for one more backward pass's gradient, in the small table's shape.
  float* add_gradient();

  // Moves the small table by `size` in all, the way that the last gradient points.
  void move_along_gradient(float size);

  // Adagrad with one sum of squares for each row, on the whole table, from all the gradients.
  void adagrad(float rate) const;

 private:
  template <class Body>
  void run_rows(int64_t count, const Body& body) const;

  const Context& context_;
  const TrainedTable whole_;
  int64_t texts_ = 0, length_ = 0;
  std::vector<int64_t> slots_;  // by position
  // By slot. The first `vector_count_` are in the batch. The rest are tokens that only start pairs.
  std::vector<int64_t> ids_;
  int64_t vector_count_ = 0;
  // By slot: for a token the first of its pairs, and for a pair the next. -1 ends the list.
  std::vector<int32_t> next_pair_;
  Scratch vectors_;
  std::vector<Scratch> gradients_;
};

}  // namespace fastcnn
