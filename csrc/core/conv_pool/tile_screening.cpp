#include "core/conv_pool/tile_screening.h"

#include <array>
#include <numeric>

namespace fastcnn {
namespace {

// Of the sets 0, +-a, +-b and infinity, this one amplifies rounding least. Infinity comes last.
constexpr double kPoints[kTilePoints - 1] = {0, 0.65, -0.65, 1.55, -1.55};

using Mixtures = float[kTilePoints][kTilePoints];

// score[i] = sum over points p of scores[i][p] * <sum over j of tokens[p][j] * token j,
//                                                 sum over j of taps[p][j] * tap j>
struct Transform {
  Mixtures tokens = {}, taps = {}, scores = {};
  float gain = 0;  // the most that a score's error can be, where each product's is 1

  explicit Transform(int64_t width) {
    const int64_t windows = windows_per_tile(width);
    for (int p = 0; p < kTilePoints; ++p) {
      const bool is_infinity = p == kTilePoints - 1;
      // Lagrange's polynomial, which is zero at the other finite points, and its value at this one.
      std::array<double, kTilePoints> polynomial = {1}, powers = {};
      double value = 1;
      for (int q = 0; q < kTilePoints - 1; ++q) {
        if (q == p) continue;
        for (int j = kTilePoints - 1; j >= 0; --j) {
          polynomial[j] = (j ? polynomial[j - 1] : 0) - kPoints[q] * polynomial[j];
        }
        if (!is_infinity) value *= kPoints[p] - kPoints[q];
      }
      // At infinity, a polynomial's value is its leading coefficient.
      const auto power = [&](int64_t j, int64_t terms) {
        return is_infinity ? double(j == terms - 1) : std::pow(kPoints[p], j);
      };
      for (int64_t j = 0; j < width; ++j) powers[j] = power(j, width);
      // With weights of length 1, the mixtures are about equally long, and can share a scale.
      const double size = normalize(polynomial, tokens[p]) * normalize(powers, taps[p]);
      for (int64_t i = 0; i < windows; ++i) scores[i][p] = power(i, windows) * size / value;
    }
    for (const auto& weights : scores) {
      float sum = 0;
      for (const float weight : weights) sum += std::abs(weight);
      gain = std::max(gain, sum);
    }
  }

  static double normalize(const std::array<double, kTilePoints>& weights, float* unit) {
    const double length =
        std::sqrt(std::inner_product(weights.begin(), weights.end(), weights.begin(), 0.0));
    for (int j = 0; j < kTilePoints; ++j) unit[j] = weights[j] / length;
    return length;
  }
};

// Mixes some vectors in kTilePoints ways, and quantizes the mixtures with one scale.
class Mixer {
 public:
  float largest_change = 0;

  Mixer(const Context& context, const Mixtures& weights, int64_t dim)
      : kernels_(context.kernels<float>()),
        screen_(*screen_at(context.level)),
        weights_(weights),
        dim_(dim),
        pitch_(round_up(dim, 16)),
        mixed_(kTilePoints * pitch_ * sizeof(float)) {}

  // Writes mixture p to out + p * step. `longest` is the largest squared length among `vectors`,
  // which the scale covers too, because float32's errors are relative to it. Returns the scale.
  float quantize(const float* const* vectors, int64_t count, float longest, int32_t* out,
                 int64_t step) {
    for (int p = 0; p < kTilePoints; ++p) {
      Term<float> terms[kTilePoints];
      int64_t used = 0;
      for (int64_t j = 0; j < count; ++j) {
        if (weights_[p][j] != 0) terms[used++] = {vectors[j], weights_[p][j]};
      }
      float* mixture = mixed_.as<float>() + p * pitch_;
      kernels_.add_terms(terms, used, 0, dim_, true, mixture);
      const float own = screen_.squared_length(mixture, dim_, mixture);
      if (std::isnan(own) || own > longest) longest = own;
    }
    const float scale = scale_for(longest);
    for (int p = 0; p < kTilePoints; ++p) {
      const float squared =
          screen_.quantize(mixed_.as<float>() + p * pitch_, dim_, 1 / scale, out + p * step);
      // Mixing in float32 moved it too, by at most 7 * 2^-24 * sqrt(6) of its scale's length.
      largest_change = std::max(largest_change, std::sqrt(squared) + 0.04f);
    }
    return scale;
  }

 private:
  const Kernels<float>& kernels_;
  const Screen& screen_;
  const Mixtures& weights_;
  const int64_t dim_, pitch_;
  const Scratch mixed_;
};

}  // namespace

QuantizedTiles::QuantizedTiles(const Context& context, const Chunk& chunk, const float* const* rows,
                               const Filters<float>& layer, int64_t dim)
    : first_tile{0} {
  const Screen& screen = *screen_at(context.level);
  const int64_t stride = windows_per_tile(layer.width), pairs = ceil_div(dim, 2);
  for (const int32_t size : chunk.sizes) {
    first_tile.push_back(first_tile.back() + ceil_div(layer.windows(size), stride));
  }
  const int64_t tiles = first_tile.back(), texts = chunk.sizes.size();
  scales.resize(tiles);
  memory = Scratch(kTilePoints * tiles * pairs * sizeof(int32_t));
  for (int64_t i = 0; i < kTilePoints * tiles; ++i)
    pointers.push_back(memory.as<int32_t>() + i * pairs);

  const Transform transform(layer.width);
  std::vector<float> changes(texts);
  context.threads.for_work(2.0 * tiles * dim).run_tasks(texts, [&](int64_t text) {
    const float* const* own = rows + chunk.starts[text] - layer.left;
    const int64_t last = layer.windows(chunk.sizes[text]) + layer.width - 2;
    std::vector<float> lengths(last + 1);  // squared
    Mixer mixer(context, transform.tokens, dim);
    for (int64_t tile = first_tile[text], start = 0, measured = 0; tile < first_tile[text + 1];
         ++tile, start += stride) {
      const float* tokens[kTilePoints];
      float longest = 0;
      for (int64_t j = 0; j < kTilePoints; ++j) {
        const int64_t t = std::min(start + j, last);  // later ones reach only windows past the end
        if (t == measured)
          lengths[measured++] = screen.squared_length(own[t], dim, own[std::min(t + 2, last)]);
        tokens[j] = own[t], longest = std::max(longest, lengths[t]);
      }
      scales[tile] = mixer.quantize(tokens, kTilePoints, longest,
                                    memory.as<int32_t>() + tile * pairs, tiles * pairs);
    }
    changes[text] = mixer.largest_change;
  });
  largest_change = *std::max_element(changes.begin(), changes.end());
  if (std::any_of(scales.begin(), scales.end(), [](float s) { return std::isnan(s); }))
    scales.clear();
}

bool screen_tiles(const Context& context, const ScreenedBlock& task, const QuantizedTiles& tiles) {
  if (tiles.scales.empty()) return false;
  const Screen& screen = task.screen;
  const Filters<float>& block = task.block;
  const int64_t dim = task.dim, pairs = ceil_div(dim, 2), count = tiles.scales.size();
  const int64_t columns = round_up(block.count, screen.lanes), point_size = block.count * pairs;
  const Scratch memory((kTilePoints * (point_size + count * columns) + pairs * columns) *
                           sizeof(int32_t) +
                       kOverread);
  int32_t *panel = memory.as<int32_t>(), *products = panel + pairs * columns;
  int32_t* filters = products + kTilePoints * count * columns;

  const Transform transform(block.width);
  Mixer mixer(context, transform.taps, dim);
  float scales[kLargestBlock];
  for (int64_t f = 0; f < block.count; ++f) {
    const float* taps[kTilePoints];
    float longest = 0;
    for (int64_t j = 0; j < block.width; ++j) {
      taps[j] = block.weights + (f * block.width + j) * dim;
      longest = std::max(longest, screen.squared_length(taps[j], dim, taps[j]));
    }
    scales[f] = mixer.quantize(taps, block.width, longest, filters + f * pairs, point_size);
    if (std::isnan(scales[f])) return false;
  }
  for (int p = 0; p < kTilePoints; ++p) {
    screen.pack(filters + p * point_size, block.count, 1, pairs, false, panel, columns);
    screen.project(&tiles.pointers[p * count], count, pairs, panel, columns, columns,
                   products + p * count * columns);
  }

  const float error =
      transform.gain * task.product_error(tiles.largest_change, mixer.largest_change);
  return task.pool(scales, [&](int64_t text, ShortlistJob& job) {
    const int64_t first = tiles.first_tile[text];
    job.projections = products + first * columns, job.columns = columns;
    job.scales = &tiles.scales[first];
    job.mixtures = transform.scores, job.point_pitch = count * columns;
    job.error =
        error * *std::max_element(job.scales, job.scales + tiles.first_tile[text + 1] - first);
  });
}

}  // namespace fastcnn
