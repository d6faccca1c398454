// The linear term beside a TextCNN's filters. For a text of n tokens,
//   logits [classes] += (weight[id 1] + ... + weight[id n]) / sqrt(n),
// but a text with no known token gets `prior` in place of its logits.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace fastcnn {

struct LinearTerm {
  static constexpr int64_t kPad = 0, kUnknown = 1;

  const float* weight;  // [vocabulary size, classes], or null for a model without the term
  const float* prior;   // [classes]
  int64_t classes;

  // Any padding must follow the text.
  template <class Id>
  void apply(const Id* ids, int64_t count, float* logits) const {
    if (!weight) return;
    while (count && ids[count - 1] == kPad) --count;
    if (std::none_of(ids, ids + count, [](Id id) { return id > kUnknown; })) {
      std::copy_n(prior, classes, logits);
      return;
    }
    const double scale = 1 / std::sqrt(double(count));
    int64_t first = 0;
    for (; first + 8 <= classes; first += 8) add<8>(ids, count, first, scale, logits);
    for (; first + 4 <= classes; first += 4) add<4>(ids, count, first, scale, logits);
    for (; first + 2 <= classes; first += 2) add<2>(ids, count, first, scale, logits);
    if (first < classes) add<1>(ids, count, first, scale, logits);
  }

 private:
  // A fixed number of classes at a time, so that their sums stay in registers.
  template <int Classes, class Id>
  void add(const Id* ids, int64_t count, int64_t first, double scale, float* logits) const {
    double sums[Classes] = {};  // float would lose digits over a long text
    for (int64_t i = 0; i < count; ++i) {
      const float* row = weight + ids[i] * classes + first;
#pragma GCC unroll 8
      for (int c = 0; c < Classes; ++c) sums[c] += row[c];
    }
    for (int c = 0; c < Classes; ++c) logits[first + c] += float(scale * sums[c]);
  }
};

}  // namespace fastcnn
