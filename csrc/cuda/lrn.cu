// Local response normalisation, alone or behind ReLU + max-pool, in one pass each way.
//
// A block holds 32 positions of 64 channels and their neighbours in shared memory. Lanes run along
// whichever of the two is contiguous.
#include "common.cuh"

namespace fastcnn::cuda {
namespace {

constexpr int kTileThreads = 256, kTileWarps = kTileThreads / kWarp;
constexpr int kTilePositions = kWarp, kTileChannels = 64;
// The gradient needs its neighbours' windows, and so twice the reach.
constexpr int kHalo = 2 * kMaxReach, kSpan = kTileChannels + 2 * kHalo;
using Tile = float[kTilePositions][kSpan + 1];  // an odd pitch spreads a channel over the banks

struct Position {
  int64_t input, output;  // offsets of its first channel; `input` is -1 past the end
  int owned;  // input positions: its pool, and for a text's last those that fill no pool
};

// Visits the tile's channels and `before` and `after` more, as indices into a `Tile`.
template <bool kChannelsLast, class Visit>
__device__ __forceinline__ void for_each(int before, int after, Visit visit) {
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int end = kHalo + kTileChannels + after;
  if constexpr (kChannelsLast) {
    for (int c = kHalo - before + lane; c < end; c += kWarp) {
#pragma unroll
      for (int p = 0; p < kTilePositions; p += kTileWarps) visit(p + warp, c);
    }
  } else {
#pragma unroll 4
    for (int c = kHalo - before + warp; c < end; c += kTileWarps) visit(lane, c);
  }
}

// The maximum of zero and a pool's positions; `winner` is which of them it was, or -1.
template <class T>
__device__ float relu_pool(const T* x, const Lrn& job, int& winner) {
  float best = 0;
  winner = -1;
#pragma unroll 1
  for (int i = 0; i < job.pool; ++i) {
    const float value = float(x[int64_t(i) * job.channels]);
    if (value > best || value != value) best = value, winner = i;
  }
  return best;
}

// base^(exponent + rest), for a tiny rest. Left out, it would be multiplied by log(base).
__device__ __noinline__ float power(float base, float exponent, float rest) {
  const float rounded = powf(base, exponent), missed = rounded * (rest * logf(base));
  return fabsf(missed) < fabsf(rounded) ? rounded + missed : rounded;
}

// k + alpha * the squares in the window around `x`, summed afresh: a running sum would cancel.
__device__ float base_at(const float* x, const Lrn& job) {
  float sum = 0;
#pragma unroll 3
  for (int i = -job.before; i <= job.after; ++i) sum += x[i] * x[i];
  return job.k + job.alpha * sum;
}

__device__ float scale_of(float base, const Lrn& job) {
  if (job.beta != 0.75f) return power(base, -job.beta, -job.beta_rest);
  const float root = rsqrtf(base);
  return root * sqrtf(root);
}

template <class T, bool kChannelsLast, bool kBackward>
__global__ void __launch_bounds__(kTileThreads) normalise(const Lrn job, int channel_tiles) {
  __shared__ Position positions[kTilePositions];
  __shared__ Tile tiles[kBackward ? 3 : 1];
  Tile& values = tiles[0];
  const T* x = static_cast<const T*>(job.x);
  T* result = static_cast<T*>(job.result);
  const int first_channel = int(blockIdx.x % channel_tiles) * kTileChannels - kHalo;
  const int64_t stride = kChannelsLast ? 1 : job.length;  // between channels
  const bool pooled = kChannelsLast && job.pool > 0;

  if (threadIdx.x < kTilePositions) {
    const int pool = max(job.pool, 1);
    const int64_t index = int64_t(blockIdx.x / channel_tiles) * kTilePositions + threadIdx.x;
    const int64_t kept = job.length / pool, sample = index / kept, at = index % kept;
    const int64_t input = kChannelsLast ? (sample * job.length + at * pool) * job.channels
                                        : sample * job.channels * job.length + at;
    positions[threadIdx.x] = {sample < job.samples ? input : -1,
                              kChannelsLast ? index * job.channels : input,
                              at + 1 == kept ? int(job.length - at * pool) : pool};
  }
  __syncthreads();
  const auto exists = [&](int p, int c) {
    return positions[p].input >= 0 && first_channel + c >= 0 && first_channel + c < job.channels;
  };
  const auto input_at = [&](int p, int c) {
    return positions[p].input + (first_channel + c) * stride;
  };
  const auto output_at = [&](int p, int c) {
    return positions[p].output + (first_channel + c) * stride;
  };

  const int both = job.before + job.after;
  for_each<kChannelsLast>(
      kBackward ? both : job.before, kBackward ? both : job.after, [&](int p, int c) {
        int winner;
        if (!exists(p, c))
          values[p][c] = 0;
        else
          values[p][c] =
              pooled ? relu_pool(x + input_at(p, c), job, winner) : float(x[input_at(p, c)]);
      });
  __syncthreads();

  if constexpr (!kBackward) {
    for_each<kChannelsLast>(0, 0, [&](int p, int c) {
      if (!exists(p, c)) return;
      const float scale = job.normalise ? scale_of(base_at(&values[p][c], job), job) : 1;
      result[output_at(p, c)] = T(values[p][c] * scale);
    });
  } else {
    Tile &direct = tiles[1], &shares = tiles[2];
    // Channel c is in the windows of c - after .. c + before.
    for_each<kChannelsLast>(job.after, job.before, [&](int p, int c) {
      shares[p][c] = 0;
      if (!exists(p, c)) return;
      direct[p][c] = float(static_cast<const T*>(job.grad)[output_at(p, c)]);
      if (!job.normalise) return;
      const float base = base_at(&values[p][c], job);
      direct[p][c] *= scale_of(base, job);
      shares[p][c] = direct[p][c] * values[p][c] / base;
    });
    __syncthreads();
    for_each<kChannelsLast>(0, 0, [&](int p, int c) {
      if (!exists(p, c)) return;
      float grad = direct[p][c];
      if (job.normalise) {
        float sum = 0;
#pragma unroll 3
        for (int i = -job.after; i <= job.before; ++i) sum += shares[p][c + i];
        grad -= 2 * job.alpha * job.beta * values[p][c] * sum;
      }
      int winner = 0;
      if (pooled) relu_pool(x + input_at(p, c), job, winner);
#pragma unroll 1
      for (int i = 0; i < positions[p].owned; ++i) {
        result[input_at(p, c) + int64_t(i) * job.channels] = T(i == winner ? grad : 0.0f);
      }
    });
  }
}

}  // namespace

void lrn(Queue queue, const Lrn& job) {
  const int channel_tiles = int(ceil_div(job.channels, kTileChannels));
  const int64_t positions = job.samples * (job.length / (job.pool ? job.pool : 1));
  with_type(job.dtype, [&](auto type) {
    using T = decltype(type);
    const auto forward = job.channels_last ? normalise<T, true, false> : normalise<T, false, false>;
    const auto backward = job.channels_last ? normalise<T, true, true> : normalise<T, false, true>;
    launch(queue, job.grad ? backward : forward,
           ceil_div(positions, kTilePositions) * channel_tiles, kTileThreads, job, channel_tiles);
  });
}

}  // namespace fastcnn::cuda
