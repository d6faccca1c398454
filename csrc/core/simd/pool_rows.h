// The frozen model's pooling of one text: best[f] = max over t of sum over j of rows[t + j][j, f].
//
// Unlike pool.h, it takes every block of filters along the text together. Its rows come from main
// memory, which is three times as fast when each row is read from end to end.

constexpr int kLineVectors = kRowLine / kLanes<float>;

// Raises `best` to the scores of `Windows` consecutive windows, and prefetches later windows' rows.
template <class Stored, int Windows>
FASTCNN_INLINE void pool_windows(const Stored* const* rows, const RowBlock& block, float* best) {
  const int64_t filters = block.filters, width = block.width, column = block.column;
  for (int64_t f = 0; f < filters; f += kRowLine) {
    Vec<float> score[Windows][kLineVectors];
    FASTCNN_UNROLL
    for (int t = 0; t < Windows; ++t) {
      prefetch<64>(rows[t + kRowsAhead] + column + f);
      FASTCNN_UNROLL
      for (int v = 0; v < kLineVectors; ++v) {
        score[t][v] = load_as<float>(rows[t] + column + f + v * kLanes<float>);
      }
    }
    for (int64_t tap = 1, at = column + filters + f; tap < width; ++tap, at += filters) {
      FASTCNN_UNROLL
      for (int t = 0; t < Windows; ++t) {
        prefetch<64>(rows[t + tap + kRowsAhead] + at);
        FASTCNN_UNROLL
        for (int v = 0; v < kLineVectors; ++v) {
          score[t][v] += load_as<float>(rows[t + tap] + at + v * kLanes<float>);
        }
      }
    }
    FASTCNN_UNROLL
    for (int v = 0; v < kLineVectors; ++v) {
      Vec<float> most = load(best + f + v * kLanes<float>);
      Vec<int32_t> is_nan{};  // all ones, which is itself a NaN, and stays one
      FASTCNN_UNROLL
      for (int t = 0; t < Windows; ++t) {
        most = score[t][v] > most ? score[t][v] : most;
        is_nan |= score[t][v] != score[t][v];
      }
      store(best + f + v * kLanes<float>, (Vec<float>)((Vec<int32_t>)most | is_nan));
    }
  }
}

template <class Stored>
void pool_rows_of(const RowsJob& job) {
  // As many windows as AVX2's registers hold. On Zen 3, 4 took up to a tenth longer and 8 no less.
  constexpr int step = 6;
  const Stored* const* rows = reinterpret_cast<const Stored* const*>(job.rows);
  for (int64_t i = 0; i < job.block_count * kRowBlockFilters; i += kLanes<float>) {
    store(job.best + i, splat(-std::numeric_limits<float>::infinity()));
  }
  bool has_more = true;
  for (int64_t first = 0; has_more; first += step) {
    has_more = false;
    for (int64_t b = 0; b < job.block_count; ++b) {
      const RowBlock& block = job.blocks[b];
      const int64_t windows = std::max<int64_t>(job.length + block.extra_windows, 1);
      float* best = job.best + b * kRowBlockFilters;
      if (first >= windows) continue;
      has_more |= first + step < windows;
      if (windows >= step) {  // the last step may repeat some windows, which a max does not mind
        const int64_t start = std::min(first, windows - step);
        pool_windows<Stored, step>(rows + start - block.left, block, best);
      } else {
        for (int64_t t = 0; t < windows; ++t) {
          pool_windows<Stored, 1>(rows + t - block.left, block, best);
        }
      }
    }
  }
  for (int64_t b = 0; b < job.block_count; ++b) {
    const RowBlock& block = job.blocks[b];
    for (int64_t f = 0; f < block.filters; f += kLanes<float>) {
      const Vec<float> sum =
          load(job.best + b * kRowBlockFilters + f) + load(job.packed + block.bias + f);
      const Vec<float> rectified = sum <= 0 ? Vec<float>{} : sum;
      store_first(job.features + block.feature + f, job.relu ? rectified : sum, block.filters - f);
    }
  }
}

inline void pool_rows(const RowsJob& job) {
  switch (job.storage) {
    case Storage::bfloat16: return pool_rows_of<BFloat16>(job);
    case Storage::float16: return pool_rows_of<Half>(job);
    default: return pool_rows_of<float>(job);
  }
}
