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

// A block of filters [count, width, dim], with one scale for all the taps of a filter.
struct ScaledFilters {
  float scales[kLargestBlock];
  float floors[kLargestBlock] = {};  // scaled, the score above which ReLU passes a filter
  bool can_screen = true;

  ScaledFilters(const Screen& screen, const Filters<float>& block, int64_t dim) {
    for (int64_t f = 0; f < block.count; ++f) {
      scales[f] = 0;
      for (int64_t tap = f * block.width; tap < (f + 1) * block.width; ++tap) {
        const float* row = block.weights + tap * dim;
        const float own = scale_for(screen.squared_length(row, dim, row));
        can_screen &= !std::isnan(own);
        scales[f] = std::max(scales[f], own);
      }
      floors[f] = !block.relu ? -kInfinity : block.bias ? -block.bias[f] / scales[f] : 0;
    }
  }
};

// These two write the scaled rows' projections [rows, columns], and return a bound on their error.

float project_in_int16(const Screen& screen, const QuantizedRows& rows, const Filters<float>& block,
                       const float* scales, int64_t dim, int32_t* projected) {
  const int64_t pairs = ceil_div(dim, 2), taps = block.count * block.width;
  const int64_t columns = block.columns(screen.lanes);
  const Scratch memory(pairs * (columns + taps) * sizeof(int32_t));
  int32_t *panel = memory.as<int32_t>(), *quantized = panel + pairs * columns;
  for (int64_t tap = 0; tap < taps; ++tap) {
    screen.quantize(block.weights + tap * dim, dim, 1 / scales[tap / block.width],
                    quantized + tap * pairs);
  }
  screen.pack(quantized, block.count, block.width, pairs, false, panel, columns);
  screen.project(rows.pointers.data(), rows.scales.size(), pairs, panel, columns, columns,
                 projected);
  // Rounding moves each vector by at most sqrt(dim) / 2 steps. The tenth on top covers the float32
  // arithmetic around it.
  return 1.1f * (kLength * std::sqrt(float(dim)) + dim / 4.0f);
}

float project_in_bfloat16(const Screen& screen, const QuantizedRows& rows,
                          const Filters<float>& block, const float* scales, int64_t dim,
                          int32_t* projected) {
  const int64_t columns = block.columns(screen.lanes);
  float squared_change = 0, largest = 0;
  const NarrowMatrix taps(
      Threads(1), block.count * block.width, dim, [&](int64_t i, BFloat16* row) {
        const float factor = 1 / scales[i % block.count];
        squared_change =
            std::max(squared_change,
                     screen.round_to_bfloat16(block.tap_of_column(i, dim), dim, factor, row));
      });
  multiply_rows(*rows.units, rows.narrow.padded(), taps.padded().transposed(), rows.scales.size(),
                [&](int64_t i, const BFloat16* row) {
                  largest =
                      std::max(largest, screen.to_integers(row, columns, projected + i * columns));
                });
  // If rounding moves x by a and w by b, Cauchy-Schwarz has <x, w> move by at most
  // a |w| + b (|x| + a). A float32 sum of `dim` terms, the library's or the exact score's, is off
  // by at most dim 2^-23 |x| |w|. The product is then rounded to 8 bits, and cut to an integer. The
  // fiftieth on top covers the float32 arithmetic around it.
  const float a = rows.largest_change, b = std::sqrt(squared_change);
  const float summing = 2 * dim * 0x1p-23f * kLength * kLength;
  return 1.02f * (a * kLength + b * (kLength + a) + summing + largest * 0x1p-8f + 1);
}

}  // namespace

double screening_cost(int64_t distinct, int64_t texts, int64_t positions, int64_t dim, int64_t taps,
                      double product, double rescored) {
  if (dim < 32 || dim > 1 << 16) return std::numeric_limits<double>::infinity();
  // As measured on Zen 4.
  const double quantizing = (20 + 500.0 / dim) * distinct / taps;
  const double shortlisting = 9.0 * positions / dim, rescoring = (3.2 + 120.0 / dim) * texts;
  return product * distinct + quantizing + shortlisting + rescored * rescoring;
}

QuantizedRows::QuantizedRows(Threads threads, const Screen& screen, const MatrixUnits* units,
                             const std::vector<const float*>& rows, int64_t dim)
    : scales(rows.size()), units(units) {
  const int64_t count = rows.size(), pairs = ceil_div(dim, 2);
  std::vector<float> squared_changes(units ? count : 0);
  if (units) {
    narrow = NarrowMatrix(count, dim);
  } else {
    pointers.resize(count);
    memory = Scratch(count * pairs * sizeof(int32_t));
  }
  threads.for_work(count * dim / 4).run_ranges(count, 256, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      scales[i] = scale_for(screen.squared_length(rows[i], dim, rows[std::min(i + 2, count - 1)]));
      if (units) {
        squared_changes[i] = screen.round_to_bfloat16(rows[i], dim, 1 / scales[i], narrow.row(i));
      } else {
        pointers[i] = memory.as<int32_t>() + i * pairs;
        screen.quantize(rows[i], dim, 1 / scales[i], memory.as<int32_t>() + i * pairs);
      }
    }
  });
  for (const float squared : squared_changes) {
    largest_change = std::max(largest_change, std::sqrt(squared));
  }
  if (std::any_of(scales.begin(), scales.end(), [](float s) { return std::isnan(s); })) {
    scales.clear();
  }
}

bool project_rounded(const Screen& screen, const QuantizedRows& rows, const Filters<float>& block,
                     int64_t dim, float* projected) {
  const ScaledFilters scaled(screen, block, dim);
  if (rows.scales.empty() || !scaled.can_screen) return false;
  project_in_int16(screen, rows, block, scaled.scales, dim, reinterpret_cast<int32_t*>(projected));
  std::vector<float> by_column(block.columns(screen.lanes));
  for (int64_t tap = 0; tap < block.width; ++tap) {
    std::copy_n(scaled.scales, block.count, by_column.begin() + tap * block.count);
  }
  screen.to_floats(projected, rows.scales.data(), rows.scales.size(), by_column.data(),
                   by_column.size());
  return true;
}

bool screen_block(const Screen& screen, const Chunk& chunk, const float* const* rows,
                  const QuantizedRows& quantized, const Filters<float>& block, int64_t dim,
                  float* features, int32_t* windows, int64_t stride) {
  const ScaledFilters scaled(screen, block, dim);
  if (quantized.scales.empty() || !scaled.can_screen) return false;
  const int64_t width = block.width, columns = block.columns(screen.lanes);
  const Scratch memory(chunk.ids.size() * columns * sizeof(int32_t) + kOverread);
  int32_t* projected = memory.as<int32_t>();
  const auto project = quantized.units ? project_in_bfloat16 : project_in_int16;
  const float error = project(screen, quantized, block, scaled.scales, dim, projected);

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
        {projected, quantized.scales.data(), slots, scored, block.count, width, columns,
         scaled.floors, scale * width * error, scores.as<float>(), candidates, capacity});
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
