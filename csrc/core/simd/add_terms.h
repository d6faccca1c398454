// A weighted sum of rows: both of the convolution's gradients, as the max leaves few terms.

constexpr int kStripVectors = FASTCNN_REGISTERS * 5 / 8;

// `size` columns in `Vectors` vectors. The last overlaps its neighbour rather than overrun.
template <class T, int Lanes, int Vectors>
void add_strip(const Term<T>* terms, int64_t count, int64_t offset, int64_t size, bool overwrite,
               T* out) {
  const int64_t tail = size - Lanes;
  Vec<T, Lanes> sum[Vectors];
  FASTCNN_UNROLL
  for (int v = 0; v < Vectors; ++v) sum[v] = Vec<T, Lanes>{};
  for (int64_t i = 0; i < count; ++i) {
    const T* row = reinterpret_cast<const T*>(terms[i].address + offset * sizeof(T));
    const Vec<T, Lanes> scale = splat<T, Lanes>(terms[i].scale);
    FASTCNN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      sum[v] += scale * load<T, Lanes>(row + (v + 1 < Vectors ? v * Lanes : tail));
    }
  }
  if (!overwrite) {
    FASTCNN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      sum[v] += load<T, Lanes>(out + (v + 1 < Vectors ? v * Lanes : tail));
    }
  }
  FASTCNN_UNROLL
  for (int v = 0; v < Vectors; ++v) store(out + (v + 1 < Vectors ? v * Lanes : tail), sum[v]);
}

template <class T, int Lanes, size_t... I>
FASTCNN_INLINE auto strip_adder(int64_t vectors, std::index_sequence<I...>) {
  static constexpr decltype(Kernels<T>::add_terms) adders[] = {add_strip<T, Lanes, I + 1>...};
  return adders[vectors - 1];
}

template <class T, int Lanes = kLanes<T>>
void add_terms(const Term<T>* terms, int64_t count, int64_t offset, int64_t dim, bool overwrite,
               T* out) {
  if constexpr (Lanes > 1) {
    if (dim < Lanes) return add_terms<T, Lanes / 2>(terms, count, offset, dim, overwrite, out);
  }
  constexpr int most = Lanes == kLanes<T> ? kStripVectors : 2;
  constexpr std::make_index_sequence<most> sizes;
  for (int64_t left = (dim + Lanes - 1) / Lanes, column = 0; left > 0;) {
    // The last two strips are even, so that the overlapping vector has its neighbour in its own.
    const int64_t vectors = left <= most ? left : std::min<int64_t>(most, left / 2);
    const int64_t size = std::min(vectors * Lanes, dim - column);
    strip_adder<T, Lanes>(vectors, sizes)(terms, count, offset + column, size, overwrite,
                                          out + column);
    left -= vectors, column += size;
  }
}
