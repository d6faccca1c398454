// Local response normalisation. Each window is summed afresh: a running sum would cancel badly
// beside one large activation.

enum class Power { roots, positive_base, any };  // roots: the exponents 0.5, 0.75 and 1

// base^exponent for positive normal floats, by series in double: that keeps the error of
// exponent * log(base) below float's rounding.
template <int N>
FASTCNN_INLINE Vec<float, N> positive_power(Vec<float, N> base, double exponent) {
  if constexpr (N > kLanes<double>) {
    float values[N];
    store(values, base);
    store(values, positive_power<N / 2>(load<float, N / 2>(values), exponent));
    store(values + N / 2, positive_power<N / 2>(load<float, N / 2>(values + N / 2), exponent));
    return load<float, N>(values);
  } else {
    using Wide = Vec<double, N>;
    using Bits = Vec<int32_t, N>;
    // base = 2^octave * mantissa, with the mantissa within a factor sqrt(2) of 1.
    const Bits octave = ((Bits)base - 0x3F3504F3) >> 23;
    const Wide mantissa =
        __builtin_convertvector((Vec<float, N>)((Bits)base - octave * (1 << 23)), Wide);
    const Wide z = (mantissa - 1) / (mantissa + 1), z2 = z * z;
    const Wide atanh =
        z * (1 + z2 * (1. / 3 + z2 * (1. / 5 + z2 * (1. / 7 + z2 * (1. / 9 + z2 * (1. / 11))))));
    Wide log2 = (__builtin_convertvector(octave, Wide) + atanh * (2 / M_LN2)) * exponent;
    log2 = log2 > 200 ? splat<double, N>(200) : log2;
    log2 = log2 < -200 ? splat<double, N>(-200) : log2;
    // Adding 1.5 * 2^52 rounds to an integer and leaves it in the low bits.
    const Wide shifted = log2 + 0x1.8p52, r = (log2 - (shifted - 0x1.8p52)) * M_LN2;
    Wide series = splat<double, N>(1);
    FASTCNN_UNROLL
    for (int order = 8; order > 0; --order) series = 1 + series * (r * (1. / order));
    const Wide scale = (Wide)(((Vec<uint64_t, N>)shifted + 1023) << 52);
    return __builtin_convertvector(series * scale, Vec<float, N>);
  }
}

template <class T, int N, Power How>
FASTCNN_INLINE Vec<T, N> power(Vec<T, N> base, double exponent) {
  if constexpr (How == Power::roots) {
    if (exponent == 1) return base;
    const Vec<T, N> root = square_root<T, N>(base);
    return exponent == 0.5 ? root : root * square_root<T, N>(root);
  } else if constexpr (How == Power::positive_base) {
    const Vec<T, N> beyond = exponent > 0 ? base : 1 / base;  // for infinity and NaN
    return base <= std::numeric_limits<T>::max() ? positive_power<N>(base, exponent) : beyond;
  } else {
    for (int i = 0; i < N; ++i) base[i] = std::pow(base[i], exponent);
    return base;
  }
}

template <class T, int N>
FASTCNN_INLINE Vec<T, N> window_sum(const T* centre, int64_t shift, int64_t before, int64_t after) {
  Vec<T, N> sum = load<T, N>(centre);
  for (int64_t i = 1; i <= std::min(before, after); ++i) {
    sum += load<T, N>(centre - i * shift) + load<T, N>(centre + i * shift);
  }
  if (before != after) sum += load<T, N>(centre + (before > after ? -before : after) * shift);
  return sum;
}

// Visits every vector of a job: `at` in the tensors, `scratch_at` in the scratch arrays. A run's
// last vector overlaps the one before, which is harmless since no pass reads what it writes.
#define FASTCNN_EACH_VECTOR(...)                                                        \
  for (int64_t row = 0; row < job.rows; ++row) {                                        \
    for (int64_t step = 0; step < job.count; step += N) {                               \
      const int64_t i = std::min<int64_t>(step, job.count - N);                         \
      const int64_t at = row * job.pitch + i, scratch_at = row * job.scratch_pitch + i; \
      __VA_ARGS__                                                                       \
    }                                                                                   \
  }

// The forward pass if `grad` is null.
template <class T, Power How, int N = kLanes<T>>
void lrn_passes(const LrnJob<T> job, const T* x, const T* grad, T* out) {
  if constexpr (N > 1) {
    if (job.count < N) return lrn_passes<T, How, (N > 4 ? 4 : 1)>(job, x, grad, out);
  }
  using V = Vec<T, N>;
  FASTCNN_EACH_VECTOR(const V value = load<T, N>(x + at);
                      store(job.squares + scratch_at, value * value);)
  if (!grad) {
    FASTCNN_EACH_VECTOR(
        const V sum = window_sum<T, N>(job.squares + scratch_at, job.shift, job.before, job.after);
        store(out + at, load<T, N>(x + at) / power<T, N, How>(job.k + job.alpha * sum, job.beta));)
    return;
  }
  FASTCNN_EACH_VECTOR(
      const V sum = window_sum<T, N>(job.squares + scratch_at, job.shift, job.before, job.after);
      const V base = job.k + job.alpha * sum;
      const V direct = load<T, N>(grad + at) / power<T, N, How>(base, job.beta);
      store(job.direct + scratch_at, direct);
      store(job.shares + scratch_at, direct * load<T, N>(x + at) / base);)
  const T slope = 2 * job.alpha * job.beta;
  FASTCNN_EACH_VECTOR(
      const V sum = window_sum<T, N>(job.shares + scratch_at, job.shift, job.after, job.before);
      store(out + at, load<T, N>(job.direct + scratch_at) - slope * load<T, N>(x + at) * sum);)
}
#undef FASTCNN_EACH_VECTOR

template <class T>
void lrn_backward(const LrnJob<T>& job, const T* x, const T* grad, T* grad_x) {
  if (job.beta == 0.75 || job.beta == 0.5 || job.beta == 1) {
    return lrn_passes<T, Power::roots>(job, x, grad, grad_x);
  }
  if constexpr (std::is_same_v<T, float>) {
    if (job.k >= std::numeric_limits<T>::min() && job.alpha >= 0 && job.beta != 0) {
      return lrn_passes<T, Power::positive_base>(job, x, grad, grad_x);
    }
  }
  lrn_passes<T, Power::any>(job, x, grad, grad_x);
}

template <class T>
void lrn_forward(const LrnJob<T>& job, const T* x, T* y) {
  lrn_backward<T>(job, x, nullptr, y);
}
