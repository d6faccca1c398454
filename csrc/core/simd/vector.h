// Vectors in the GCC and Clang extensions.

#define FASTCNN_INLINE inline __attribute__((always_inline))
#define FASTCNN_UNROLL _Pragma("GCC unroll 32")

template <class T>
constexpr int kLanes = FASTCNN_VECTOR_BYTES / sizeof(T);

template <class T, int N>
struct VecOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
  typedef T unaligned __attribute__((vector_size(N * sizeof(T)), aligned(alignof(T)), may_alias));
};
template <class T, int N = kLanes<T>>
using Vec = typename VecOf<T, N>::type;

// The integer as wide as T: what comparisons give and shuffles take.
template <class T>
using IntLike = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;

template <class T, int N = kLanes<T>>
FASTCNN_INLINE Vec<T, N> load(const T* from) {
  return *reinterpret_cast<const typename VecOf<T, N>::unaligned*>(from);
}

template <class T, class V>
FASTCNN_INLINE void store(T* to, V value) {
  *reinterpret_cast<typename VecOf<T, sizeof(V) / sizeof(T)>::unaligned*>(to) = value;
}

// Into the L2 cache, which made frozen inference a fifth faster on Zen 4 than into the L1.
template <int Bytes>
FASTCNN_INLINE void prefetch(const void* from) {
  FASTCNN_UNROLL
  for (int offset = 0; offset < Bytes; offset += 64)
    __builtin_prefetch((const char*)from + offset, 0, 2);
}

// Stores the first `count` lanes, or all if there are no more.
template <class T, class V>
FASTCNN_INLINE void store_first(T* to, V value, int64_t count) {
  constexpr int64_t lanes = sizeof(V) / sizeof(T);
  if (count >= lanes) return store(to, value);
  T spilled[lanes];
  store(spilled, value);
  for (int64_t i = 0; i < count; ++i) to[i] = spilled[i];
}

template <class T, int N = kLanes<T>>
FASTCNN_INLINE Vec<T, N> splat(T value) {
  return value - Vec<T, N>{};
}

template <class T, int N = kLanes<T>>
FASTCNN_INLINE Vec<T, N> square_root(Vec<T, N> value) {
  Vec<T, N> root;
  for (int i = 0; i < N; ++i) {
    if constexpr (sizeof(T) == 4)
      root[i] = __builtin_sqrtf(value[i]);
    else
      root[i] = __builtin_sqrt(value[i]);
  }
  return root;
}

// Fused everywhere or nowhere, so that tiles of different shapes round alike. Left to itself, Clang
// fuses only some of them.
template <class V>
FASTCNN_INLINE V multiply_add(V sum, V a, V b) {
  [[maybe_unused]] constexpr bool single = sizeof(sum[0]) == 4;
#if FASTCNN_VECTOR_BYTES == 64
  if constexpr (single)
    return _mm512_fmadd_ps(a, b, sum);
  else
    return _mm512_fmadd_pd(a, b, sum);
#elif FASTCNN_VECTOR_BYTES == 32
  if constexpr (single)
    return _mm256_fmadd_ps(a, b, sum);
  else
    return _mm256_fmadd_pd(a, b, sum);
#elif defined(__aarch64__)
  if constexpr (single)
    return vfmaq_f32(sum, a, b);
  else
    return vfmaq_f64(sum, a, b);
#else
  return sum + a * b;
#endif
}

// The sum of the lanes.
template <class T, int N = kLanes<T>>
FASTCNN_INLINE T total(Vec<T, N> value) {
  if constexpr (N == 2) {
    return value[0] + value[1];
  } else {
    Vec<T, N / 2> halves[2];
    __builtin_memcpy(halves, &value, sizeof value);
    return total<T, N / 2>(halves[0] + halves[1]);
  }
}

// Swaps the off-diagonal Span x Span blocks of two rows: `Half` 0 gives the upper row, 1 the lower.
template <class T, int N, int Span, int Half, size_t... I>
FASTCNN_INLINE Vec<T, N> swap_blocks(Vec<T, N> upper, Vec<T, N> lower, std::index_sequence<I...>) {
#define FASTCNN_LANE ((I & Span ? I - Span + N : I) + Half * Span)
#ifdef __clang__
  return __builtin_shufflevector(upper, lower, FASTCNN_LANE...);
#else
  return __builtin_shuffle(upper, lower, Vec<IntLike<T>, N>{FASTCNN_LANE...});
#endif
#undef FASTCNN_LANE
}

template <class T, int N = kLanes<T>, int Span = N / 2>
FASTCNN_INLINE void transpose(Vec<T, N>* rows) {
  constexpr std::make_index_sequence<N> lanes;
  FASTCNN_UNROLL
  for (int r = 0; r < N; ++r) {
    if (r & Span) continue;
    const Vec<T, N> upper = rows[r], lower = rows[r + Span];
    rows[r] = swap_blocks<T, N, Span, 0>(upper, lower, lanes);
    rows[r + Span] = swap_blocks<T, N, Span, 1>(upper, lower, lanes);
  }
  if constexpr (Span > 1) transpose<T, N, Span / 2>(rows);
}
