// The choice among the three ways to score a layer's windows.
#pragma once

#include "screening.h"

namespace fastcnn {

enum class Route {
  projected,  // each distinct token times the filters' taps, then sums of those
  direct,     // each window times the filters: for few windows or few filters
  screened,   // see screening.h
};

// The texts that the routes are chosen on. A route that suits a nearly empty chunk can be a hundred
// times too slow for a full one, while the reverse costs little.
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

// Whether the direct route first copies each window, to lay it out as one row like a filter.
template <class T>
bool copies_windows(const Filters<T>& layer, int64_t dim, int64_t lanes) {
  return layer.width > 1 && (layer.conv1d || dim < lanes);
}

// Costs are in multiply-adds of one vector, with constants measured on Zen 4. The routes round
// differently, so neither `chunk` nor anything else here may depend on the number of threads.
template <class T>
Route choose_route(const Filters<T>& layer, const Chunk& chunk, int64_t dim, int64_t taps,
                   int64_t lanes, bool can_screen) {
  constexpr double packing = 15;  // costs as much as projecting this many rows
  const int64_t distinct = chunk.ids.size(), span = layer.width * dim;
  const double windows = chunk.count_windows(layer);
  const double row = double(layer.columns(lanes) / lanes) * dim;
  const double adding = 2 * windows * layer.width * ceil_div(layer.count, lanes);
  const double projected = (distinct + packing) * row + 4.0 * distinct * dim / lanes + adding;

  double screened = std::numeric_limits<double>::infinity(), direct = screened;
  if (can_screen) {
    const double rows = screening_cost(distinct, chunk.sizes.size(), windows, dim, taps);
    screened = (rows + packing + (layer.conv1d ? 1.3 * lanes : 0)) * row;
  }
  if (const bool copies = copies_windows(layer, dim, lanes); (copies ? span : dim) >= lanes) {
    const double dot = copies ? ceil_div(span, lanes) : layer.width * ceil_div(dim, lanes);
    const double reading = (dot + (copies ? span : 0)) * ceil_div(layer.count, kLargestBlock);
    direct = layer.count * ((windows + 3) * dot * 1.05 + 5 * windows) + windows * reading;
  }
  if (direct < std::min(projected, screened)) return Route::direct;
  return screened < projected ? Route::screened : Route::projected;
}

}  // namespace fastcnn
