// A weighted sum of rows: both of the convolution's gradients, once the max has thinned them out.

constexpr int kStripVectors = FASTCNN_REGISTERS * 5 / 8;

// `size` columns in `vectors` vectors. The last overlaps its neighbour rather than overrun.
template <class T, int Lanes, int Vectors>
void add_strip(int64_t vectors, const Term<T>* terms, int64_t count, int64_t offset, int64_t size,
               T* out) {
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) {
      return add_strip<T, Lanes, Vectors - 1>(vectors, terms, count, offset, size, out);
    }
  }
  const int64_t tail = size - Lanes;
  Vec<T, Lanes> sum[Vectors];
  FASTCNN_UNROLL
  for (int v = 0; v < Vectors; ++v) sum[v] = Vec<T, Lanes>{};
  for (int64_t i = 0; i < count; ++i) {
    const T* row = terms[i].row + offset;
    const Vec<T, Lanes> scale = splat<T, Lanes>(terms[i].scale);
    FASTCNN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      sum[v] += scale * load<T, Lanes>(row + (v + 1 < Vectors ? v * Lanes : tail));
    }
  }
  const Vec<T, Lanes> last = sum[Vectors - 1] + load<T, Lanes>(out + tail);
  FASTCNN_UNROLL
  for (int v = 0; v + 1 < Vectors; ++v) {
    store(out + v * Lanes, sum[v] + load<T, Lanes>(out + v * Lanes));
  }
  store(out + tail, last);
}

template <class T, int Lanes = kLanes<T>>
void add_terms(const Term<T>* terms, int64_t count, int64_t offset, int64_t dim, T* out) {
  if constexpr (Lanes > 1) {
    if (dim < Lanes) return add_terms<T, Lanes / 2>(terms, count, offset, dim, out);
  }
  constexpr int most = Lanes == kLanes<T> ? kStripVectors : 2;
  const int64_t vectors = (dim + Lanes - 1) / Lanes;
  if (vectors <= most) return add_strip<T, Lanes, most>(vectors, terms, count, offset, dim, out);
  // Even strips, so that the overlapping vector has its neighbour in the same strip.
  const int64_t strips = (vectors + most - 1) / most;
  for (int64_t strip = 0, first = 0; strip < strips; ++strip) {
    const int64_t last = vectors * (strip + 1) / strips;
    const int64_t column = first * Lanes, size = std::min(last * Lanes, dim) - column;
    add_strip<T, Lanes, most>(last - first, terms, count, offset + column, size, out + column);
    first = last;
  }
}
