#include "core/charnet/lookup.h"

#include "core/conv_pool/texts.h"

namespace fastcnn {

template <class T>
void char_lookup_forward(const Context& context, const ConvShape shape, const int64_t* ids,
                         const T* table, T* scores) {
  constexpr int64_t kRowsPerTask = 2048;
  const Kernels<T>& kernels = context.kernels<T>();
  const int64_t width = shape.width, symbols = shape.channels, filters = shape.filters;
  check_ids(ids, shape.batch * shape.length, symbols);
  const Threads threads = context.threads.for_work(double(shape.rows) * filters);
  threads.run_ranges(shape.rows, kRowsPerTask, [&](int64_t begin, int64_t end) {
    std::vector<Term<T>> terms(width);
    for (int64_t row = begin; row < end; ++row) {
      const int64_t* window = ids + shape.position(row);
      for (int64_t tap = 0; tap < width; ++tap) {
        terms[tap] = {table + (tap * symbols + window[tap]) * filters, 1};
      }
      kernels.add_terms(terms.data(), width, 0, filters, true, scores + row * filters);
    }
  });
}

template <class T>
void char_lookup_backward(const Context& context, const ConvShape shape, const T* grad,
                          const int64_t* ids, T* parts) {
  const Kernels<T>& kernels = context.kernels<T>();
  const int64_t width = shape.width, symbols = shape.channels, filters = shape.filters;
  const int64_t rows = shape.rows, count = count_gradient_parts(shape);
  check_ids(ids, shape.batch * shape.length, symbols);
  context.threads.for_work(double(rows) * filters).run_tasks(count, [&](int64_t part) {
    T* table = parts + part * width * symbols * filters;
    std::fill_n(table, width * symbols * filters, T(0));
    for (int64_t row = rows * part / count; row < rows * (part + 1) / count; ++row) {
      const int64_t* window = ids + shape.position(row);
      const Term<T> term{grad + row * filters, 1};
      for (int64_t tap = 0; tap < width; ++tap) {
        kernels.add_terms(&term, 1, 0, filters, false,
                          table + (tap * symbols + window[tap]) * filters);
      }
    }
  });
}

template void char_lookup_forward(const Context&, ConvShape, const int64_t*, const float*, float*);
template void char_lookup_forward(const Context&, ConvShape, const int64_t*, const double*,
                                  double*);
template void char_lookup_backward(const Context&, ConvShape, const float*, const int64_t*, float*);
template void char_lookup_backward(const Context&, ConvShape, const double*, const int64_t*,
                                   double*);

}  // namespace fastcnn
