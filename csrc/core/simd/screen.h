// The vectorised steps of screening (see conv_pool/screening.h).

// One bit for each lane that is at least its threshold.
FASTCNN_INLINE uint32_t at_least(Vec<float> value, Vec<float> threshold) {
#if FASTCNN_VECTOR_BYTES == 64
  return _mm512_cmp_ps_mask(value, threshold, _CMP_GE_OQ);
#elif FASTCNN_VECTOR_BYTES == 32
  return _mm256_movemask_ps((__m256)(value >= threshold));
#else
  return _mm_movemask_ps((__m128)(value >= threshold));
#endif
}

inline float squared_length(const float* row, int64_t dim, const float* upcoming) {
  constexpr int lanes = kLanes<float>;
  Vec<float> even = {}, odd = {};
  int64_t i = 0;
  for (; i + 2 * lanes <= dim; i += 2 * lanes) {
    prefetch<2 * FASTCNN_VECTOR_BYTES>(upcoming + i);
    even += load(row + i) * load(row + i);
    odd += load(row + i + lanes) * load(row + i + lanes);
  }
  prefetch<1>(upcoming + dim - 1);
  Vec<float, 4> quarter = {};
  for (; i + 4 <= dim; i += 4) quarter += load<float, 4>(row + i) * load<float, 4>(row + i);
  float sum = total<float>(even + odd) + total<float, 4>(quarter);
  for (; i < dim; ++i) sum += row[i] * row[i];
  return sum;
}

// Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
template <int N>
FASTCNN_INLINE Vec<int32_t, N> round_to_int16(const float* from, float factor,
                                              Vec<float, N>& squared_change) {
  const Vec<float, N> value = load<float, N>(from) * factor, shifted = value + 0x1.8p23f;
  const Vec<float, N> change = value - (shifted - 0x1.8p23f);
  squared_change += change * change;
  return (Vec<int32_t, N>)shifted & 0xFFFF;
}

inline float quantize(const float* row, int64_t dim, float factor, int32_t* pairs) {
  constexpr int lanes = kLanes<float>;
  const int64_t whole = dim / 2;
  Vec<float> low_change = {}, high_change = {};
  for (int64_t step = 0; step < whole; step += lanes) {
    const int64_t i = std::min<int64_t>(step, whole - lanes);
    const auto high = (Vec<uint32_t>)round_to_int16<lanes>(row + whole + i, factor, high_change)
                      << 16;
    store(pairs + i, round_to_int16<lanes>(row + i, factor, low_change) | (Vec<int32_t>)high);
  }
  Vec<float, 1> last_change = {};
  if (dim % 2) store(pairs + whole, round_to_int16<1>(row + dim - 1, factor, last_change));
  return total<float>(low_change + high_change) + last_change[0];
}

inline float round_to_bfloat16(const float* row, int64_t dim, float factor, BFloat16* rounded) {
  constexpr int lanes = kLanes<float>;
  Vec<float> squares = {};
  int64_t i = 0;
  for (; i + lanes <= dim; i += lanes) {
    const Vec<float> value = load(row + i) * factor;
    const Vec<uint32_t> bits = ((Vec<uint32_t>)value + 0x8000) & 0xFFFF0000;
    const Vec<float> change = value - (Vec<float>)bits;
    squares += change * change;
    store(&rounded[i].bits, __builtin_convertvector(bits >> 16, Vec<uint16_t, lanes>));
  }
  float sum = total<float>(squares);
  for (; i < dim; ++i) {
    rounded[i] = BFloat16(row[i] * factor);
    const float change = row[i] * factor - float(rounded[i]);
    sum += change * change;
  }
  return sum;
}

inline float to_integers(const BFloat16* values, int64_t count, int32_t* integers) {
  Vec<float> largest = {};
  for (int64_t i = 0; i < count; i += kLanes<float>) {
    const Vec<float> value = load_as<float>(values + i);
    const Vec<float> size = (Vec<float>)((Vec<uint32_t>)value & 0x7FFFFFFF);
    largest = size > largest ? size : largest;
    store(integers + i, __builtin_convertvector(value, Vec<int32_t>));
  }
  float most = 0;
  for (int i = 0; i < kLanes<float>; ++i) most = largest[i] > most ? largest[i] : most;
  return most;
}

inline void to_floats(float* values, const float* row_scales, int64_t rows,
                      const float* column_scales, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row, values += columns) {
    const float row_scale = row_scales[row];
    for (int64_t c = 0; c < columns; c += kLanes<float>) {
      const Vec<float> value = __builtin_convertvector((Vec<int32_t>)load(values + c), Vec<float>);
      store(values + c, value * row_scale * load(column_scales + c));
    }
  }
}

// A cache line's worth of filters is shortlisted at a time, as finding the line costs more than
// adding it up.
constexpr int kShortlistVectors = kRowLine / kLanes<float>;
using LineScores = Vec<float>[kShortlistVectors];

FASTCNN_INLINE Vec<float> load_product(const int32_t* line, int v) {
  return __builtin_convertvector(load(line + v * kLanes<float>), Vec<float>);
}

FASTCNN_INLINE void keep_scores(const LineScores& score, float* scores, LineScores& best) {
  FASTCNN_UNROLL
  for (int v = 0; v < kShortlistVectors; ++v) {
    store(scores + v * kLanes<float>, score[v]);
    best[v] = score[v] > best[v] ? score[v] : best[v];
  }
}

// These two write the windows' scores under a line of filters, and raise `best` to them.

FASTCNN_INLINE void score_by_taps(const ShortlistJob& job, int64_t filter, LineScores& best) {
  for (int64_t t = 0; t < job.windows; ++t) {
    LineScores score = {};
    const int32_t* taps = job.projections + filter;
    const int64_t upcoming = job.slots[t + kLookahead / 2] * job.columns;
    for (int64_t tap = 0; tap < job.width; ++tap, taps += job.filters) {
      prefetch<1>(taps + upcoming);
      const int64_t slot = job.slots[t + tap];
      FASTCNN_UNROLL
      for (int v = 0; v < kShortlistVectors; ++v) {
        score[v] += load_product(taps + slot * job.columns, v) * job.scales[slot];
      }
    }
    keep_scores(score, job.scores + t * kRowLine, best);
  }
}

FASTCNN_INLINE void score_by_tiles(const ShortlistJob& job, int64_t filter, LineScores& best) {
  for (int64_t tile = 0, t = 0; t < job.windows; ++tile) {
    LineScores products[kTilePoints];
    FASTCNN_UNROLL
    for (int p = 0; p < kTilePoints; ++p) {
      const int32_t* line = job.projections + p * job.point_pitch + tile * job.columns + filter;
      FASTCNN_UNROLL
      for (int v = 0; v < kShortlistVectors; ++v) {
        products[p][v] = load_product(line, v) * job.scales[tile];
      }
    }
    for (int64_t i = 0; i <= kTilePoints - job.width && t < job.windows; ++i, ++t) {
      LineScores score = {};
      FASTCNN_UNROLL
      for (int p = 0; p < kTilePoints; ++p) {
        FASTCNN_UNROLL
        for (int v = 0; v < kShortlistVectors; ++v) score[v] += products[p][v] * job.mixtures[i][p];
      }
      keep_scores(score, job.scores + t * kRowLine, best);
    }
  }
}

inline int64_t shortlist(const ShortlistJob& given) {
  const ShortlistJob job = given;  // a local copy stays in registers
  constexpr int lanes = kLanes<float>;
  int64_t found = 0;
  for (int64_t filter = 0; filter < job.filters; filter += kRowLine) {
    LineScores best, threshold;
    FASTCNN_UNROLL
    for (int v = 0; v < kShortlistVectors; ++v) {
      best[v] = splat(-std::numeric_limits<float>::infinity());
    }
    job.mixtures ? score_by_tiles(job, filter, best) : score_by_taps(job, filter, best);
    uint32_t wanted = (1u << std::min(kRowLine, job.filters - filter)) - 1;
    FASTCNN_UNROLL
    for (int v = 0; v < kShortlistVectors; ++v) {
      const Vec<float> floor = load(job.floors + filter + v * lanes);
      wanted &= ~(at_least(floor, best[v] + job.error) << v * lanes);
      threshold[v] = best[v] - 2 * job.error;
    }
    for (int64_t t = 0; t < job.windows; ++t) {
      uint32_t close = 0;
      FASTCNN_UNROLL
      for (int v = 0; v < kShortlistVectors; ++v) {
        close |= at_least(load(job.scores + t * kRowLine + v * lanes), threshold[v]) << v * lanes;
      }
      for (close &= wanted; close; close &= close - 1) {
        if (found == job.capacity) return -1;
        job.candidates[found++] = {int32_t(t), int32_t(filter + __builtin_ctz(close)), 0};
      }
    }
  }
  return found;
}
