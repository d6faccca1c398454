// The vectorised leaf routines, which this folder compiles once for each instruction set.
//
// Terms used throughout the core:
//   lanes       how many numbers one vector register holds
//   tap         one position of a filter: a vector of `dim` weights
//   panel       some filters' taps as the columns of a matrix [dim, columns], ready for `project`
//   projection  a token's embedding times a panel: its score under every tap
//   slot        a token's number among the distinct tokens of some texts
//   pitch       the distance in elements from one row of an array to the next
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "core/simd/half.h"

namespace fastcnn {

// How numbers are stored: as the type computed in, or in 16 bits beside float.
enum class Storage { native, bfloat16, float16 };

template <class T>
constexpr int64_t item_size(Storage storage) {
  return storage == Storage::native ? sizeof(T) : 2;
}

// Kernels may read, and ignore, this many bytes past the end of a projection or a bias.
constexpr int64_t kOverread = 64;

// What a task may expect to stay in its core's L2 cache.
constexpr int64_t kCachedBytes = 768 << 10;

// Pooling prefetches up to this many positions ahead, so as many slots must follow the last text.
constexpr int64_t kLookahead = 32;

// Max-pooling of one block of filters over some texts. A slot's projection holds, for each tap of
// the filters in turn, `filters` scores.
template <class T>
struct PoolJob {
  const void* const* projections;  // by slot
  bool beyond_cache;               // they are not all in the L2 cache, so prefetch them
  const int32_t* slots;            // the texts, one after another
  const int32_t* origin;           // beside `slots`: where in its text a window starting here lies
  const int64_t* starts;           // by text: the index of its position 0 in `slots`
  const int32_t* sizes;            // by text: how many positions it has there
  int64_t texts, filters, width, left, right;
  const T* bias;
  bool relu;
  T* features;
  int32_t* windows;  // may be null
  int64_t output_stride;
};

// `pool_rows` and `shortlist` read kRowLine filters at a time. The former prefetches kRowsAhead
// positions ahead.
constexpr int64_t kRowLine = 16, kRowsAhead = 6, kRowBlockFilters = 64;

// Up to kRowBlockFilters filters of one width. From `column` on, a token's row of projections holds
// `filters` scores for each tap in turn.
struct RowBlock {
  int64_t filters, width, column;
  int64_t left;           // how far before a text its first window starts
  int64_t extra_windows;  // a text has this many more windows than positions, but at least one
  int64_t bias, feature;  // where its first filter is in `packed` and in `features`
};

// Max-pooling, bias and ReLU of every block over one text.
struct RowsJob {
  // By position. It goes on before and after the text as far as any window reaches, and then for
  // kRowsAhead more.
  const void* const* rows;
  int64_t length;
  Storage storage;
  const RowBlock* blocks;
  int64_t block_count;
  const float* packed;
  float* best;  // scratch, [block_count, kRowBlockFilters]
  float* features;
  bool relu;
};

// One term of a weighted sum of rows.
template <class T>
struct Term {
  uintptr_t address;  // an integer, since it may lie outside the array until an offset is added
  T scale;

  Term() = default;
  // The row begins at the offset `start`.
  Term(const T* row, T scale, int64_t start = 0)
      : address(reinterpret_cast<uintptr_t>(row) - start * sizeof(T)), scale(scale) {}
};

// The scores [count, pitch] of windows, each `width` row pointers, under filters [filters, width,
// dim]. The windows lie in order in one array of rows. `dim` is at least the number of lanes.
template <class T>
struct ScoreJob {
  const T* const* const* windows;
  const T* weights;
  int64_t count, filters, width, dim;
  T* scores;
  int64_t pitch;
};

// `rows` runs of `count` values, `pitch` apart in the tensors and `scratch_pitch` apart in the
// scratch arrays, where the next channel is `shift` further on and zeros surround the channels.
template <class T>
struct LrnJob {
  int64_t rows, count, pitch, scratch_pitch, shift, before, after;
  T alpha, k;   // alpha is already divided by the window's size
  double beta;  // as a float, its rounding would be multiplied by log(base)
  // Scratch arrays: x^2; and in the backward pass, with base = k + alpha * the window's sum,
  // grad * x / base^(beta + 1) and grad / base^beta.
  T *squares, *shares, *direct;
};

// One row of a table and of its two moments. `grad` is null if the row is idle.
struct AdamRow {
  int64_t width;
  float gain1, gain2, eps, step_size, root_scale, decay1, decay2;
  float *weights, *mean, *square;
  const float* grad;
  int64_t ahead;  // how far on in the three tables a row to prefetch lies; 0 if there is none
};

// How far a row moved, from which the caller tells when it will be at rest.
struct AdamMotion {
  float speed_squared;    // of the largest update / step_size
  float weights_squared;  // summed
};

template <class T>
struct Kernels {
  int64_t lanes;
  // [count, rows, columns] to [count, columns, rows].
  void (*transpose)(const T* from, int64_t count, int64_t rows, int64_t columns, T* to);
  // Filters [F, width, dim], or [F, dim, width] if `conv1d`, to a panel [dim, columns].
  void (*pack)(const T* weights, int64_t filters, int64_t width, int64_t dim, bool conv1d, T* panel,
               int64_t columns);
  // out[r] = rows[r] x panel [dim, columns], where `columns` is a multiple of `lanes`.
  void (*project)(const T* const* rows, int64_t count, int64_t dim, const T* panel, int64_t columns,
                  int64_t out_pitch, T* out);
  void (*pool)(const PoolJob<T>& job);
  void (*score)(const ScoreJob<T>& job);
  // Adds the scaled rows, each read from `offset` on, to `out`, or replaces it if `overwrite`.
  void (*add_terms)(const Term<T>* terms, int64_t count, int64_t offset, int64_t dim,
                    bool overwrite, T* out);
  // From and to 16-bit storage. Native storage is copied.
  void (*widen)(const void* from, Storage storage, int64_t count, T* to);
  void (*narrow)(const T* from, int64_t count, Storage storage, void* to);
  void (*lrn_forward)(const LrnJob<T>& job, const T* x, T* y);
  void (*lrn_backward)(const LrnJob<T>& job, const T* x, const T* grad, T* grad_x);
  // x is [rows, pool, channels].
  void (*relu_pool)(const T* x, int64_t rows, int64_t pool, int64_t channels, T* pooled);
  void (*relu_pool_backward)(const T* x, const T* pooled, const T* grad, int64_t rows, int64_t pool,
                             int64_t channels, T* grad_x);
};

// A window that may be a filter's best, with its exact score once that is known.
struct Candidate {
  int32_t window, filter;
  float score;
};

constexpr int kTilePoints = 6;

// One text's approximate scores for a block of filters, each within `error` of the truth.
struct ShortlistJob {
  const int32_t* projections;  // [slots, columns]
  const float* scales;         // by slot
  const int32_t* slots;
  int64_t windows, filters, width, columns;
  const float* floors;  // by filter: no score up to this matters
  float error;
  float* scores;  // scratch, [windows, kRowLine]
  Candidate* candidates;
  int64_t capacity;
  // Null, or each of a tile's windows as a mixture of its products: see conv_pool/tile_screening.h.
  // Then `projections` is [points, tiles, columns], and `scales` is by tile.
  const float (*mixtures)[kTilePoints];
  int64_t point_pitch;
};

// The routines of conv_pool/screening.h. An int32 input holds two int16.
struct Screen {
  int64_t lanes;
  // Also prefetches `dim` values at `upcoming`.
  float (*squared_length)(const float* row, int64_t dim, const float* upcoming);
  // These two round row * factor, and return at least the squared length of what that changed.
  float (*quantize)(const float* row, int64_t dim, float factor, int32_t* pairs);  // dim >= 32
  float (*round_to_bfloat16)(const float* row, int64_t dim, float factor, BFloat16* rounded);
  // Converts `count` values, a multiple of `lanes`, and returns the largest magnitude among them.
  float (*to_integers)(const BFloat16* values, int64_t count, int32_t* integers);
  // Turns int32 [rows, columns] into floats in place, times their row's and their column's scale.
  void (*to_floats)(float* values, const float* row_scales, int64_t rows,
                    const float* column_scales, int64_t columns);
  decltype(Kernels<int32_t>::pack) pack;
  decltype(Kernels<int32_t>::project) project;
  // Lists the windows that may be a filter's best. Returns their number, or -1 if over capacity.
  int64_t (*shortlist)(const ShortlistJob& job);
  // As `Kernels::score`, bit for bit. `rows` is by position.
  void (*score)(const float* const* rows, const float* weights, int64_t width, int64_t dim,
                Candidate* candidates, int64_t count);
};

// Everything that is compiled for one instruction set.
struct LevelKernels {
  const Screen* screen;
  Kernels<float> f32;
  Kernels<double> f64;
  AdamMotion (*adam_row)(const AdamRow& row);
  void (*pool_rows)(const RowsJob& job);
};

// An instruction set. The portable one is SSE2 or NEON.
enum class Level { portable, avx2, avx512 };

// The fastest that this processor has.
Level best_level();

// Throws if this processor lacks the level.
const LevelKernels& kernels_at(Level level);

// Null where int16 products are no faster than float32 ones.
const Screen* screen_at(Level level);

}  // namespace fastcnn
