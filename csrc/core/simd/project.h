// The matrix product of gathered embedding rows with a block of filters.

template <class T>
void pack(const T* weights, int64_t filters, int64_t width, int64_t dim, bool conv1d, T* panel,
          int64_t columns) {
  constexpr int lanes = kLanes<T>;
  const int64_t size = width * dim;
  if (columns > width * filters) {
    for (int64_t d = 1; d <= dim; ++d) store(panel + d * columns - lanes, Vec<T>{});
  }
  // A filter is `size` values in two nested runs; these are the runs' steps in the panel.
  const int64_t inner = conv1d ? width : dim;
  const int64_t inner_step = conv1d ? filters : columns, outer_step = conv1d ? columns : filters;
  for (int64_t f = 0; f < filters; f += lanes) {
    const int64_t valid = std::min<int64_t>(lanes, filters - f);
    const T* from = weights + f * size;
    int64_t at = f, run = 0;
    for (int64_t e = 0; e < size; e += lanes) {
      Vec<T> tile[lanes];
      const int64_t elements = std::min<int64_t>(lanes, size - e);
      if (elements == lanes) {
        FASTCNN_UNROLL
        for (int r = 0; r < lanes; ++r) tile[r] = load(from + (r < valid ? r : 0) * size + e);
        transpose<T>(tile);
      } else {
        for (int i = 0; i < elements; ++i) {
          T column[lanes] = {};
          for (int r = 0; r < valid; ++r) column[r] = from[r * size + e + i];
          tile[i] = load(column);
        }
      }
      for (int i = 0; i < elements; ++i) {
        store_first(panel + at, tile[i], valid);
        at += inner_step;
        if (++run == inner) at += outer_step - inner * inner_step, run = 0;
      }
    }
  }
}

#ifdef __x86_64__
// Each int32 of `a` and `b` holds two int16.
FASTCNN_INLINE Vec<int32_t> multiply_add(Vec<int32_t> sum, Vec<int32_t> a, Vec<int32_t> b) {
#if FASTCNN_VECTOR_BYTES == 64  // VNNI, which screen_at checks for: the level does not require it
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#elif FASTCNN_VECTOR_BYTES == 32
  return sum + (Vec<int32_t>)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
  return sum + (Vec<int32_t>)_mm_madd_epi16((__m128i)a, (__m128i)b);
#endif
}
#endif

// The accumulators of a tile take three quarters of the registers.
constexpr int kTileVectors = FASTCNN_REGISTERS / 8;
template <int Vectors>
constexpr int kTileRows = std::min(8, FASTCNN_REGISTERS * 3 / 4 / Vectors);

// out[Rows x Vectors] = rows[Rows x dim] * panel[dim x Vectors], of which only the first `valid`
// rows exist. Prefetches the rows at `next`.
template <class T, int Rows, int Vectors>
FASTCNN_INLINE void project_tile(const T* const* rows, const T* const* next, int64_t valid,
                                 int64_t dim, const T* panel, int64_t pitch, int64_t out_pitch,
                                 T* out) {
  constexpr int64_t line = 64 / sizeof(T);
  const T* row[Rows];
  Vec<T> sum[Rows][Vectors];
  FASTCNN_UNROLL
  for (int r = 0; r < Rows; ++r) {
    row[r] = rows[r < valid ? r : 0];
    FASTCNN_UNROLL
    for (int v = 0; v < Vectors; ++v) sum[r][v] = Vec<T>{};
  }
  for (int64_t d = 0; d < dim;) {
    FASTCNN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      if (next) prefetch<64>(next[r] + d);
    }
    for (const int64_t stop = std::min(d + line, dim); d < stop; ++d, panel += pitch) {
      Vec<T> weight[Vectors];
      FASTCNN_UNROLL
      for (int v = 0; v < Vectors; ++v) weight[v] = load(panel + v * kLanes<T>);
      FASTCNN_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vec<T> value = splat(row[r][d]);
        FASTCNN_UNROLL
        for (int v = 0; v < Vectors; ++v) sum[r][v] = multiply_add(sum[r][v], value, weight[v]);
      }
    }
  }
  FASTCNN_UNROLL
  for (int r = 0; r < Rows; ++r) {
    if (r >= valid) break;
    FASTCNN_UNROLL
    for (int v = 0; v < Vectors; ++v) store(out + r * out_pitch + v * kLanes<T>, sum[r][v]);
  }
}

// Rows [0, count) times `vectors` columns of vectors; `available` rows may be prefetched.
template <class T, int Vectors = kTileVectors>
void project_strip(int64_t vectors, const T* const* rows, int64_t count, int64_t available,
                   int64_t dim, const T* panel, int64_t pitch, int64_t out_pitch, T* out) {
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) {
      return project_strip<T, Vectors - 1>(vectors, rows, count, available, dim, panel, pitch,
                                           out_pitch, out);
    }
  }
  constexpr int full = kTileRows<Vectors>, half = full / 2;
  int64_t r = 0;
  for (; r + half < count; r += full) {
    const T* const* next = r + 2 * full <= available ? rows + r + full : nullptr;
    project_tile<T, full, Vectors>(rows + r, next, count - r, dim, panel, pitch, out_pitch,
                                   out + r * out_pitch);
  }
  if (r < count) {
    project_tile<T, half, Vectors>(rows + r, nullptr, count - r, dim, panel, pitch, out_pitch,
                                   out + r * out_pitch);
  }
}

// A strip is as many columns of the panel as a tile is wide. Where that is one cache line or less,
// the strip's lines lie a pitch apart and crowd into a few sets of the L1 cache. Many rows repay
// copying it to a buffer, which made the product 15% faster on Zen 3.
constexpr int64_t kCopiedDim = kTileVectors * FASTCNN_VECTOR_BYTES <= 64 ? 512 : 1;
constexpr int64_t kFewestRowsPerCopy = 96, kMostRowsPerCopy = 1024;

template <class T>
void project(const T* const* rows, int64_t count, int64_t dim, const T* panel, int64_t columns,
             int64_t out_pitch, T* out) {
  constexpr int64_t lanes = kLanes<T>, strip_pitch = kTileVectors * lanes;
  const int64_t vectors = columns / lanes;
  const int64_t strips = (vectors + kTileVectors - 1) / kTileVectors;
  const bool copies = dim <= kCopiedDim && strips > 1 && count >= kFewestRowsPerCopy;
  alignas(64) T copy[kCopiedDim * strip_pitch];
  // Every strip passes over a group of rows in turn. Where the strip is copied, the rows need not
  // stay in the L2 cache: prefetching them again costs less than copying more often.
  const int64_t groups = (count + kMostRowsPerCopy - 1) / kMostRowsPerCopy;
  const int64_t group = copies ? ((count - 1) / groups / 24 + 1) * 24 : 48;
  for (int64_t r = 0; r < count; r += group) {
    for (int64_t strip = 0; strip < strips; ++strip) {
      const int64_t first = vectors * strip / strips, last = vectors * (strip + 1) / strips;
      const T* from = panel + first * lanes;
      for (int64_t d = 0; copies && d < dim; ++d) {
        FASTCNN_UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
          if (v < last - first)
            store(copy + d * strip_pitch + v * lanes, load(from + d * columns + v * lanes));
        }
      }
      project_strip<T>(last - first, rows + r, std::min(group, count - r), count - r, dim,
                       copies ? copy : from, copies ? strip_pitch : columns, out_pitch,
                       out + r * out_pitch + first * lanes);
    }
  }
}
