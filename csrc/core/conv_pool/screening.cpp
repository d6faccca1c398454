#include "core/conv_pool/screening.h"

namespace fastcnn {
namespace {

// Vectors are scaled to this length. Then no element leaves int16, and by Cauchy-Schwarz no
// partial sum of a product leaves int32.
constexpr float kLength = 32000;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// The value of one int16 step for a vector of this squared length; NaN if it cannot be screened.
// The floor covers squares that underflowed.
float scale_for(float squared_length) {
  if (!(squared_length < 0x1p80f)) return std::numeric_limits<float>::quiet_NaN();
  return std::sqrt(std::max(squared_length, 0x1p-80f)) / kLength;
}

// Rounding moves each vector by at most sqrt(dim) / 2 steps, which bounds a product's error.
// The tenth on top covers the float32 arithmetic around it.
float product_error(int64_t dim) { return 1.1f * (kLength * std::sqrt(float(dim)) + dim / 4.0f); }

// Quantizes and packs filters [count, width, dim]. A filter's `floor` is the score above which it
// has a feature: ReLU zeroes the rest.
bool pack_quantized(const Screen& screen, const Filters<float>& block, int64_t dim, int32_t* panel,
                    float* floors) {
  const int64_t pairs = ceil_div(dim, 2), width = block.width;
  const float* weights = block.weights;
  const Scratch quantized(block.count * width * pairs * sizeof(int32_t));
  for (int64_t f = 0; f < block.count; ++f) {
    float scale = 0;
    for (int64_t tap = f * width; tap < (f + 1) * width; ++tap) {
      const float* row = weights + tap * dim;
      const float own = scale_for(screen.squared_length(row, dim, row));
      if (std::isnan(own)) return false;
      scale = std::max(scale, own);
    }
    for (int64_t tap = f * width; tap < (f + 1) * width; ++tap) {
      screen.quantize(weights + tap * dim, dim, 1 / scale, quantized.as<int32_t>() + tap * pairs);
    }
    floors[f] = !block.relu ? -kInfinity : block.bias ? -block.bias[f] / scale : 0;
  }
  screen.pack(quantized.as<int32_t>(), block.count, width, pairs, false, panel,
              block.columns(screen.lanes));
  return true;
}

}  // namespace

double screening_cost(int64_t distinct, int64_t texts, int64_t positions, int64_t dim,
                      int64_t taps) {
  if (dim < 32 || dim > 1 << 16) return std::numeric_limits<double>::infinity();
  // As measured on Zen 4.
  const double product = 0.58 * distinct, quantizing = (20 + 500.0 / dim) * distinct / taps;
  const double shortlisting = 9.0 * positions / dim, rescoring = (3.2 + 120.0 / dim) * texts;
  return product + quantizing + shortlisting + rescoring;
}

QuantizedRows::QuantizedRows(Threads threads, const Screen& screen,
                             const std::vector<const float*>& rows, int64_t dim)
    : pointers(rows.size()), scales(rows.size()), memory(rows.size() * ceil_div(dim, 2) * 4) {
  const int64_t count = rows.size();
  threads.for_work(count * dim / 4).run_ranges(count, 256, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      int32_t* pairs = memory.as<int32_t>() + i * ceil_div(dim, 2);
      scales[i] = scale_for(screen.squared_length(rows[i], dim, rows[std::min(i + 2, count - 1)]));
      screen.quantize(rows[i], dim, 1 / scales[i], pairs);
      pointers[i] = pairs;
    }
  });
  if (std::any_of(scales.begin(), scales.end(), [](float s) { return std::isnan(s); }))
    pointers.clear();
}

bool screen_block(const Screen& screen, const Chunk& chunk, const float* const* rows,
                  const QuantizedRows& quantized, const Filters<float>& block, int64_t dim,
                  float* features, int32_t* windows, int64_t stride) {
  if (quantized.pointers.empty()) return false;
  const int64_t count = chunk.ids.size(), width = block.width, pairs = ceil_div(dim, 2);
  const int64_t columns = block.columns(screen.lanes);

  const Scratch memory((pairs + count) * columns * sizeof(int32_t) + kOverread);
  int32_t *panel = memory.as<int32_t>(), *projected = panel + pairs * columns;
  float floors[kLargestBlock] = {};
  if (!pack_quantized(screen, block, dim, panel, floors)) return false;
  screen.project(quantized.pointers.data(), count, pairs, panel, columns, columns, projected);

  const int64_t longest = block.windows(*std::max_element(chunk.sizes.begin(), chunk.sizes.end()));
  const int64_t capacity = block.count * (8 + longest / 8);
  const Scratch scores(longest * screen.lanes * sizeof(float)), list(capacity * sizeof(Candidate));
  Candidate* candidates = list.as<Candidate>();

  for (size_t text = 0; text < chunk.sizes.size(); ++text) {
    const int64_t first = chunk.starts[text] - block.left,
                  scored = block.windows(chunk.sizes[text]);
    const int32_t* slots = chunk.slots.data() + first;
    float scale = 0;
    for (int64_t t = 0; t < scored + width - 1; ++t)
      scale = std::max(scale, quantized.scales[slots[t]]);
    const int64_t found = screen.shortlist(
        {projected, quantized.scales.data(), slots, scored, block.count, width, columns, floors,
         scale * width * product_error(dim), scores.as<float>(), candidates, capacity});
    if (found < 0) return false;

    screen.score(rows + first, block.weights, width, dim, candidates, found);

    float best[kLargestBlock];
    int32_t where[kLargestBlock] = {};
    std::fill_n(best, block.count, -kInfinity);
    // Each filter's windows come in order, so the first wins ties.
    for (int64_t i = 0; i < found; ++i) {
      const auto [t, f, score] = candidates[i];
      if (score > best[f]) best[f] = score, where[f] = t;
    }
    for (int64_t f = 0; f < block.count; ++f) {
      const int64_t at = (chunk.first_text + text) * stride + block.feature + f;
      const float feature = best[f] + (block.bias ? block.bias[f] : 0);
      const bool zeroed = block.relu && feature <= 0;
      features[at] = zeroed ? 0 : feature;
      if (windows) windows[at] = zeroed ? -1 : chunk.origin[first + where[f]] + block.left;
    }
  }
  return true;
}

}  // namespace fastcnn
