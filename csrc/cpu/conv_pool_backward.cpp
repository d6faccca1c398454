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
        threads_(threads_for(double(texts.batch + 4) * count_taps(layers_) *
                             (texts.dim / kernels.lanes + 4))),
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
          const T passed[] = {0, grad_[at]};  // not a branch, which would be unpredictable
          sums[f - begin] += passed[windows_[at] >= 0];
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
    std::vector<char> written(ids_.size());
    const auto row_of = [&](int32_t slot) {
      T* row = out + (dense ? ids_[slot] : slot - first_trained_) * texts_.dim;
      // A fresh page that is read first is mapped twice: to the shared zeros, then for writing.
      if (!written[slot]) written[slot] = true, std::fill_n(row, texts_.dim, T(0));
      return row;
    };
    // One layer at a time, so that its weights stay in the L2 cache.
    for (Filters<T> layer : layers_) {
      Scratch transposed;
      if (layer.conv1d)
        layer.weights = tap_major(layer.weights, layer.count, texts_.dim, layer.width, transposed);
      add_layer(layer, row_of);
    }
  }

 private:
  // Whether a feature passes a gradient back. Behind dropout a branch on it is unpredictable, so
  // callers collect these in bit masks.
  bool is_live(int64_t at) const { return (windows_[at] >= 0) & (grad_[at] != 0); }

  bool inside(int64_t position) const { return position >= 0 && position < texts_.length; }

  void block_gradient(const Filters<T>& block, const T* const* rows, T* out) const {
    constexpr int64_t words = 4, most = 32 * words;  // texts summed at once: short sums round less
    const int64_t dim = texts_.dim, width = block.width, size = width * dim;
    const Scratch staging(block.conv1d ? block.count * size * sizeof(T) : 0);
    T* sums = block.conv1d ? staging.as<T>() : out;
    for (int64_t first = 0; first < texts_.batch; first += most) {
      uint32_t live[words][kFiltersPerTask] = {};
      for (int64_t b = 0; b < std::min(most, texts_.batch - first); ++b) {
        const int64_t at = (first + b) * stride_ + block.feature;
        const uint32_t bit = 1u << b % 32;
        for (int64_t f = 0; f < block.count; ++f)
          live[b / 32][f] |= -uint32_t(is_live(at + f)) & bit;
      }
      for (int64_t f = 0; f < block.count; ++f) {
        if (first == 0) std::fill_n(sums + f * size, size, T(0));
        struct {
          const int32_t* slots;
          int32_t start;
          T scale;
        } winners[most];
        int64_t found = 0;
        for (int64_t word = 0; word < words; ++word) {
          for (uint32_t bits = live[word][f]; bits; bits &= bits - 1) {
            const int64_t text = first + 32 * word + __builtin_ctz(bits);
            const int64_t at = text * stride_ + block.feature + f;
            winners[found++] = {slots_.data() + text * texts_.length,
                                int32_t(windows_[at] - block.left), grad_[at]};
          }
        }
        for (int64_t tap = 0; found && tap < width; ++tap) {
          Term<T> terms[most];
          int64_t count = 0;
          for (int64_t i = 0; i < found; ++i) {
            const auto& [slots, start, scale] = winners[i];
            if (inside(start + tap)) terms[count++] = {rows[slots[start + tap]], scale};
          }
          kernels_.add_terms(terms, count, 0, dim, sums + f * size + tap * dim);
        }
      }
    }
    if (block.conv1d) transpose_filters(sums, block.count, width, dim, out);
  }

  template <class RowOf>
  void add_layer(const Filters<T>& layer, const RowOf& row_of) const {
    const int64_t length = texts_.length, taps = layer.count * layer.width;
    const int64_t most = std::clamp<int64_t>(kGroupTerms / (taps + length), 1, texts_.batch);
    const int64_t groups = ceil_div(texts_.batch, most);
    const Scratch term_memory(most * taps * sizeof(Term<T>));
    const Scratch end_memory(most * length * sizeof(int32_t));
    Term<T>* terms = term_memory.as<Term<T>>();
    int32_t* ends = end_memory.as<int32_t>();
    struct Run {  // the terms of one position, and its slot's next such run
      const Term<T>* terms;
      int32_t count, next;
    };
    std::vector<Run> runs;
    std::vector<int32_t> head(ids_.size(), -1), live;

    for (int64_t group = 0; group < groups; ++group) {
      const int64_t first = texts_.batch * group / groups;
      const int64_t count = texts_.batch * (group + 1) / groups - first;
      run_ranges(count, ceil_div(count, 4 * threads_), threads_, [&](int64_t b, int64_t stop) {
        for (; b < stop; ++b) sort_terms(layer, first + b, ends + b * length, terms + b * taps);
      });
      for (const int32_t slot : live) head[slot] = -1;
      live.clear(), runs.clear();
      for (int64_t b = 0; b < count; ++b) {
        const int32_t *end = ends + b * length, *slots = slots_.data() + (first + b) * length;
        for (int32_t t = 0, begin = 0; t < length; begin = end[t++]) {
          if (end[t] == begin || slots[t] < first_trained_) continue;
          if (head[slots[t]] < 0) live.push_back(slots[t]);
          const int32_t next = std::exchange(head[slots[t]], runs.size());
          runs.push_back({terms + b * taps + begin, end[t] - begin, next});
        }
      }
      run_ranges(live.size(), kSlotsPerTask, threads_, [&](int64_t begin, int64_t stop) {
        for (int64_t i = begin; i < stop; ++i) {
          T* row = row_of(live[i]);
          for (int32_t at = head[live[i]]; at >= 0; at = runs[at].next) {
            const Run& run = runs[at];
            if (run.next >= 0) __builtin_prefetch(runs[run.next].terms);
            kernels_.add_terms(run.terms, run.count, 0, texts_.dim, row);
          }
        }
      });
    }
  }

  // Counting sort of one text's terms by position: those of position t end at ends[t].
  void sort_terms(const Filters<T> layer, int64_t text, int32_t* ends, Term<T>* terms) const {
    struct Winner {
      int32_t filter, start;
    };
    const int64_t length = texts_.length, dim = texts_.dim, row = text * stride_ + layer.feature;
    const Scratch memory(layer.count * sizeof(Winner));
    Winner *const winners = memory.as<Winner>(), *end = winners;
    for (int64_t first = 0; first < layer.count; first += 64) {
      uint64_t live = 0;
      for (int64_t f = std::min(first + 64, layer.count); f-- > first;)
        live = 2 * live + is_live(row + f);
      for (; live; live &= live - 1) {
        const int32_t f = first + __builtin_ctzll(live);
        *end++ = {f, int32_t(windows_[row + f] - layer.left)};
      }
    }
    // A window's taps cover a range of positions: mark its edges, and sum twice.
    std::fill_n(ends, length, 0);
    for (const Winner* winner = winners; winner < end; ++winner) {
      const int64_t from = std::max(winner->start, 0),
                    to = std::max<int64_t>(winner->start + layer.width, 0);
      if (from < length) ++ends[from];
      if (to < length) --ends[to];
    }
    for (int32_t t = 0, count = 0, total = 0; t < length; ++t, total += count) {
      count += std::exchange(ends[t], total);
    }
    for (const Winner* winner = winners; winner < end; ++winner) {
      const auto [f, start] = *winner;
      const T scale = grad_[row + f];
      for (int64_t tap = 0; tap < layer.width; ++tap) {
        if (!inside(start + tap)) continue;
        terms[ends[start + tap]++] = {layer.weights + (f * layer.width + tap) * dim, scale};
      }
    }
  }

  const Kernels<T>& kernels_;
  const Texts& texts_;
  const std::vector<Filters<T>> layers_;
  const T* grad_;
  const int32_t* windows_;
  const int64_t stride_, threads_;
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
