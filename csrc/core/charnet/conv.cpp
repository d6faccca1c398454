#include "core/charnet/conv.h"

#include <numeric>

#include "core/conv_pool/filters.h"

namespace fastcnn {
namespace {

// A tile of this many rows of this many channels stays in the L2 cache.
constexpr int64_t kTileRows = 256, kTileChannels = 256;
constexpr int64_t kFiltersPerTask = 64;
constexpr int64_t kFewRows = 48;           // so few do not repay packing the filters
constexpr int64_t kStripBytes = 26 << 10;  // beat 12, 16, 20 and 40 KB in Zen 4's 32 KB L1 cache

Threads threads_for(const Context& context, const ConvShape& shape) {
  return context.threads.for_work(double(shape.rows + 8) * shape.filters * shape.span() / 32);
}

// Adds to `out` what some rows of scores pass back through some filters, on `count` channels.
// `grad` starts at the first of those filters, `weights` also at the first channel, `out` at that.
template <class T>
void add_input_tile(const Kernels<T>& kernels, const ConvShape& shape, const T* grad,
                    const T* weights, int64_t first, int64_t rows, int64_t filters, int64_t count,
                    T* out) {
  const Scratch memory((rows * filters + 1) * sizeof(Term<T>));
  Term<T>* terms = memory.as<Term<T>>();
  const int64_t span = shape.span();
  int64_t ends[kTileRows + 1] = {};
  for (int64_t r = 0, found = 0; r < rows; ends[++r] = found) {
    const T* values = grad + (first + r) * shape.filters;
    for (int64_t f = 0; f < filters; ++f) {
      terms[found] = {weights + f * span, values[f]};
      found += values[f] != 0;
    }
  }
  for (int64_t offset = 0; offset < span; offset += shape.channels) {
    for (int64_t r = 0; r < rows; ++r) {
      if (ends[r + 1] == ends[r]) continue;
      kernels.add_terms(terms + ends[r], ends[r + 1] - ends[r], offset, count, false,
                        out + shape.start(first + r) + offset);
    }
  }
}

// A strip of a few channels is copied to a tile in the L1 cache. There a window is contiguous, so
// one term serves all of a filter's taps. `sums` is [filters, strips, width, channels of the
// strip].
template <class T>
void sum_windows(const Kernels<T>& kernels, const ConvShape& shape, const T* grad, const T* x,
                 int64_t filters, int64_t strip, T* sums) {
  const int64_t width = shape.width, channels = shape.channels;
  const int64_t positions = std::max<int64_t>(kStripBytes / (strip * sizeof(T)), 4 * width);
  const Scratch tile_memory(positions * strip * sizeof(T));
  const Scratch term_memory(filters * (positions + 1) * sizeof(Term<T>));
  T* const tile = tile_memory.as<T>();
  Term<T>* const terms = term_memory.as<Term<T>>();
  std::vector<int32_t> offsets(positions);
  for (int64_t row = 0; row < shape.rows;) {
    const int64_t first_row = row, first = shape.position(row);
    for (; row < shape.rows && shape.position(row) + width <= first + positions; ++row) {
      offsets[row - first_row] = shape.position(row) - first;
    }
    const int64_t rows = row - first_row, used = offsets[rows - 1] + width;
    Term<T>* ends[kFiltersPerTask];
    for (int64_t channel = 0; channel < channels; channel += strip) {
      const int64_t count = std::min(strip, channels - channel);
      if (channel == 0 || count < strip) {  // a narrower last strip moves the windows
        for (int64_t f = 0; f < filters; ++f) ends[f] = terms + f * (positions + 1);
        for (int64_t r = 0; r < rows; ++r) {
          const T *values = grad + (first_row + r) * shape.filters,
                  *window = tile + offsets[r] * count;
          for (int64_t f = 0; f < filters; ++f) {
            *ends[f] = {window, values[f]};
            ends[f] += values[f] != 0;
          }
        }
      }
      for (int64_t at = 0; at < used; ++at) {
        std::copy_n(x + (first + at) * channels + channel, count, tile + at * count);
      }
      for (int64_t f = 0; f < filters; ++f) {
        const Term<T>* own = terms + f * (positions + 1);
        kernels.add_terms(own, ends[f] - own, 0, width * count, first_row == 0,
                          sums + f * shape.span() + channel * width);
      }
    }
  }
}

}  // namespace

template <class T>
void char_conv_forward(const Context& context, const ConvShape shape, const T* x, const T* weights,
                       const T* bias, T* scores) {
  const Kernels<T>& kernels = context.kernels<T>();
  const Threads threads = threads_for(context, shape);
  Scratch transposed;
  weights = tap_major(context, weights, shape.filters, shape.channels, shape.width, transposed);

  const int64_t span = shape.span(), size = span * 64 * sizeof(T) <= 512 << 10 ? 64 : 32;
  const int64_t blocks = ceil_div(shape.filters, size);
  const int64_t parts =
      std::min(ceil_div(4 * threads.count(), blocks), ceil_div(shape.rows, kTileRows));
  const bool packed = shape.rows > kFewRows || span < kernels.lanes;
  threads.run_tasks(blocks * parts, [&](int64_t task) {
    constexpr int64_t group = 48;
    const int64_t first = task / parts * size, count = std::min(size, shape.filters - first);
    const int64_t columns = round_up(count, kernels.lanes), part = task % parts;
    const Scratch memory((span + group) * columns * sizeof(T));
    T *panel = memory.as<T>(), *products = panel + span * columns;
    if (packed) kernels.pack(weights + first * span, count, 1, span, false, panel, columns);
    const int64_t end = shape.rows * (part + 1) / parts;
    for (int64_t row = shape.rows * part / parts; row < end; row += group) {
      const T* windows[group];
      const int64_t rows = std::min(group, end - row);
      for (int64_t r = 0; r < rows; ++r) windows[r] = x + shape.start(row + r);
      if (packed) {
        kernels.project(windows, rows, span, panel, columns, columns, products);
      } else {
        const T* const* starts[group];
        std::iota(starts, starts + rows, windows);
        kernels.score({starts, weights + first * span, rows, count, 1, span, products, columns});
      }
      for (int64_t r = 0; r < rows; ++r) {
        T* out = scores + (row + r) * shape.filters + first;
        for (int64_t f = 0; f < count; ++f) {
          out[f] = products[r * columns + f] + (bias ? bias[first + f] : 0);
        }
      }
    }
  });
}

template <class T>
void char_conv_input_gradient(const Context& context, const ConvShape shape, const T* grad,
                              const T* weights, T* grad_x) {
  const Kernels<T>& kernels = context.kernels<T>();
  const int64_t batch = shape.batch, strips = ceil_div(shape.channels, kTileChannels);
  Scratch transposed;
  weights = tap_major(context, weights, shape.filters, shape.channels, shape.width, transposed);
  // Windows overlap, so a task takes whole texts.
  const int64_t texts = std::max<int64_t>(kTileRows / shape.windows, 1);
  threads_for(context, shape).run_tasks(ceil_div(batch, texts) * strips, [&](int64_t task) {
    const int64_t channel = task % strips * kTileChannels, first = task / strips * texts;
    const int64_t count = std::min(kTileChannels, shape.channels - channel);
    const int64_t last = std::min(first + texts, batch), end = last * shape.windows;
    for (int64_t at = first * shape.length; at < last * shape.length; ++at) {
      std::fill_n(grad_x + at * shape.channels + channel, count, T(0));
    }
    for (int64_t row = first * shape.windows; row < end; row += kTileRows) {
      for (int64_t f = 0; f < shape.filters; f += kTileRows) {
        add_input_tile(kernels, shape, grad + f, weights + f * shape.span() + channel, row,
                       std::min(kTileRows, end - row), std::min(kTileRows, shape.filters - f),
                       count, grad_x + channel);
      }
    }
  });
}

template <class T>
void char_conv_weight_gradient(const Context& context, const ConvShape shape, const T* grad,
                               const T* x, T* grad_weights) {
  const Kernels<T>& kernels = context.kernels<T>();
  const int64_t width = shape.width, strip = (width > 5 ? 128 : 256) / sizeof(T);
  const Threads threads = threads_for(context, shape);
  const int64_t size =
      std::clamp<int64_t>(ceil_div(shape.filters, 2 * threads.count()), 8, kFiltersPerTask);
  threads.run_ranges(shape.filters, size, [&](int64_t first, int64_t end) {
    const Scratch staging(width > 1 ? size * shape.span() * sizeof(T) : 0);
    T *target = grad_weights + first * shape.span(), *sums = width > 1 ? staging.as<T>() : target;
    sum_windows(kernels, shape, grad + first, x, end - first, strip, sums);
    for (int64_t f = 0; width > 1 && f < end - first; ++f) {
      for (int64_t channel = 0; channel < shape.channels; channel += strip) {
        const int64_t at = f * shape.span() + channel * width;
        kernels.transpose(sums + at, 1, width, std::min(strip, shape.channels - channel),
                          target + at);
      }
    }
  });
}

template void char_conv_forward(const Context&, ConvShape, const float*, const float*, const float*,
                                float*);
template void char_conv_forward(const Context&, ConvShape, const double*, const double*,
                                const double*, double*);
template void char_conv_input_gradient(const Context&, ConvShape, const float*, const float*,
                                       float*);
template void char_conv_input_gradient(const Context&, ConvShape, const double*, const double*,
                                       double*);
template void char_conv_weight_gradient(const Context&, ConvShape, const float*, const float*,
                                        float*);
template void char_conv_weight_gradient(const Context&, ConvShape, const double*, const double*,
                                        double*);

}  // namespace fastcnn
