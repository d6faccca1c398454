// The ways to score a layer's windows, and a probe through which tests force and see them.
#pragma once

#include <atomic>
#include <optional>

namespace fastcnn {

enum class Route {
  projected,  // each distinct token times the filters' taps, then sums of those
  direct,     // each window times the filters: for few windows or few filters
  copied,     // the same on copies of the windows, each laid out as one row like a filter
  screened,   // in int16 first: see screening.h
};

struct RouteProbe {
  std::optional<Route> forced;  // taken by every layer whose shape and type allow it
  std::atomic<int> taken{0};    // bit i is set once route i has given some features
};

}  // namespace fastcnn
