// The choice of a route for each layer, by estimates of their costs.
#pragma once

#include "core/conv_pool/screening.h"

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

// Costs are in multiply-adds of one vector, with constants measured on Zen 4. The routes round
// differently, so neither `chunk` nor anything else here may depend on the number of threads.
template <class T>
Route choose_route(const Filters<T>& layer, const Chunk& chunk, int64_t dim, int64_t lanes,
                   bool can_screen, std::optional<Route> forced) {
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
  if (can_screen) {
    const double rows =
        screening_cost(distinct, chunk.sizes.size(), windows, dim, layer.count * layer.width);
    consider(Route::screened, (rows + packing) * per_row + transposing);
  }
  return best.second;
}

}  // namespace fastcnn
