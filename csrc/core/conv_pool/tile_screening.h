// Screening with about half of the products, for texts whose tokens do not repeat at all.
//
// A convolution is a product of polynomials, so it can be evaluated at a few points and then
// interpolated (Toom and Cook; Winograd). A tile is kTilePoints neighbouring tokens, which hold
// kTilePoints + 1 - width windows. At each point, one mixture of the tile's tokens is multiplied by
// one mixture of a filter's taps. Each window's score is a mixture of those products. That
// amplifies rounding, which costs only a few more windows to score again.
#pragma once

#include "core/conv_pool/screening.h"

namespace fastcnn {

// Tiles save nothing at other widths.
constexpr bool suits_tiles(int64_t width) { return width >= 2 && width < kTilePoints; }
constexpr int64_t windows_per_tile(int64_t width) { return kTilePoints + 1 - width; }

// A chunk's tiles under one layer, as int16 pairs.
struct QuantizedTiles {
  std::vector<int64_t> first_tile;       // by text, and then their number
  std::vector<float> scales;             // by tile; empty if some row is not finite, or is enormous
  std::vector<const int32_t*> pointers;  // [kTilePoints, tiles]
  float largest_change = 0;              // the furthest that rounding moved any of them
  Scratch memory;

  QuantizedTiles() = default;
  // `rows` is by position.
  QuantizedTiles(const Context& context, const Chunk& chunk, const float* const* rows,
                 const Filters<float>& layer, int64_t dim);
};

// As `screen_block`.
bool screen_tiles(const Context& context, const ScreenedBlock& task, const QuantizedTiles& tiles);

}  // namespace fastcnn
