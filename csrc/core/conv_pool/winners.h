// What both gradients are made from: each feature's winner, the window that gave its max, and the
// distinct tokens under the winners, numbered as slots (see Slots).
#pragma once

#include "core/conv_pool/product_gradients.h"

namespace fastcnn {

template <class T>
struct Winners {
  const Context& context;
  const Texts& texts;
  const std::vector<Filters<T>> layers;
  const T* grad;           // the features' gradient, [texts, stride]
  const int32_t* windows;  // likewise
  const int64_t stride;
  const Threads threads;
  std::vector<int64_t> ids;  // by slot
  int64_t first_trained;     // 1 if slot 0 is the padding row, which gets no gradient; else 0
  std::optional<ProductGradients> products;  // if the gradients are to be taken that way

  // With `every_id`, tokens that no winner covers get a slot too.
  Winners(const Context& context, const Texts& texts, std::vector<Filters<T>> filters,
          const T* grad, const int32_t* windows, int64_t padding_idx, bool every_id)
      : context(context),
        texts(texts),
        layers(std::move(filters)),
        grad(grad),
        windows(windows),
        stride(count_features(layers)),
        threads(context.threads.for_work(double(texts.batch + 4) * count_taps(layers) *
                                         (texts.dim / 16 + 4))),
        first_trained(padding_idx >= 0),
        slots_(texts.batch * texts.length * sizeof(int32_t)) {
    const Texts source = texts;  // a local copy stays in registers
    const int64_t length = source.length, taps = count_taps(layers);
    const bool all = every_id || 2 * taps > length;
    Slots distinct(source.batch * (all ? length : taps) + 1, source.rows);
    if (padding_idx >= 0) distinct.of(padding_idx);
    for (int64_t text = 0; text < source.batch; ++text) {
      int32_t* slot = slots_.as<int32_t>() + text * length;
      const auto give_slots = [&](int64_t from, int64_t to) {
        for (int64_t t = std::max<int64_t>(from, 0); t < std::min(to, length); ++t) {
          slot[t] = distinct.of(source.id(text, t));
        }
      };
      if (all) {
        give_slots(0, length);
        continue;
      }
      for (const auto& layer : layers) {
        for (int64_t f = 0, at = text * stride + layer.feature; f < layer.count; ++f, ++at) {
          const int64_t start = windows[at] - layer.left;
          if (has_gradient(windows[at], grad[at])) give_slots(start, start + layer.width);
        }
      }
    }
    ids = distinct.ids();
    if constexpr (std::is_same_v<T, float>) products = ProductGradients::where_faster(*this);
  }

  const int64_t* trained_ids() const { return ids.data() + first_trained; }
  int64_t count_trained() const { return ids.size() - first_trained; }

  // A trained slot's row in the table's gradient, dense or sparse.
  int64_t gradient_row(int64_t slot, bool dense) const {
    return dense ? ids[slot] : slot - first_trained;
  }

  // By position. Those that no winner with a gradient covers may be undefined.
  const int32_t* slots(int64_t text) const { return slots_.as<int32_t>() + text * texts.length; }

  // Whether a feature passes a gradient back. Behind dropout a branch on it is unpredictable.
  static bool has_gradient(int32_t window, T grad) { return (window >= 0) & (grad != 0); }

 private:
  Scratch slots_;
};

}  // namespace fastcnn
