// Window scores as sums of per-token projections, then max, bias and ReLU.

// Pools `Vectors` vectors of filters, from `filter` on, over every text of the job.
template <class T, bool FindWindows, int Vectors, int Lanes = kLanes<T>>
void pool_texts(const PoolJob<T>& job, int64_t filter) {
  using Values = Vec<T, Lanes>;
  using Index = Vec<IntLike<T>, Lanes>;
  const int64_t width = job.width, filters = job.filters;
  const T* const* projections = reinterpret_cast<const T* const*>(job.projections);
  for (int64_t text = 0; text < job.texts; ++text) {
    const int64_t first = job.starts[text] - job.left;
    const int64_t last =
        first + std::max<int64_t>(job.sizes[text] + job.left + job.right - width, 0);
    Values best[Vectors];
    Index where[Vectors];
    FASTCNN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      best[v] = splat<T, Lanes>(-std::numeric_limits<T>::infinity());
      where[v] = splat<IntLike<T>, Lanes>(-job.left);
    }
    for (int64_t t = first; t <= last; ++t) {
      Values score[Vectors];
      const T* row = projections[job.slots[t]] + filter;
      if (job.beyond_cache) {
        const T* upcoming = projections[job.slots[t + kLookahead / Vectors]] + filter;
        for (int64_t tap = 0; tap < width; ++tap) {
          prefetch<Vectors * Lanes * sizeof(T)>(upcoming + tap * filters);
        }
      }
      FASTCNN_UNROLL
      for (int v = 0; v < Vectors; ++v) score[v] = load<T, Lanes>(row + v * Lanes);
      for (int64_t tap = 1; tap < width; ++tap) {
        row = projections[job.slots[t + tap]] + tap * filters + filter;
        FASTCNN_UNROLL
        for (int v = 0; v < Vectors; ++v) score[v] += load<T, Lanes>(row + v * Lanes);
      }
      FASTCNN_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        // Strictly greater keeps the first of tied windows; the first NaN gets in, and stays.
        const Index wins = ~(score[v] <= best[v]) & (best[v] == best[v]);
        best[v] = wins ? score[v] : best[v];
        if constexpr (FindWindows)
          where[v] = wins ? splat<IntLike<T>, Lanes>(job.origin[t]) : where[v];
      }
    }
    FASTCNN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const int64_t f = filter + v * Lanes, at = text * job.output_stride + f;
      const Values feature = best[v] + load<T, Lanes>(job.bias + f);
      const Index zeroed = job.relu ? feature <= 0 : Index{};
      store_first(job.features + at, zeroed ? Values{} : feature, filters - f);
      if constexpr (FindWindows) {
        const Index window =
            zeroed ? splat<IntLike<T>, Lanes>(-1) : where[v] + IntLike<T>(job.left);
        store_first(job.windows + at, __builtin_convertvector(window, Vec<int32_t, Lanes>),
                    filters - f);
      }
    }
  }
}

template <class T, bool FindWindows, int Vectors = 4>
void pool_filters(const PoolJob<T>& job, int64_t filter = 0) {
  for (; job.filters - filter > (Vectors - 1) * kLanes<T>; filter += Vectors * kLanes<T>) {
    // A whole vector for the last few filters would straddle cache lines that nothing needs.
    if constexpr (Vectors == 1 && kLanes<T> > 4) {
      if (job.filters - filter <= 4) return pool_texts<T, FindWindows, 1, 4>(job, filter);
      if (kLanes<T> > 8 && job.filters - filter <= 8)
        return pool_texts<T, FindWindows, 1, kLanes<T> / 2>(job, filter);
    }
    pool_texts<T, FindWindows, Vectors>(job, filter);
  }
  if constexpr (Vectors > 1) pool_filters<T, FindWindows, Vectors - 1>(job, filter);
}

template <class T>
void pool(const PoolJob<T>& job) {
  job.windows ? pool_filters<T, true>(job) : pool_filters<T, false>(job);
}
