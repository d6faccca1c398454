// Backward from the winning windows alone. Every gradient row is a weighted sum of other rows,
// made by one task in a fixed order: there are no atomics, and the result is deterministic.
#include <torch/csrc/stable/library.h>

#include "filters.h"
#include "texts.h"

namespace fastcnn {
namespace {

// Texts are taken in groups of about this many terms, which bounds the working memory.
constexpr int64_t kGroupTerms = 1 << 19;
constexpr int64_t kFiltersPerTask = 16, kSlotsPerTask = 8;

template <class T>
class Backward {
 public:
  Backward(const Kernels<T>& kernels, const Texts& texts, std::vector<Filters<T>> layers,
           const T* grad, const int32_t* windows, int64_t padding_idx)
      : kernels_(kernels),
        texts_(texts),
        layers_(std::move(layers)),
        grad_(grad),
        windows_(windows),
        stride_(count_features(layers_)),
        taps_(count_taps(layers_)),
        threads_(threads_for(double(texts.batch + 4) * taps_ * (texts.dim / kernels.lanes + 4))),
        slots_(texts.batch * texts.length) {
    Slots distinct(std::min<int64_t>(slots_.size(), texts.rows) + 1);
    if (padding_idx >= 0) distinct.of(padding_idx);
    first_trained_ = distinct.ids.size();
    for (int64_t at = 0; at < static_cast<int64_t>(slots_.size()); ++at) {
      const int64_t id = texts.id(0, at);
      slots_[at] = at > 0 && id == texts.id(0, at - 1) ? slots_[at - 1] : distinct.of(id);
    }
    ids_ = std::move(distinct.ids);
  }

  // The rows of the table that have a gradient.
  const int64_t* trained_ids() const { return ids_.data() + first_trained_; }
  int64_t trained_count() const { return ids_.size() - first_trained_; }

  void bias_gradient(T* out) const {
    run_ranges(stride_, 64, threads_, [&](int64_t begin, int64_t end) {
      double sums[64] = {};
      for (int64_t b = 0; b < texts_.batch; ++b) {
        for (int64_t f = begin, at = b * stride_ + f; f < end; ++f, ++at) {
          const T grad = grad_[at];
          sums[f - begin] += windows_[at] >= 0 ? grad : T(0);
        }
      }
      std::copy_n(sums, end - begin, out + begin);
    });
  }

  // `outputs` has an entry for each layer, null if that layer is frozen.
  void weight_gradients(const std::vector<T*>& outputs) const {
    std::vector<Filters<T>> blocks;
    std::vector<T*> block_outputs;
    for (size_t i = 0; i < layers_.size(); ++i) {
      if (!outputs[i]) continue;
      for (const auto& block :
           split<T>({layers_[i]}, texts_.dim, [](int64_t) { return kFiltersPerTask; })) {
        blocks.push_back(block);
        block_outputs.push_back(outputs[i] + (block.weights - layers_[i].weights));
      }
    }
    if (blocks.empty()) return;
    const Rows<T> rows(kernels_, texts_, ids_);
    run_tasks(blocks.size(), threads_, [&](int64_t i) {
      block_gradient(blocks[i], rows.pointers.data(), block_outputs[i]);
    });
  }

  // Adds to zeros: a whole table if `dense`, or else one row for each of `trained_ids`.
  void table_gradient(T* out, bool dense) const {
    const int64_t length = texts_.length, dim = texts_.dim;
    const Scratch transposed(taps_ * dim * sizeof(T));
    const std::vector<Filters<T>> layers = tap_major(transposed.as<T>());
    const int64_t most = std::clamp<int64_t>(kGroupTerms / (taps_ + length), 1, texts_.batch);
    const int64_t groups = ceil_div(texts_.batch, most);
    const Scratch terms(most * taps_ * sizeof(Term<T>));
    std::vector<int32_t> ends(most * (length + 1)), next(most * length), head(ids_.size(), -1),
        live;

    for (int64_t group = 0; group < groups; ++group) {
      const int64_t first = texts_.batch * group / groups;
      const int64_t count = texts_.batch * (group + 1) / groups - first;
      run_tasks(count, threads_, [&](int64_t b) {
        sort_terms(layers, first + b, &ends[b * (length + 1)], terms.as<Term<T>>() + b * taps_);
      });
      // Link each slot's positions that have terms.
      live.clear();
      for (int64_t b = 0; b < count; ++b) {
        const int32_t *end = &ends[b * (length + 1)], *slots = slots_.data() + (first + b) * length;
        for (int64_t t = 0; t < length; ++t) {
          if (end[t + 1] == end[t] || slots[t] < first_trained_) continue;
          if (head[slots[t]] < 0) live.push_back(slots[t]);
          next[b * length + t] = std::exchange(head[slots[t]], b * length + t);
        }
      }
      run_ranges(live.size(), kSlotsPerTask, threads_, [&](int64_t begin, int64_t stop) {
        for (int64_t i = begin; i < stop; ++i) {
          const int32_t slot = live[i];
          T* row = out + (dense ? ids_[slot] : slot - first_trained_) * dim;
          // A fresh page that is read first is mapped twice: to the shared zeros, then for writing.
          if (group == 0) std::fill_n(row, dim, T(0));
          for (int32_t at = std::exchange(head[slot], -1); at >= 0; at = next[at]) {
            const int32_t b = at / static_cast<int32_t>(length), *end = &ends[at + b];
            kernels_.add_terms(terms.as<Term<T>>() + b * taps_ + end[0], end[1] - end[0], 0, dim,
                               row);
          }
        }
      });
    }
  }

 private:
  // The taps [first, last) of a window that lie inside the text, and the position of tap 0.
  struct Reach {
    int64_t start, first, last;
  };

  Reach reach(const Filters<T>& filters, int64_t at) const {
    const int64_t start = windows_[at] - filters.left;
    return {start, std::max<int64_t>(-start, 0), std::min(filters.width, texts_.length - start)};
  }

  // Writes the indices i < count, at `at + i * step`, that pass a gradient. Without branches:
  // behind dropout they would be unpredictable.
  int64_t find_live(int64_t at, int64_t step, int64_t count, int32_t* live) const {
    int64_t found = 0;
    for (int64_t i = 0; i < count; ++i, at += step) {
      live[found] = static_cast<int32_t>(i);
      found += (windows_[at] >= 0) & (grad_[at] != 0);
    }
    return found;
  }

  void block_gradient(const Filters<T>& block, const T* const* rows, T* out) const {
    constexpr int64_t most = 128;  // texts summed at once: short sums round less
    const int64_t dim = texts_.dim, width = block.width, size = width * dim;
    const Scratch memory(width * most * sizeof(Term<T>));
    const Scratch staging(block.conv1d ? block.count * size * sizeof(T) : 0);
    Term<T>* terms = memory.as<Term<T>>();
    T* sums = block.conv1d ? staging.as<T>() : out;
    std::vector<int64_t> counts(width);
    int32_t live[most];
    for (int64_t first = 0; first < texts_.batch; first += most) {
      for (int64_t f = 0; f < block.count; ++f) {
        if (first == 0) std::fill_n(sums + f * size, size, T(0));
        const int64_t column = first * stride_ + block.feature + f;
        const int64_t found =
            find_live(column, stride_, std::min(most, texts_.batch - first), live);
        for (int64_t i = 0; i < found; ++i) {
          const int64_t at = column + live[i] * stride_;
          const Reach taps = reach(block, at);
          const int64_t start = (first + live[i]) * texts_.length + taps.start;
          for (int64_t tap = taps.first; tap < taps.last; ++tap) {
            terms[tap * most + counts[tap]++] = {rows[slots_[start + tap]], grad_[at]};
          }
        }
        for (int64_t tap = 0; found && tap < width; ++tap) {
          kernels_.add_terms(terms + tap * most, std::exchange(counts[tap], 0), 0, dim,
                             sums + f * size + tap * dim);
        }
      }
    }
    if (block.conv1d) transpose_filters(sums, block.count, width, dim, out);
  }

  // The layers, with Conv1d weights copied to `space` so that each tap is a row.
  std::vector<Filters<T>> tap_major(T* space) const {
    std::vector<Filters<T>> layers = layers_;
    for (auto& layer : layers) {
      if (!layer.conv1d) continue;
      const int64_t size = layer.width * texts_.dim;
      run_ranges(layer.count, kFiltersPerTask, threads_, [&](int64_t begin, int64_t end) {
        transpose_filters(layer.weights + begin * size, end - begin, texts_.dim, layer.width,
                          space + begin * size);
      });
      layer.weights = space;
      space += layer.count * size;
    }
    return layers;
  }

  // Counting sort of one text's terms: position t gets terms[ends[t] .. ends[t + 1]).
  void sort_terms(const std::vector<Filters<T>>& layers, int64_t text, int32_t* ends,
                  Term<T>* terms) const {
    const Scratch memory((stride_ + layers.size()) * sizeof(int32_t));
    int32_t *live = memory.as<int32_t>(), *found = live + stride_;
    for (size_t i = 0; i < layers.size(); ++i) {
      const auto& layer = layers[i];
      found[i] = find_live(text * stride_ + layer.feature, 1, layer.count, live + layer.feature);
    }
    const auto each_term = [&](const auto& visit) {
      for (size_t i = 0; i < layers.size(); ++i) {
        const Filters<T> layer = layers[i];
        for (const int32_t *f = live + layer.feature, *end = f + found[i]; f < end; ++f) {
          const int64_t at = text * stride_ + layer.feature + *f;
          const Reach taps = reach(layer, at);
          for (int64_t tap = taps.first; tap < taps.last; ++tap) {
            visit(taps.start + tap,
                  Term<T>{layer.weights + (*f * layer.width + tap) * texts_.dim, grad_[at]});
          }
        }
      }
    };
    std::fill_n(ends, texts_.length + 1, 0);
    each_term([&](int64_t t, Term<T>) { ++ends[t + 1]; });
    for (int32_t t = 0, total = 0; t < texts_.length; ++t)
      total += std::exchange(ends[t + 1], total);
    each_term([&](int64_t t, Term<T> term) { terms[ends[t + 1]++] = term; });
  }

  const Kernels<T>& kernels_;
  const Texts& texts_;
  const std::vector<Filters<T>> layers_;
  const T* grad_;
  const int32_t* windows_;
  const int64_t stride_, taps_, threads_;
  std::vector<int32_t> slots_;  // by position
  std::vector<int64_t> ids_;    // by slot; the padding row, if any, is slot 0
  int64_t first_trained_;
};

// Fills `filter_grads`: one for each layer and then the biases', skipping those that are empty.
// The table's gradient is added to the zeros in `dense`, or if `compact` returned as rows and
// values.
std::tuple<Tensor, Tensor> conv_pool_backward(int64_t level, Tensor grad, Tensor windows,
                                              std::optional<Tensor> ids, Tensor table,
                                              std::optional<Tensor> static_table,
                                              std::vector<Tensor> weights,
                                              std::vector<int64_t> padding, int64_t padding_idx,
                                              bool compact, std::optional<Tensor> dense,
                                              std::vector<Tensor> filter_grads) {
  const Texts texts(ids, table, static_table, std::nullopt);
  const auto run = [&](auto zero) -> std::tuple<Tensor, Tensor> {
    using T = decltype(zero);
    const Backward<T> backward(kernels_at<T>(level), texts, read_layers<T>(weights, {}, padding),
                               read<T>(grad), read<int32_t>(windows), padding_idx);
    std::vector<T*> outputs;
    for (const Tensor& out : filter_grads) outputs.push_back(out.numel() ? write<T>(out) : nullptr);
    if (outputs.back()) backward.bias_gradient(outputs.back());
    backward.weight_gradients(outputs);
    if (dense) backward.table_gradient(write<T>(*dense), true);

    const int64_t count = compact ? backward.trained_count() : 0;
    const Tensor rows = allocate(grad, {count}, ScalarType::Long);
    Tensor values = allocate(grad, {count, texts.dim}, kDtype<T>);
    if (count > 0) {
      std::copy_n(backward.trained_ids(), count, write<int64_t>(rows));
      torch::stable::zero_(values);
      backward.table_gradient(write<T>(values), false);
    }
    return {rows, values};
  };
  return is_double(table) ? run(0.0) : run(0.0f);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastcnn_cpu, m) {
  m.def(
      "conv_pool_backward(int level, Tensor grad, Tensor windows, Tensor? ids, Tensor table, "
      "Tensor? static_table, Tensor[] weights, int[] padding, int padding_idx, bool compact, "
      "Tensor(a!)? dense, Tensor(b!)[] filter_grads) -> (Tensor, Tensor)");
}
STABLE_TORCH_LIBRARY_IMPL(fastcnn_cpu, CPU, m) {
  m.impl("conv_pool_backward", TORCH_BOX(&conv_pool_backward));
}

}  // namespace fastcnn
