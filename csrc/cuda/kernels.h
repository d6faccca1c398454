// The launchers of the CUDA kernels, on plain pointers. They queue their work and never wait.
#pragma once

#include <cstdint>

namespace fastcnn::cuda {

enum class Dtype { float32, float16, bfloat16 };

struct Queue {
  int device;
  void* stream;
};

// Where the vectors of a batch of texts come from. Rows and positions number less than 2^30.
struct Texts {
  const int64_t* ids;  // null if `table` is the input itself, with a row for each position
  const void *table, *static_table;
  int64_t rows;
  int batch, length, dim;
  Dtype dtype;
};

struct Width {
  const void* weight;  // [count, taps, dim]
  const void* bias;
  void* weight_grad;  // null if not wanted
  int count, taps, left, right, first_feature;
  int first_item;       // set by a launcher: where this width starts in its grid
  bool grad_is_conv1d;  // [count, dim, taps]
};

constexpr int kMaxWidths = 64;  // so that all of them fit in a kernel's 4 KB of arguments

struct Filters {
  Width widths[kMaxWidths];
  int size, features;
  Dtype dtype;
};

struct Pooled {
  void* features;
  int* windows;
  unsigned long long* keys;  // scratch, zeroed
  Dtype dtype;
  bool relu;
};

struct Gradients {
  const void* features;
  const int* windows;
  Dtype dtype;  // of `features`
  void* bias;
  float* input;  // zeroed; a row for each token if `by_token`, or else for each position
  bool by_token;
  int64_t padding_idx;
};

constexpr int kMaxReach = 8;

struct Lrn {
  void* result;
  const void *grad, *x;  // no `grad` means forward
  Dtype dtype;
  bool channels_last, normalise;
  int64_t samples, length;
  int channels, pool, before, after;
  float alpha, beta, k;  // alpha multiplies the sum of squares
  float beta_rest;       // what rounding took off beta
};

// These throw std::runtime_error if CUDA refuses.
void probe(int device);
void conv_pool_forward(Queue queue, const Pooled& pooled, const Texts& texts, Filters filters,
                       const int64_t* lengths, bool tf32);
void conv_pool_backward(Queue queue, const Gradients& grads, const Texts& texts, Filters filters);
void lrn(Queue queue, const Lrn& job);

}  // namespace fastcnn::cuda
