// The character net's convolutions, channels-last: x [B, L, C], weights [F, C, k], scores [B, T,
// F]. ReLU and pooling leave most of the scores' gradient zero, and the backward pass skips that
// part.
#include <torch/csrc/stable/library.h>

#include "filters.h"

namespace fastcnn {
namespace {

// A tile of this many rows of this many channels stays in the L2 cache.
constexpr int64_t kTileRows = 256, kTileChannels = 256;

struct Shape {
  int64_t length, channels, filters, width, windows, rows;

  Shape(const Tensor& x, const Tensor& weight)
      : length(x.size(1)),
        channels(weight.size(1)),
        filters(weight.size(0)),
        width(weight.size(2)),
        windows(length - width + 1),
        rows(x.size(0) * windows) {}

  // Where the window of a row of scores starts in x.
  int64_t start(int64_t row) const { return (row / windows * length + row % windows) * channels; }
  int64_t span() const { return width * channels; }
  int64_t threads() const { return threads_for(double(rows + 8) * filters * span() / 32); }
};

template <class T>
Tensor forward(int64_t level, const Tensor& x, const Tensor& weight,
               const std::optional<Tensor>& bias) {
  const Kernels<T>& kernels = kernels_at<T>(level);
  const Shape shape(x, weight);
  const Tensor result = allocate(x, {x.size(0), shape.windows, shape.filters}, kDtype<T>);
  const T *input = read<T>(x), *biases = read<T>(bias);
  T* scores = write<T>(result);
  Scratch transposed;
  const T* weights =
      tap_major(read<T>(weight), shape.filters, shape.channels, shape.width, transposed);

  const int64_t span = shape.span(), size = span * 64 * sizeof(T) <= 512 << 10 ? 64 : 32;
  const int64_t blocks = ceil_div(shape.filters, size);
  const int64_t parts =
      std::min(ceil_div(4 * shape.threads(), blocks), ceil_div(shape.rows, kTileRows));
  run_tasks(blocks * parts, shape.threads(), [&](int64_t task) {
    constexpr int64_t group = 48;
    const int64_t first = task / parts * size, count = std::min(size, shape.filters - first);
    const int64_t columns = round_up(count, kernels.lanes), part = task % parts;
    const Scratch memory((span + group) * columns * sizeof(T));
    T *panel = memory.as<T>(), *products = panel + span * columns;
    kernels.pack(weights + first * span, count, 1, span, false, panel, columns);
    const int64_t end = shape.rows * (part + 1) / parts;
    for (int64_t row = shape.rows * part / parts; row < end; row += group) {
      const T* windows[group];
      const int64_t rows = std::min(group, end - row);
      for (int64_t r = 0; r < rows; ++r) windows[r] = input + shape.start(row + r);
      kernels.project(windows, rows, span, panel, columns, columns, products);
      for (int64_t r = 0; r < rows; ++r) {
        T* out = scores + (row + r) * shape.filters + first;
        for (int64_t f = 0; f < count; ++f) {
          out[f] = products[r * columns + f] + (biases ? biases[first + f] : 0);
        }
      }
    }
  });
  return result;
}

// One side of a tile of the gradient: rows of scores, or filters.
struct Side {
  int64_t first, count, step;  // `step` is in the gradient
};

// out(o) += the sum over i of grad[o, i] * in(i), on `count` channels of every tap.
template <class T, class Out, class In>
void accumulate(const Kernels<T>& kernels, const Shape& shape, const T* grad, Side outs, Side ins,
                int64_t count, const Out& out, const In& in) {
  const Scratch memory((outs.count * ins.count + 1) * sizeof(Term<T>));
  Term<T>* terms = memory.as<Term<T>>();
  const T* rows[kTileRows];
  int64_t ends[kTileRows + 1] = {};
  for (int64_t i = 0; i < ins.count; ++i) rows[i] = in(ins.first + i);
  for (int64_t o = 0, found = 0; o < outs.count; ends[++o] = found) {
    const T* value = grad + (outs.first + o) * outs.step + ins.first * ins.step;
    for (int64_t i = 0; i < ins.count; ++i, value += ins.step) {
      terms[found] = {rows[i], *value};
      found += *value != 0;
    }
  }
  for (int64_t offset = 0; offset < shape.span(); offset += shape.channels) {
    for (int64_t o = 0; o < outs.count; ++o) {
      if (ends[o + 1] == ends[o]) continue;
      kernels.add_terms(terms + ends[o], ends[o + 1] - ends[o], offset, count, false,
                        out(outs.first + o) + offset);
    }
  }
}

template <class T>
Tensor input_gradient(int64_t level, const Tensor& grad_tensor, const Tensor& x,
                      const Tensor& weight) {
  const Shape shape(x, weight);
  const int64_t batch = x.size(0), strips = ceil_div(shape.channels, kTileChannels);
  const Tensor result = allocate(x, {batch, shape.length, shape.channels}, kDtype<T>);
  Scratch transposed;
  const T *grad = read<T>(grad_tensor),
          *weights =
              tap_major(read<T>(weight), shape.filters, shape.channels, shape.width, transposed);
  T* out = write<T>(result);
  // Windows overlap, so a task takes whole texts.
  const int64_t texts = std::max<int64_t>(kTileRows / shape.windows, 1);
  run_tasks(ceil_div(batch, texts) * strips, shape.threads(), [&](int64_t task) {
    const int64_t channel = task % strips * kTileChannels, first = task / strips * texts;
    const int64_t count = std::min(kTileChannels, shape.channels - channel);
    const int64_t last = std::min(first + texts, batch), end = last * shape.windows;
    for (int64_t at = first * shape.length; at < last * shape.length; ++at) {
      std::fill_n(out + at * shape.channels + channel, count, T(0));
    }
    for (int64_t row = first * shape.windows; row < end; row += kTileRows) {
      for (int64_t f = 0; f < shape.filters; f += kTileRows) {
        accumulate(
            kernels_at<T>(level), shape, grad, {row, std::min(kTileRows, end - row), shape.filters},
            {f, std::min(kTileRows, shape.filters - f), 1}, count,
            [&](int64_t r) { return out + shape.start(r) + channel; },
            [&](int64_t filter) { return weights + filter * shape.span() + channel; });
      }
    }
  });
  return result;
}

template <class T>
Tensor weight_gradient(int64_t level, const Tensor& grad_tensor, const Tensor& x,
                       const Tensor& weight) {
  constexpr int64_t size = 32;
  const Shape shape(x, weight);
  const Tensor result = allocate(x, {shape.filters, shape.channels, shape.width}, kDtype<T>);
  const T *grad = read<T>(grad_tensor), *input = read<T>(x);
  T* out = write<T>(result);
  run_ranges(shape.filters, size, shape.threads(), [&](int64_t first, int64_t end) {
    const Scratch staging(shape.width > 1 ? size * shape.span() * sizeof(T) : 0);
    T *target = out + first * shape.span(), *sums = shape.width > 1 ? staging.as<T>() : target;
    std::fill_n(sums, (end - first) * shape.span(), T(0));
    for (int64_t channel = 0; channel < shape.channels; channel += kTileChannels) {
      for (int64_t row = 0; row < shape.rows; row += kTileRows) {
        accumulate(
            kernels_at<T>(level), shape, grad, {first, end - first, 1},
            {row, std::min(kTileRows, shape.rows - row), shape.filters},
            std::min(kTileChannels, shape.channels - channel),
            [&](int64_t filter) { return sums + (filter - first) * shape.span() + channel; },
            [&](int64_t r) { return input + shape.start(r) + channel; });
      }
    }
    if (shape.width > 1) transpose_filters(sums, end - first, shape.width, shape.channels, target);
  });
  return result;
}

Tensor char_conv_forward(int64_t level, Tensor x, Tensor weight, std::optional<Tensor> bias) {
  return (is_double(x) ? forward<double> : forward<float>)(level, x, weight, bias);
}

Tensor char_conv_input_gradient(int64_t level, Tensor grad, Tensor x, Tensor weight) {
  return (is_double(x) ? input_gradient<double> : input_gradient<float>)(level, grad, x, weight);
}

Tensor char_conv_weight_gradient(int64_t level, Tensor grad, Tensor x, Tensor weight) {
  return (is_double(x) ? weight_gradient<double> : weight_gradient<float>)(level, grad, x, weight);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastcnn_cpu, m) {
  m.def("char_conv_forward(int level, Tensor x, Tensor weight, Tensor? bias) -> Tensor");
  m.def("char_conv_input_gradient(int level, Tensor grad, Tensor x, Tensor weight) -> Tensor");
  m.def("char_conv_weight_gradient(int level, Tensor grad, Tensor x, Tensor weight) -> Tensor");
}
STABLE_TORCH_LIBRARY_IMPL(fastcnn_cpu, CPU, m) {
  m.impl("char_conv_forward", TORCH_BOX(&char_conv_forward));
  m.impl("char_conv_input_gradient", TORCH_BOX(&char_conv_input_gradient));
  m.impl("char_conv_weight_gradient", TORCH_BOX(&char_conv_weight_gradient));
}

}  // namespace fastcnn
