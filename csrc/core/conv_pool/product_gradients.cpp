#include "core/conv_pool/product_gradients.h"

#include "core/conv_pool/cost_model.h"
#include "core/conv_pool/winners.h"

namespace fastcnn {
namespace {

constexpr int64_t kFiltersPerSum = 16, kSlotsPerTask = 256;

// The row of G that holds a block's first tap. The rows are in the order of the weights.
int64_t first_tap(const Winners<float>& winners, const Filters<float>& block) {
  int64_t taps = (block.feature - winners.layers[block.layer].feature) * block.width;
  for (size_t i = 0; i < block.layer; ++i)
    taps += winners.layers[i].count * winners.layers[i].width;
  return taps;
}

// How many rows the weighted sums would add up for one gradient.
int64_t count_terms(const Winners<float>& winners) {
  int64_t terms = 0;
  for (int64_t text = 0; text < winners.texts.batch; ++text) {
    for (const auto& layer : winners.layers) {
      const int64_t first = text * winners.stride + layer.feature;
      int32_t found = 0;
      for (int64_t at = first; at < first + layer.count; ++at) {
        found += winners.has_gradient(winners.windows[at], winners.grad[at]);
      }
      terms += found * layer.width;
    }
  }
  return terms;
}

// Writes a block's rows of G.
void sum_by_token(const Winners<float>& winners, const Filters<float>& block,
                  const NarrowMatrix& sums) {
  const int64_t tokens = winners.ids.size(), length = winners.texts.length;
  const int64_t taps = block.count * block.width;
  const Scratch memory(taps * tokens * sizeof(float));
  float* const wide = memory.as<float>();
  std::fill_n(wide, taps * tokens, 0.0f);
  for (int64_t text = 0; text < winners.texts.batch; ++text) {
    const int32_t* slots = winners.slots(text);
    for (int64_t f = 0, at = text * winners.stride + block.feature; f < block.count; ++f, ++at) {
      if (!winners.has_gradient(winners.windows[at], winners.grad[at])) continue;
      const int64_t start = winners.windows[at] - block.left;
      const int64_t end = std::min(block.width, length - start);
      for (int64_t tap = std::max<int64_t>(-start, 0); tap < end; ++tap) {
        wide[(f * block.width + tap) * tokens + slots[start + tap]] += winners.grad[at];
      }
    }
  }
  const Kernels<float>& kernels = winners.context.kernels<float>();
  for (int64_t i = 0, first = first_tap(winners, block); i < taps; ++i) {
    kernels.narrow(wide + i * tokens, tokens, Storage::bfloat16, sums.row(first + i));
  }
}

}  // namespace

std::optional<ProductGradients> ProductGradients::where_faster(const Winners<float>& winners) {
  const Context& context = winners.context;
  const int64_t tokens = winners.ids.size(), taps = count_taps(winners.layers);
  if (!context.rounds_products() || tokens == 0) return std::nullopt;
  const Kernels<float>& kernels = context.kernels<float>();
  const int64_t dim = winners.texts.dim;
  RouteProbe* const probe = context.route_probe;
  const bool is_faster =
      probe && probe->forced
          ? probe->forced == Route::bfloat16
          : prefers_product_gradients(context, tokens, taps, dim, count_terms(winners));
  if (!is_faster) return std::nullopt;

  ProductGradients result;
  result.embeddings_ = narrow_embeddings(context, winners.texts, winners.ids);
  result.filters_ = NarrowMatrix(taps, dim);
  result.sums_ = NarrowMatrix(taps, tokens);
  const auto blocks = split(winners.layers, dim, [](const auto&) { return kFiltersPerSum; });
  winners.threads.run_tasks(blocks.size(), [&](int64_t i) {
    Filters<float> block = blocks[i];
    Scratch transposed;
    make_tap_major({context.level, Threads(1)}, block, dim, transposed);
    for (int64_t tap = 0, first = first_tap(winners, block); tap < block.count * block.width;
         ++tap) {
      kernels.narrow(block.weights + tap * dim, dim, Storage::bfloat16,
                     result.filters_.row(first + tap));
    }
    sum_by_token(winners, block, result.sums_);
  });
  // G's zeros would spread an infinity to gradients that it has no part in.
  if (!result.embeddings_.is_finite() || !result.filters_.is_finite()) return std::nullopt;
  if (probe) probe->saw(Route::product_gradients);
  return result;
}

void ProductGradients::table_gradient(const Winners<float>& winners, float* out, bool dense) const {
  const Kernels<float>& kernels = winners.context.kernels<float>();
  const int64_t dim = winners.texts.dim;
  winners.threads.run_ranges(winners.ids.size(), kSlotsPerTask, [&](int64_t begin, int64_t end) {
    const Matrix sums = sums_.padded().transposed().some_rows(begin, kSlotsPerTask);
    multiply_rows(*winners.context.matrix_units, sums, filters_.padded(), end - begin,
                  [&](int64_t i, const BFloat16* row) {
                    if (begin + i < winners.first_trained) return;
                    kernels.widen(row, Storage::bfloat16, dim,
                                  out + winners.gradient_row(begin + i, dense) * dim);
                  });
  });
}

void ProductGradients::weight_gradients(const Winners<float>& winners,
                                        const std::vector<float*>& weight_grads) const {
  const Kernels<float>& kernels = winners.context.kernels<float>();
  const int64_t dim = winners.texts.dim;
  const auto blocks = split(winners.layers, dim, [](const auto&) { return kLargestBlock; });
  winners.threads.run_tasks(blocks.size(), [&](int64_t i) {
    const Filters<float>& block = blocks[i];
    if (!weight_grads[block.layer]) return;
    float* out = weight_grads[block.layer] + (block.weights - winners.layers[block.layer].weights);
    const int64_t taps = block.count * block.width;
    const Scratch staging(block.conv1d ? taps * dim * sizeof(float) : 0);
    float* tap_major = block.conv1d ? staging.as<float>() : out;
    multiply_rows(*winners.context.matrix_units,
                  sums_.padded().some_rows(first_tap(winners, block), taps), embeddings_.padded(),
                  taps, [&](int64_t tap, const BFloat16* row) {
                    kernels.widen(row, Storage::bfloat16, dim, tap_major + tap * dim);
                  });
    if (block.conv1d) kernels.transpose(tap_major, block.count, block.width, dim, out);
  });
}

}  // namespace fastcnn
