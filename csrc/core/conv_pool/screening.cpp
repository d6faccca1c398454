#include "core/conv_pool/screening.h"

namespace fastcnn {
namespace {

// Vectors are scaled to this length. Then no element leaves int16, and by Cauchy-Schwarz no
// partial sum of a product leaves int32.
constexpr float kLength = 32000;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// A block of filters [count, width, dim], with one scale for all the taps of a filter.
struct ScaledFilters {
  float scales[kLargestBlock];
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
    }
  }
};

// The furthest that rounding moved any scaled tap, and any of their products.
struct Rounding {
  float of_taps, of_products;
};

// These two write the scaled rows' projections [rows, columns].

Rounding project_in_int16(const Screen& screen, const QuantizedRows& rows,
                          const Filters<float>& block, const float* scales, int64_t dim,
                          int32_t* projected) {
  const int64_t pairs = ceil_div(dim, 2), taps = block.count * block.width;
  const int64_t columns = block.columns(screen.lanes);
  const Scratch memory(pairs * (columns + taps) * sizeof(int32_t));
  int32_t *panel = memory.as<int32_t>(), *quantized = panel + pairs * columns;
  float squared_change = 0;
  for (int64_t tap = 0; tap < taps; ++tap) {
    const float own = screen.quantize(block.weights + tap * dim, dim, 1 / scales[tap / block.width],
                                      quantized + tap * pairs);
    squared_change = std::max(squared_change, own);
  }
  screen.pack(quantized, block.count, block.width, pairs, false, panel, columns);
  screen.project(rows.pointers.data(), rows.scales.size(), pairs, panel, columns, columns,
                 projected);
  return {std::sqrt(squared_change), 0};
}

Rounding project_in_bfloat16(const Screen& screen, const QuantizedRows& rows,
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
  // The library's float32 sum is off by at most dim 2^-23 |x| |w|, even if it truncates. That is
  // then rounded to 8 bits, and cut to an integer.
  const float summing = dim * 0x1p-23f * kLength * kLength;
  return {std::sqrt(squared_change), 1.02f * (summing + largest * 0x1p-8f + 1)};
}

}  // namespace

// The floor covers squares that underflowed.
float scale_for(float squared_length) {
  if (!(squared_length < 0x1p80f)) return std::numeric_limits<float>::quiet_NaN();
  return std::sqrt(std::max(squared_length, 0x1p-80f)) / kLength;
}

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
  std::vector<float> squared_changes(count);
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
        squared_changes[i] =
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

bool screen_block(const ScreenedBlock& task, const QuantizedRows& quantized) {
  const Filters<float>& block = task.block;
  const ScaledFilters scaled(task.screen, block, task.dim);
  if (quantized.scales.empty() || !scaled.can_screen) return false;
  const int64_t columns = block.columns(task.screen.lanes);
  const Scratch memory(quantized.scales.size() * columns * sizeof(int32_t) + kOverread);
  const auto project = quantized.units ? project_in_bfloat16 : project_in_int16;
  const Rounding rounding =
      project(task.screen, quantized, block, scaled.scales, task.dim, memory.as<int32_t>());
  const float error =
      task.product_error(quantized.largest_change, rounding.of_taps) + rounding.of_products;
  return task.pool(scaled.scales, [&](int64_t, ShortlistJob& job) {
    job.projections = memory.as<int32_t>(), job.columns = columns;
    job.scales = quantized.scales.data();
    float scale = 0;
    for (int64_t t = 0; t < job.windows + block.width - 1; ++t) {
      scale = std::max(scale, job.scales[job.slots[t]]);
    }
    job.error = scale * block.width * error;
  });
}

// If rounding moves x by a and w by b, then by Cauchy-Schwarz <x, w> moves by at most
//   a |w| + b (|x| + a).
// Each float32 addition, in the exact score or around it, may cost another 2^-24 |x| |w|. The
// fiftieth on top covers the error of the lengths themselves.
float ScreenedBlock::product_error(float a, float b) const {
  const int64_t additions = block.width * (ceil_div(dim, screen.lanes) + 1) + 24;
  return 1.02f * (a * kLength + b * (kLength + a) + additions * 0x1p-24f * kLength * kLength);
}

bool ScreenedBlock::pool(const float* filter_scales,
                         const std::function<void(int64_t, ShortlistJob&)>& describe) const {
  float floors[kLargestBlock] = {};  // scaled, the score above which ReLU passes a filter
  for (int64_t f = 0; f < block.count; ++f) {
    floors[f] = !block.relu ? -kInfinity : block.bias ? -block.bias[f] / filter_scales[f] : 0;
  }
  const int64_t longest = block.windows(*std::max_element(chunk.sizes.begin(), chunk.sizes.end()));
  const int64_t capacity = block.count * (8 + longest / 8);
  const Scratch scores(longest * kRowLine * sizeof(float)), list(capacity * sizeof(Candidate));
  Candidate* candidates = list.as<Candidate>();
  ShortlistJob job{};
  job.filters = block.count, job.width = block.width, job.floors = floors;
  job.scores = scores.as<float>(), job.candidates = candidates, job.capacity = capacity;

  for (size_t text = 0; text < chunk.sizes.size(); ++text) {
    const int64_t first = chunk.starts[text] - block.left;
    job.slots = chunk.slots.data() + first, job.windows = block.windows(chunk.sizes[text]);
    describe(text, job);
    const int64_t found = screen.shortlist(job);
    if (found < 0) return false;

    screen.score(rows + first, block.weights, block.width, dim, candidates, found);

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
