// 16-bit storage to and from the type computed in.

template <class T, class Stored>
FASTCNN_INLINE Vec<T> load_as(const Stored* from) {
  if constexpr (std::is_same_v<Stored, T>) {
    return load(from);
  } else if constexpr (std::is_same_v<Stored, BFloat16>) {
    const auto bits = load<uint16_t, kLanes<T>>(reinterpret_cast<const uint16_t*>(from));
#if FASTCNN_VECTOR_BYTES == 64  // GCC widens in two halves otherwise
    return (Vec<T>)((Vec<uint32_t>)_mm512_cvtepu16_epi32((__m256i)bits) << 16);
#elif FASTCNN_VECTOR_BYTES == 32
    return (Vec<T>)((Vec<uint32_t>)_mm256_cvtepu16_epi32((__m128i)bits) << 16);
#else
    return (Vec<T>)(__builtin_convertvector(bits, Vec<uint32_t>) << 16);
#endif
  } else {
#if FASTCNN_VECTOR_BYTES == 64
    return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
#elif FASTCNN_VECTOR_BYTES == 32
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
#else
    return Vec<T>{float(from[0]), float(from[1]), float(from[2]), float(from[3])};
#endif
  }
}

template <class Stored>
void widen_from(const Stored* from, int64_t count, float* to) {
  int64_t i = 0;
  for (; i + kLanes<float> <= count; i += kLanes<float>) store(to + i, load_as<float>(from + i));
  for (; i < count; ++i) to[i] = float(from[i]);
}

template <class T>
void widen(const void* from, Storage storage, int64_t count, T* to) {
  if constexpr (std::is_same_v<T, float>) {
    if (storage == Storage::bfloat16) return widen_from((const BFloat16*)from, count, to);
    if (storage == Storage::float16) return widen_from((const Half*)from, count, to);
  }
  std::memcpy(to, from, count * sizeof(T));
}

inline void narrow_to_bfloat16(const float* from, int64_t count, BFloat16* to) {
  for (int64_t i = 0; i < count; ++i) to[i].bits = BFloat16(from[i]).bits;
}

inline void narrow_to_float16(const float* from, int64_t count, Half* to) {
  int64_t i = 0;
#if FASTCNN_VECTOR_BYTES > 16
  for (; i + 8 <= count; i += 8) {
    const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i), halves);
  }
#endif
  for (; i < count; ++i) to[i] = Half(from[i]);
}

template <class T>
void narrow(const T* from, int64_t count, Storage storage, void* to) {
  if constexpr (std::is_same_v<T, float>) {
    if (storage == Storage::bfloat16) return narrow_to_bfloat16(from, count, (BFloat16*)to);
    if (storage == Storage::float16) return narrow_to_float16(from, count, (Half*)to);
  }
  std::memcpy(to, from, count * sizeof(T));
}
