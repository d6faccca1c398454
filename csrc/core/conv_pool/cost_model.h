// The choice of a route for each layer, by estimates of their costs.
#pragma once

#include "core/conv_pool/tile_screening.h"

namespace fastcnn {

// The range of texts that the routes are chosen on. A route that suits a nearly empty chunk can be
// a hundred times too slow for a full one, while the reverse costs little.
inline std::pair<int64_t, int64_t> fullest_chunk(const Texts& texts, int64_t chunks) {
  const auto begin = [&](int64_t chunk) { return texts.batch * chunk / chunks; };
  int64_t fullest = 0, most = 0;
  for (int64_t chunk = 0; chunks > 1 && chunk < chunks; ++chunk) {
    int64_t tokens = 0;
    for (int64_t text = begin(chunk); text < begin(chunk + 1); ++text) {
      const int64_t length = texts.length_of(text);
      tokens += length;
      // A float input's runs are not worth a pass over it.
      for (int64_t t = 1; texts.ids && t < length; ++t) tokens -= texts.repeats(text, t);
    }
    if (tokens > most) most = tokens, fullest = chunk;
  }
  return {begin(fullest), begin(fullest + 1)};
}

// Costs are in multiply-adds of one vector, with constants measured on Zen 4 and checked on Zen 3.
// Those of the matrix units are estimates. The routes round differently, so nothing here may depend
// on the number of threads.

// Whether product_gradients.h beats adding up `terms` rows for each of the two gradients.
inline bool prefers_product_gradients(const Context& context, int64_t tokens, int64_t taps,
                                      int64_t dim, int64_t terms) {
  const double lanes = context.kernels<float>().lanes;
  const double sums = 2 * 3.3 * terms * dim / lanes;  // they run at 30% of the FMA peak
  const double preparing =
      12 * (double(tokens) * taps + (tokens + taps) * dim) / lanes + 10 * terms;
  const int64_t calls = ceil_div(taps, 192) + ceil_div(tokens, 256);
  return preparing + bfloat16_product_cost(context, taps, tokens, dim, calls) +
             bfloat16_product_cost(context, tokens, taps, dim, 0) <
         sums;
}

template <class T>
Route choose_route(const Context& context, const Filters<T>& layer, const Chunk& chunk,
                   int64_t dim) {
  constexpr bool single = std::is_same_v<T, float>;
  const bool can_screen = single && screen_at(context.level),
             has_units = single && context.matrix_units;
  const std::optional<Route> forced =
      context.route_probe ? context.route_probe->forced : std::nullopt;
  const int64_t lanes = context.kernels<T>().lanes, taps = layer.count * layer.width;
  constexpr double kNever = std::numeric_limits<double>::infinity();
  constexpr double packing = 15;  // costs as much as projecting this many rows
  const int64_t distinct = chunk.ids.size(), span = layer.width * dim;
  const double windows = chunk.count_windows(layer);
  const double per_row = double(layer.columns(lanes) / lanes) * dim;
  const double adding = 2 * windows * layer.width * ceil_div(layer.count, lanes);
  const double projected = (distinct + packing) * per_row + 4.0 * distinct * dim / lanes + adding;

  const double transposing = layer.conv1d && layer.width > 1 ? 0.5 * layer.count * span : 0;
  const auto dot_products = [&](double vectors, double copying) {
    const double reading = (vectors + copying) * ceil_div(layer.count, kLargestBlock / 2);
    return layer.count * ((windows + 3) * vectors * 1.05 + 5 * windows) + windows * reading;
  };

  std::pair<double, Route> best{kNever, Route::projected};
  const auto consider = [&](Route route, double cost) {
    best = std::min(best, {route == forced && cost < kNever ? -1 : cost, route});
  };
  consider(Route::projected, projected);
  if (dim >= lanes)
    consider(Route::direct, dot_products(layer.width * ceil_div(dim, lanes), 0) + transposing);
  if (span >= lanes) consider(Route::copied, dot_products(ceil_div(span, lanes), 1.5 * span));
  const auto screened = [&](auto... bfloat16_figures) {
    const double rows =
        screening_cost(distinct, chunk.sizes.size(), windows, dim, taps, bfloat16_figures...);
    return (rows + packing) * per_row + transposing;
  };
  if (can_screen) consider(Route::screened, screened());
  if (can_screen && context.may_round && screened() < kNever) {
    const double rows = screening_cost(distinct, 0, 0, dim, taps) + 2.0 * distinct / dim;
    consider(Route::int16, (rows + packing) * per_row + transposing + adding);
  }
  // The other screens only take the place of a route with the same bits, and so change no result.
  const bool scores_directly = best.second == Route::screened || best.second == Route::direct;
  const auto may_take = [&](Route route) {
    return can_screen && (scores_directly || forced == route);
  };
  if (may_take(Route::screened_in_tiles) && suits_tiles(layer.width)) {
    // A mixture is multiplied by one tap of each filter, where a token is by all of them.
    const double tiles = windows / windows_per_tile(layer.width) + 0.5 * chunk.sizes.size();
    const double per_tile = double(kTilePoints) / layer.width;
    const double rows = screening_cost(tiles * per_tile, chunk.sizes.size(), windows, dim,
                                       layer.count / 2 + 1, 0.58, 1.3);
    consider(Route::screened_in_tiles, (rows + 2 * packing * per_tile) * per_row + transposing);
  }
  if (!has_units) return best.second;

  const int64_t calls = ceil_div(layer.count, kLargestBlock) * ceil_div(distinct, kProductRows);
  const double product = bfloat16_product_cost(context, distinct, dim, taps, calls);
  if (may_take(Route::screened_in_bfloat16)) {
    // On random vectors the bound grows with the root of a window's size, in standard deviations.
    const double rescored = std::min(std::exp(0.023 * std::sqrt(span)), windows);
    consider(Route::screened_in_bfloat16, screened(0.0, rescored) + product);
  }
  if (context.gives_bfloat16) {
    const double narrowing = 4.0 * (distinct + taps) * dim / lanes;
    consider(Route::bfloat16, product + narrowing + transposing + adding);
  }
  return best.second;
}

}  // namespace fastcnn
