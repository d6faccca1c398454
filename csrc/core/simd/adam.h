// Adam on one row. Memory is the limit, so an idle row's moments are read but not written.

template <int N>
struct AdamLanes {
  Vec<float, N> weights, mean, square, update;
};

template <bool HasGrad, int N>
FASTCNN_INLINE AdamLanes<N> adam_compute(const AdamRow& row, int64_t at) {
  Vec<float, N> mean = load<float, N>(row.mean + at) * row.decay1;
  Vec<float, N> square = load<float, N>(row.square + at) * row.decay2;
  if constexpr (HasGrad) {
    const Vec<float, N> grad = load<float, N>(row.grad + at);
    mean += row.gain1 * grad;
    square += row.gain2 * grad * grad;
  }
  const Vec<float, N> update = mean / (square_root<float, N>(square) * row.root_scale + row.eps);
  return {load<float, N>(row.weights + at) - row.step_size * update, mean, square, update};
}

template <bool HasGrad, int N>
FASTCNN_INLINE void adam_store(const AdamRow& row, int64_t at, const AdamLanes<N>& lanes) {
  store(row.weights + at, lanes.weights);
  if constexpr (HasGrad) {
    store(row.mean + at, lanes.mean);
    store(row.square + at, lanes.square);
  }
}

// A line at a time between the arithmetic, so that memory is never idle. Into the second-level
// cache, which can wait for more lines at a time than the first.
FASTCNN_INLINE void adam_prefetch(const AdamRow& row, int64_t at) {
  prefetch<1>(row.weights + row.ahead + at);
  prefetch<1>(row.mean + row.ahead + at);
  prefetch<1>(row.square + row.ahead + at);
}

// Folds the lanes, halving their number each time.
template <int N>
FASTCNN_INLINE AdamMotion adam_motion(Vec<float, N> largest, Vec<float, N> sum) {
  if constexpr (N == 1) {
    return {largest[0], sum[0]};
  } else {
    Vec<float, N / 2> sizes[2], sums[2];
    __builtin_memcpy(sizes, &largest, sizeof largest);
    __builtin_memcpy(sums, &sum, sizeof sum);
    return adam_motion<N / 2>(sizes[0] > sizes[1] ? sizes[0] : sizes[1], sums[0] + sums[1]);
  }
}

template <bool HasGrad, int N = kLanes<float>>
AdamMotion adam_pass(const AdamRow row) {
  if constexpr (N > 1) {
    if (row.width < N) return adam_pass<HasGrad, (N > 4 ? 4 : 1)>(row);
  }
  using V = Vec<float, N>;
  // The last vector overlaps the one before, so it is computed first and stored last.
  const int64_t tail = row.width - N;
  const AdamLanes<N> last = adam_compute<HasGrad, N>(row, tail);
  V column;
  for (int i = 0; i < N; ++i) column[i] = i;
  const float overlap = (N - row.width % N) % N;
  V largest = last.update * last.update;
  V sum = column >= overlap ? last.weights * last.weights : V{};
  for (int64_t at = 0; at < tail; at += N) {
    if (at % (64 / sizeof(float)) == 0) adam_prefetch(row, at);
    const AdamLanes<N> lanes = adam_compute<HasGrad, N>(row, at);
    adam_store<HasGrad>(row, at, lanes);
    const V squared = lanes.update * lanes.update;
    largest = squared > largest ? squared : largest;
    sum += lanes.weights * lanes.weights;
  }
  adam_prefetch(row, tail), adam_prefetch(row, row.width - 1);
  adam_store<HasGrad>(row, tail, last);
  return adam_motion<N>(largest, sum);
}

AdamMotion adam_row(const AdamRow& row) {
  return row.grad ? adam_pass<true>(row) : adam_pass<false>(row);
}
