// The ways to score a layer's windows, and a probe through which tests force and see them.
#pragma once

#include <atomic>
#include <optional>

namespace fastcnn {

enum class Route {
  projected,          // each distinct token times the filters' taps, then sums of those
  direct,             // each window times the filters: for few windows or few filters
  copied,             // the same on copies of the windows, each laid out as one row like a filter
  screened,           // in int16 first: see screening.h
  screened_in_tiles,  // bit for bit the same, with fewer products: see tile_screening.h
  // These need matrix units.
  screened_in_bfloat16,  // bit for bit as `screened` and `direct`
  bfloat16,              // as `projected`, with products in bfloat16: only for results in that type
  product_gradients,     // of the backward pass, and forced by `bfloat16`: see product_gradients.h
  // As `projected`, with the screen's int16 products as they are: only if `Context::may_round`.
  int16,
};

struct RouteProbe {
  std::optional<Route> forced;  // taken by every layer whose shape and type allow it
  std::atomic<int> taken{0};    // bit i is set once route i has given some results

  void saw(Route route) { taken |= 1 << static_cast<int>(route); }
};

}  // namespace fastcnn
