// ReLU and a short max-pool over channels-last rows. As in lrn.h, a row's last vector overlaps.

template <class T, int N = kLanes<T>>
void relu_pool(const T* x, int64_t rows, int64_t pool, int64_t channels, T* pooled) {
  if constexpr (N > 1) {
    if (channels < N) return relu_pool<T, N / 2>(x, rows, pool, channels, pooled);
  }
  for (int64_t row = 0; row < rows; ++row, x += pool * channels, pooled += channels) {
    for (int64_t step = 0; step < channels; step += N) {
      const int64_t c = std::min<int64_t>(step, channels - N);
      Vec<T, N> best = {};
      for (int64_t i = 0; i < pool; ++i) {
        const Vec<T, N> value = load<T, N>(x + i * channels + c);
        best = ((value > best) | (value != value)) ? value : best;
      }
      store(pooled + c, best);
    }
  }
}

template <class T, int N = kLanes<T>>
void relu_pool_backward(const T* x, const T* pooled, const T* grad, int64_t rows, int64_t pool,
                        int64_t channels, T* grad_x) {
  if constexpr (N > 1) {
    if (channels < N) {
      return relu_pool_backward<T, N / 2>(x, pooled, grad, rows, pool, channels, grad_x);
    }
  }
  constexpr Vec<T, N> zero = {};
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t step = 0; step < channels; step += N) {
      const int64_t c = std::min<int64_t>(step, channels - N);
      const Vec<T, N> best = load<T, N>(pooled + row * channels + c);
      Vec<T, N> unclaimed = best <= 0 ? zero : load<T, N>(grad + row * channels + c);
      for (int64_t i = 0, at = row * pool * channels + c; i < pool; ++i, at += channels) {
        const Vec<T, N> value = load<T, N>(x + at);
        const auto wins = (value == best) | (value != value);
        store(grad_x + at, wins ? unclaimed : zero);
        unclaimed = wins ? zero : unclaimed;
      }
    }
  }
}
