// Window scores as plain dot products, which need no packed filters and fill the lanes however few
// the filters are. Every routine here sums in the same order, so equal windows tie exactly.

// Each of some windows against each of some filters, or if `Paired` against its own filter.
template <class T, int Windows, int Filters, bool Paired>
struct ScoreTile {
  const T* const* windows[Windows];
  const T* filters[Filters];
  const T *const *upcoming = nullptr, *const *upcoming_end = nullptr;  // rows to prefetch
  const T* const* next_windows[Paired ? Windows : 1];                  // likewise, if `Paired`
  Vec<T> sums[Windows][Paired ? 1 : Filters];

  template <bool Masked>
  FASTCNN_INLINE void step(const T* const* rows, int64_t tap_start, int64_t d,
                           Vec<IntLike<T>> keep) {
    Vec<T> weight[Filters];
    FASTCNN_UNROLL
    for (int f = 0; f < Filters; ++f) {
      weight[f] = load(filters[f] + tap_start + d);
      if constexpr (Masked) weight[f] = keep ? weight[f] : Vec<T>{};
    }
    FASTCNN_UNROLL
    for (int w = 0; w < Windows; ++w) {
      Vec<T> value = load(rows[w] + d);
      if constexpr (Masked) value = keep ? value : Vec<T>{};
      FASTCNN_UNROLL
      for (int f = 0; f < (Paired ? 1 : Filters); ++f) {
        sums[w][f] = multiply_add(sums[w][f], value, weight[Paired ? w : f]);
      }
    }
  }

  // A row's last vector overlaps the one before it, and the lanes they share are masked.
  FASTCNN_INLINE void run(int64_t width, int64_t dim) {
    constexpr int lanes = kLanes<T>;
    Vec<IntLike<T>> lane;
    for (int i = 0; i < lanes; ++i) lane[i] = i;
    FASTCNN_UNROLL
    for (int w = 0; w < Windows; ++w) {
      FASTCNN_UNROLL
      for (int f = 0; f < (Paired ? 1 : Filters); ++f) sums[w][f] = Vec<T>{};
    }
    for (int64_t tap = 0; tap < width; ++tap) {
      const T* rows[Windows];
      FASTCNN_UNROLL
      for (int w = 0; w < Windows; ++w) rows[w] = windows[w][tap];
      if constexpr (Paired) {  // the windows lie anywhere, so the hardware cannot foresee them
        const T* later[Windows];
        FASTCNN_UNROLL
        for (int w = 0; w < Windows; ++w) {
          later[w] = tap + 1 < width ? windows[w][tap + 1] : next_windows[w][0];
        }
        for (int64_t d = 0; d + lanes <= dim; d += lanes) {
          FASTCNN_UNROLL
          for (int w = 0; w < Windows; ++w) {
            if (d % (64 / sizeof(T)) == 0) prefetch<1>(later[w] + d);
          }
          step<false>(rows, tap * dim, d, lane);
        }
      } else if (upcoming != upcoming_end) {
        const int64_t ahead = (upcoming_end - upcoming + width - tap - 1) / (width - tap);
        // A share of them beside each tap, so that the products hide the wait.
        for (int64_t d = 0; d + lanes <= dim; d += lanes) {
          for (int64_t r = 0; r < ahead; ++r) prefetch<1>(upcoming[r] + d);
          step<false>(rows, tap * dim, d, lane);
        }
        upcoming += ahead;
      } else {
        for (int64_t d = 0; d + lanes <= dim; d += lanes) step<false>(rows, tap * dim, d, lane);
      }
      if (const IntLike<T> rest = dim % lanes) {
        step<true>(rows, tap * dim, dim - lanes, lane >= lanes - rest);
      }
    }
  }
};

constexpr int kScoreWindows = FASTCNN_REGISTERS == 32 ? 6 : 4;
constexpr int kScoreFilters = FASTCNN_REGISTERS == 32 ? 4 : 3;

// Scores the windows from `first` on, in as many whole tiles as they nearly fill.
template <class T, int Filters, int Windows = kScoreWindows>
void score_strip(const ScoreJob<T>& job, int64_t filter, int64_t first = 0) {
  for (; job.count - first > Windows / 2; first += Windows) {
    ScoreTile<T, Windows, Filters, false> tile;
    FASTCNN_UNROLL
    for (int w = 0; w < Windows; ++w) {
      tile.windows[w] = job.windows[std::min(first + w, job.count - 1)];
    }
    FASTCNN_UNROLL
    for (int f = 0; f < Filters; ++f) {
      tile.filters[f] = job.weights + (filter + f) * job.width * job.dim;
    }
    if (filter == 0 && job.count - first > Windows) {  // the next tile's new rows
      tile.upcoming = tile.windows[Windows - 1] + job.width;
      tile.upcoming_end = job.windows[std::min(first + 2 * Windows, job.count) - 1] + job.width;
    }
    tile.run(job.width, job.dim);
    FASTCNN_UNROLL
    for (int w = 0; w < Windows; ++w) {
      if (first + w >= job.count) break;
      T* out = job.scores + (first + w) * job.pitch + filter;
      FASTCNN_UNROLL
      for (int f = 0; f < Filters; ++f) out[f] = total<T>(tile.sums[w][f]);
    }
  }
  if constexpr (Windows > 1) score_strip<T, Filters, Windows / 2>(job, filter, first);
}

template <class T, int Filters>
void score_from(const ScoreJob<T>& job, int64_t filter) {
  for (; job.filters - filter >= Filters; filter += Filters) score_strip<T, Filters>(job, filter);
  if constexpr (Filters > 1) score_from<T, Filters - 1>(job, filter);
}

template <class T>
void score(const ScoreJob<T>& job) {
  score_from<T, kScoreFilters>(job, 0);
}

inline void score_candidates(const float* const* rows, const float* weights, int64_t width,
                             int64_t dim, Candidate* candidates, int64_t count) {
  constexpr int together = 4;  // enough independent sums to hide the FMA's latency
  for (int64_t first = 0; first < count; first += together) {
    ScoreTile<float, together, together, true> tile;
    FASTCNN_UNROLL
    for (int i = 0; i < together; ++i) {
      const Candidate& candidate = candidates[std::min(first + i, count - 1)];
      tile.windows[i] = rows + candidate.window;
      tile.next_windows[i] = rows + candidates[std::min(first + together + i, count - 1)].window;
      tile.filters[i] = weights + candidate.filter * width * dim;
    }
    tile.run(width, dim);
    FASTCNN_UNROLL
    for (int i = 0; i < together; ++i) {
      if (first + i < count) candidates[first + i].score = total<float>(tile.sums[i][0]);
    }
  }
}
