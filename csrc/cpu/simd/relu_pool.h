// ReLU and a short max-pool over channels-last rows, in loops that the compiler vectorises.

template <class T>
void relu_pool(const T* __restrict x, int64_t rows, int64_t pool, int64_t channels,
               T* __restrict pooled) {
  for (int64_t row = 0; row < rows; ++row, pooled += channels) {
    for (int64_t c = 0; c < channels; ++c) pooled[c] = x[c] <= 0 ? 0 : x[c];
    x += channels;
    for (int64_t i = 1; i < pool; ++i, x += channels) {
      for (int64_t c = 0; c < channels; ++c) {
        const T value = x[c], best = pooled[c];
        pooled[c] = (value > best) | (value != value) ? value : best;
      }
    }
  }
}

template <class T>
void relu_pool_backward(const T* __restrict x, const T* __restrict pooled, T* __restrict grad,
                        int64_t rows, int64_t pool, int64_t channels, T* __restrict grad_x) {
  for (int64_t row = 0; row < rows; ++row, pooled += channels, grad += channels) {
    for (int64_t i = 0; i < pool; ++i, x += channels, grad_x += channels) {
      for (int64_t c = 0; c < channels; ++c) {
        const T value = x[c], unclaimed = grad[c];
        const bool wins = ((value == pooled[c]) & (value > 0)) | (value != value);
        grad_x[c] = wins ? unclaimed : 0;
        grad[c] = wins ? 0 : unclaimed;
      }
    }
  }
}
