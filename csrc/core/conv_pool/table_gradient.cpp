// A token's gradient is a weighted sum of the filter taps that lay on it. Once a text's winners are
// sorted by where they start, those that cover one position are neighbours in that list. So each
// position of each text needs only a Run: a range of the list's terms.
#include "core/conv_pool/backward.h"

namespace fastcnn {
namespace {

template <class T>
class TableGradient {
 public:
  // `out` is a whole table if `dense`, or else has one row for each trained slot. The table must
  // be zeros to begin with.
  TableGradient(const Winners<T>& winners, T* out, bool dense)
      : kernels_(winners.context.template kernels<T>()),
        winners_(winners),
        out_(out),
        dense_(dense),
        written_(winners.ids.size()),
        first_run_(winners.ids.size(), -1) {}

  void write() {
    if constexpr (std::is_same_v<T, float>) {
      if (winners_.products) return winners_.products->table_gradient(winners_, out_, dense_);
    }
    // As many layers at a time as have their weights in the L2 cache together.
    std::vector<Filters<T>> layers;
    for (const auto& layer : winners_.layers) {
      const int64_t taps = count_taps(layers) + layer.count * layer.width;
      if (!layers.empty() && taps * winners_.texts.dim * sizeof(T) > kCachedBytes) {
        add(std::exchange(layers, {}));
      }
      layers.push_back(layer);
    }
    add(layers);
    for (size_t slot = winners_.first_trained; !dense_ && slot < written_.size(); ++slot) {
      if (!written_[slot]) std::fill_n(row_of(slot), winners_.texts.dim, T(0));
    }
  }

 private:
  static constexpr int64_t kGroupItems = 1 << 17;  // terms and runs at a time: bounds the memory
  static constexpr int64_t kFewestSlots = 16;      // in a task

  // The terms that cover one position. A slot's runs are chained, and one task sums them all.
  struct Run {
    const Term<T>* terms;
    int32_t count, position, slot;
    int32_t next;  // the index of this slot's next run, or -1
  };

  // Adds these layers' part of the gradient, for a group of texts at a time.
  void add(std::vector<Filters<T>> layers) {
    const Texts& texts = winners_.texts;
    std::vector<Scratch> transposed(layers.size());
    int64_t text_terms = 0, text_runs = 0, largest = 0;
    for (size_t i = 0; i < layers.size(); ++i) {
      Filters<T>& layer = layers[i];
      make_tap_major(winners_.context, layer, texts.dim, transposed[i]);
      text_terms += layer.count;
      text_runs += std::min(texts.length, layer.count * layer.width);
      largest = std::max(largest, layer.count);
    }
    const int64_t group_texts =
        std::clamp<int64_t>(kGroupItems / (text_terms + text_runs), 1, texts.batch);
    const Scratch term_memory(group_texts * text_terms * sizeof(Term<T>));
    const Scratch run_memory(group_texts * text_runs * sizeof(Run));
    Run* const runs = run_memory.as<Run>();
    std::vector<Run*> ends(group_texts);

    const int64_t groups = ceil_div(texts.batch, group_texts);
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t first = texts.batch * group / groups;
      const int64_t count = texts.batch * (group + 1) / groups - first;
      const Threads sorters =
          winners_.context.threads.for_work(4.0 * count * (text_terms + text_runs));
      sorters.run_ranges(count, ceil_div(count, 2 * sorters.count()), [&](int64_t b, int64_t stop) {
        Sorter sorter(largest);
        for (; b < stop; ++b) {
          Term<T>* terms = term_memory.as<Term<T>>() + b * text_terms;
          Run* end = runs + b * text_runs;
          for (const auto& layer : layers) {
            end = list_runs(layer, first + b, sorter, terms, end);
            terms += layer.count;
          }
          ends[b] = end;
        }
      });
      // Chain each slot's runs, and list the slots that have any.
      std::vector<int32_t> covered(std::min<int64_t>(count * text_runs, first_run_.size()) + 1);
      int64_t covered_count = 0;
      for (int64_t b = 0; b < count; ++b) {
        for (Run *run = runs + b * text_runs, *end = ends[b]; run < end; ++run) {
          run->next = std::exchange(first_run_[run->slot], run - runs);
          covered[covered_count] = run->slot;
          covered_count += run->next < 0;
        }
      }
      // Long tasks prefetch better, and short ones share out the frequent tokens' work.
      const int64_t grain = std::max(
          {kFewestSlots, 1024 / texts.dim, covered_count / (8 * winners_.threads.count())});
      winners_.threads.run_ranges(covered_count, grain, [&](int64_t begin, int64_t end) {
        add_runs(runs, covered.data() + begin, end - begin);
      });
      for (int64_t i = 0; i < covered_count; ++i)
        first_run_[covered[i]] = -1, written_[covered[i]] = true;
    }
  }

  T* row_of(int32_t slot) const {
    return out_ + winners_.gradient_row(slot, dense_) * winners_.texts.dim;
  }

  void add_runs(const Run* runs, const int32_t* slots, int64_t count) const {
    const int64_t dim = winners_.texts.dim;
    for (int64_t i = 0; i < count; ++i) {
      if (i + 4 < count) {
        __builtin_prefetch(row_of(slots[i + 4]), 1);
        __builtin_prefetch(runs + first_run_[slots[i + 4]]);
      }
      T* row = row_of(slots[i]);
      bool overwrite = !written_[slots[i]];
      for (int32_t at = first_run_[slots[i]]; at >= 0; at = runs[at].next, overwrite = false) {
        const Run& run = runs[at];
        // Another core may have written the terms, and is slower to ask than memory.
        const Run& next =
            runs[run.next >= 0 ? run.next : first_run_[slots[std::min(i + 1, count - 1)]]];
        for (int32_t k = 0; k < next.count; k += 4) __builtin_prefetch(next.terms + k);
        if (next.next >= 0) __builtin_prefetch(runs + next.next);
        kernels_.add_terms(run.terms, run.count, run.position * dim, dim, overwrite, row);
      }
    }
  }

  // Orders one layer's winners in one text by their windows.
  class Sorter {
   public:
    struct Bucket {
      int32_t window, end;
    };
    std::vector<Bucket> buckets;  // one for each window that has winners

    explicit Sorter(int64_t filters) : buckets(filters + 1), keys_(filters + 1) {}

    // Calls place(rank, filter, window) for each, and returns the number of buckets.
    template <class Place>
    int64_t sort(const int32_t* windows, const T* grad, int64_t filters, int64_t window_count,
                 const Place& place) {
      uint64_t *const keys = keys_.data(), *end = keys;
      for (int64_t f = 0; f < filters; ++f) {
        *end = static_cast<uint64_t>(windows[f]) << 32 | f;
        end += Winners<T>::has_gradient(windows[f], grad[f]);
      }
      Bucket* bucket = buckets.data();
      if (window_count > 8 * (end - keys)) {  // too few winners to repay a counting sort
        std::sort(keys, end);
        for (int32_t rank = 0; rank < end - keys; ++rank) {
          const int32_t window = keys[rank] >> 32;
          place(rank, uint32_t(keys[rank]), window);
          *bucket = {window, rank + 1};
          bucket += keys + rank + 1 == end || int32_t(keys[rank + 1] >> 32) != window;
        }
        return bucket - buckets.data();
      }
      ranks_.assign(window_count, 0);
      int32_t* const ranks = ranks_.data();
      for (const uint64_t* key = keys; key < end; ++key) ++ranks[*key >> 32];
      for (int32_t window = 0, total = 0; window < window_count; ++window) {
        const int32_t count = std::exchange(ranks[window], total);
        *bucket = {window, total += count};
        bucket += count > 0;
      }
      for (const uint64_t* key = keys; key < end; ++key) {
        place(ranks[*key >> 32]++, uint32_t(*key), *key >> 32);
      }
      return bucket - buckets.data();
    }

   private:
    std::vector<uint64_t> keys_;
    std::vector<int32_t> ranks_;
  };

  // Writes a text's terms, and from `run` on the runs of its covered positions. Returns their end.
  Run* list_runs(const Filters<T> layer, int64_t text, Sorter& sorter, Term<T>* terms,
                 Run* run) const {
    const int64_t length = winners_.texts.length, dim = winners_.texts.dim;
    const int64_t at = text * winners_.stride + layer.feature;
    const T* grad = winners_.grad + at;
    // Read from the offset of a position, a term gives the tap that lies there.
    const auto place = [&](int32_t rank, int64_t f, int64_t window) {
      terms[rank] = {layer.weights + f * layer.width * dim, grad[f], (window - layer.left) * dim};
    };
    const int64_t count =
        sorter.sort(winners_.windows + at, grad, layer.count, layer.windows(length), place);
    const auto* buckets = sorter.buckets.data();
    const int32_t* slots = winners_.slots(text);
    const int32_t first_trained = winners_.first_trained;
    int32_t begin = 0;
    for (int64_t last = 0, first = 0; last < count; ++last) {
      // The positions at which this bucket is the last to have started, with padding counted.
      int64_t stop = std::min(buckets[last].window + layer.width, layer.left + length);
      if (last + 1 < count) stop = std::min<int64_t>(stop, buckets[last + 1].window);
      for (int64_t t = std::max<int64_t>(buckets[last].window, layer.left); t < stop; ++t) {
        while (buckets[first].window + layer.width <= t) begin = buckets[first++].end;
        const int32_t position = t - layer.left, slot = slots[position];
        *run = {terms + begin, buckets[last].end - begin, position, slot, -1};
        run += slot >= first_trained;
      }
    }
    return run;
  }

  const Kernels<T>& kernels_;
  const Winners<T>& winners_;
  T* const out_;
  const bool dense_;
  std::vector<char> written_;       // by slot
  std::vector<int32_t> first_run_;  // by slot: its first run, or -1
};

}  // namespace

template <class T>
void sparse_table_gradient(const Winners<T>& winners, T* rows) {
  TableGradient<T>(winners, rows, false).write();
}

template <class T>
void dense_table_gradient(const Winners<T>& winners, void* gradient, bool mapped) {
  const Context& context = winners.context;
  const Texts& texts = winners.texts;
  const int64_t count = winners.count_trained(), *ids = winners.trained_ids();
  const size_t bytes = texts.rows * texts.row_bytes;
  char* const table = static_cast<char*>(gradient);
  if (mapped) {
    clear_mapping(context.threads, table, bytes, ids, count, texts.row_bytes);
  } else {
    clear(context.threads, table, bytes);
  }
  if (texts.storage == Storage::native) {
    return TableGradient<T>(winners, static_cast<T*>(gradient), true).write();
  }
  const Scratch sums(count * texts.dim * sizeof(T));
  sparse_table_gradient(winners, sums.as<T>());
  const Kernels<T>& kernels = context.kernels<T>();
  const Threads threads = context.threads.for_work(count * texts.dim / 4);
  threads.run_ranges(count, 256, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      kernels.narrow(sums.as<T>() + i * texts.dim, texts.dim, texts.storage,
                     table + ids[i] * texts.row_bytes);
    }
  });
}

template void sparse_table_gradient(const Winners<float>&, float*);
template void sparse_table_gradient(const Winners<double>&, double*);
template void dense_table_gradient(const Winners<float>&, void*, bool);
template void dense_table_gradient(const Winners<double>&, void*, bool);

}  // namespace fastcnn
