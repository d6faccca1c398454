// The sizes of the tasks are fixed, because the library's rounding may depend on its shapes.
#include "core/charnet/products.h"

#include <vector>

#include "core/matrix_units.h"

namespace fastcnn {
namespace {

constexpr int64_t kTaskRows = 512, kTaskColumns = 256, kTaskChannels = 128;

// Whether the units beat `float_cost`, at a product of the whole convolution's size.
bool takes_units(const Context& context, const ConvShape& shape, Route route, double float_cost) {
  RouteProbe* const probe = context.route_probe;
  const int64_t calls = ceil_div(shape.rows, kTaskRows) * ceil_div(shape.filters, kTaskColumns);
  const double gathering = 4.0 * shape.rows * shape.span() / context.kernels<float>().lanes;
  const double cost =
      bfloat16_product_cost(context, shape.rows, shape.span(), shape.filters, calls) + gathering;
  const bool takes = probe && probe->forced ? probe->forced == Route::bfloat16 : cost < float_cost;
  if (takes && probe) probe->saw(route);
  return takes;
}

// The same for a gradient. conv.h skips the zeros in `grad`, and reaches `share` of the FMA peak.
bool gradient_takes_units(const Context& context, const ConvShape& shape, const float* grad,
                          double share) {
  if (!context.rounds_products()) return false;
  const int64_t terms =
      std::count_if(grad, grad + shape.rows * shape.filters, [](float g) { return g != 0; });
  return takes_units(context, shape, Route::product_gradients,
                     terms / share * shape.span() / context.kernels<float>().lanes);
}

NarrowMatrix narrowed(const Context& context, const float* values, int64_t rows, int64_t columns) {
  const Kernels<float>& kernels = context.kernels<float>();
  return {context.threads, rows, columns, [&](int64_t i, BFloat16* row) {
            kernels.narrow(values + i * columns, columns, Storage::bfloat16, row);
          }};
}

// The weights in bfloat16, with tap j of filter f at (f * filter_step + j * tap_step) * channels.
// They are copied to `space` unless they are stored that way.
const BFloat16* arrange_taps(const Context& context, const ConvShape& shape, StoredWeights weights,
                             int64_t filter_step, int64_t tap_step, Scratch& space) {
  if (shape.width == 1 && weights.storage == Storage::bfloat16) {
    return static_cast<const BFloat16*>(weights.data);
  }
  const Kernels<float>& kernels = context.kernels<float>();
  const int64_t span = shape.span(), channels = shape.channels;
  const int64_t filter_bytes = span * item_size<float>(weights.storage);
  space = Scratch(shape.filters * span * sizeof(BFloat16));
  const Threads threads = context.threads.for_work(shape.filters * span);
  threads.run_ranges(shape.filters, 16, [&](int64_t f, int64_t end) {
    std::vector<float> stored(span), by_tap(span);
    for (; f < end; ++f) {
      kernels.widen(static_cast<const char*>(weights.data) + f * filter_bytes, weights.storage,
                    span, stored.data());
      kernels.transpose(stored.data(), 1, channels, shape.width, by_tap.data());
      for (int64_t tap = 0; tap < shape.width; ++tap) {
        kernels.narrow(by_tap.data() + tap * channels, channels, Storage::bfloat16,
                       space.as<BFloat16>() + (f * filter_step + tap * tap_step) * channels);
      }
    }
  });
  return space.as<BFloat16>();
}

// out[rows, taps.columns] = windows * taps + bias. Window r is `width` rows of `source` side by
// side: those that source_row(r, tap) names, with zeros for a negative number.
template <class SourceRow>
void multiply_windows(const Context& context, const NarrowMatrix& source, int64_t width,
                      int64_t rows, const SourceRow& source_row, const Matrix& taps,
                      const float* bias, float* out) {
  const Kernels<float>& kernels = context.kernels<float>();
  const int64_t size = taps.rows / width, blocks = ceil_div(taps.columns, kTaskColumns);
  context.threads.run_tasks(ceil_div(rows, kTaskRows) * blocks, [&](int64_t task) {
    const int64_t top = task / blocks * kTaskRows, count = std::min(kTaskRows, rows - top);
    const int64_t left = task % blocks * kTaskColumns;
    const NarrowMatrix windows(Threads(1), count, taps.rows, [&](int64_t r, BFloat16* window) {
      for (int64_t tap = 0; tap < width; ++tap, window += size) {
        const int64_t from = source_row(top + r, tap);
        from < 0 ? std::fill_n(window, size, BFloat16(0.0f))
                 : std::copy_n(source.row(from), size, window);
      }
    });
    const Matrix block = taps.some_columns(left, kTaskColumns);
    multiply_rows(*context.matrix_units, windows.padded().some_columns(0, taps.rows), block, count,
                  [&](int64_t r, const BFloat16* products) {
                    float* const row = out + (top + r) * taps.columns + left;
                    kernels.widen(products, Storage::bfloat16, block.columns, row);
                    for (int64_t c = 0; bias && c < block.columns; ++c) row[c] += bias[left + c];
                  });
  });
}

}  // namespace

bool char_products_forward(const Context& context, const ConvShape& shape, const float* x,
                           StoredWeights weights, const float* bias, float* scores) {
  if (!context.rounds_products()) return false;
  // Widening half-precision weights costs about as much as this many more rows.
  const int64_t widening = weights.storage == Storage::native ? 0 : 32;
  const int64_t span = shape.span(), lanes = context.kernels<float>().lanes;
  const double float_cost = double(shape.rows + widening) * span * shape.filters / lanes;
  if (!takes_units(context, shape, Route::bfloat16, float_cost)) return false;

  Scratch space;
  const Matrix taps{arrange_taps(context, shape, weights, shape.width, 1, space), span,
                    shape.filters, 1, span};
  multiply_windows(
      context, narrowed(context, x, shape.batch * shape.length, shape.channels), shape.width,
      shape.rows, [&](int64_t row, int64_t tap) { return shape.position(row) + tap; }, taps, bias,
      scores);
  return true;
}

// A position's gradient is a convolution too: over the scores whose windows cover it.
bool char_products_input_gradient(const Context& context, const ConvShape& shape, const float* grad,
                                  StoredWeights weights, float* grad_x) {
  if (!gradient_takes_units(context, shape, grad, 0.34)) return false;
  Scratch space;
  const Matrix taps{arrange_taps(context, shape, weights, 1, shape.filters, space),
                    shape.width * shape.filters, shape.channels, shape.channels, 1};
  const auto covering = [&](int64_t position, int64_t tap) -> int64_t {
    const int64_t window = position % shape.length - tap;
    if (window < 0 || window >= shape.windows) return -1;
    return position / shape.length * shape.windows + window;
  };
  multiply_windows(context, narrowed(context, grad, shape.rows, shape.filters), shape.width,
                   shape.batch * shape.length, covering, taps, nullptr, grad_x);
  return true;
}

// A task sums one tap's gradient for some filters and channels: grad^T * the rows under that tap.
bool char_products_weight_gradient(const Context& context, const ConvShape& shape,
                                   const float* grad, const float* x, float* grad_weights) {
  if (!gradient_takes_units(context, shape, grad, 0.56)) return false;
  const Kernels<float>& kernels = context.kernels<float>();
  const NarrowMatrix grads = narrowed(context, grad, shape.rows, shape.filters);
  const NarrowMatrix inputs = narrowed(context, x, shape.batch * shape.length, shape.channels);
  const int64_t width = shape.width, strips = ceil_div(shape.channels, kTaskChannels);
  const int64_t tasks = ceil_div(shape.filters, kTaskColumns) * strips * width;
  context.threads.run_tasks(tasks, [&](int64_t task) {
    const int64_t tap = task % width, channel = task / width % strips * kTaskChannels;
    const int64_t filter = task / width / strips * kTaskColumns;
    const int64_t filters = std::min(kTaskColumns, shape.filters - filter);
    const int64_t channels = std::min(kTaskChannels, shape.channels - channel);
    std::vector<float> sums(filters * channels), part(channels);
    for (int64_t top = 0; top < shape.rows; top += kProductRows) {
      const NarrowMatrix under(Threads(1), std::min(kProductRows, shape.rows - top), channels,
                               [&](int64_t r, BFloat16* row) {
                                 const int64_t position = shape.position(top + r) + tap;
                                 std::copy_n(inputs.row(position) + channel, channels, row);
                               });
      const Matrix own = grads.padded().some_rows(top, kProductRows).some_columns(filter, filters);
      multiply_rows(*context.matrix_units, own.transposed(), under.padded(), filters,
                    [&](int64_t f, const BFloat16* products) {
                      kernels.widen(products, Storage::bfloat16, channels, part.data());
                      for (int64_t c = 0; c < channels; ++c) sums[f * channels + c] += part[c];
                    });
    }
    for (int64_t f = 0; f < filters; ++f) {
      float* const out = grad_weights + (filter + f) * shape.span() + channel * width + tap;
      for (int64_t c = 0; c < channels; ++c) out[c * width] = sums[f * channels + c];
    }
  });
  return true;
}

}  // namespace fastcnn
