// What a binding hands to every kernel of the core.
//
// The core knows neither torch nor Python. It reads and writes contiguous arrays that the caller
// owns, trusts their shapes, and reports bad values by throwing standard exceptions.
#pragma once

#include "core/conv_pool/route.h"
#include "core/simd/kernels.h"
#include "core/threads.h"

namespace fastcnn {

struct MatrixUnits;

struct Context {
  Level level;
  Threads threads;
  RouteProbe* route_probe = nullptr;
  const MatrixUnits* matrix_units = nullptr;  // null if there are none: see matrix_units.h
  bool gives_bfloat16 = false;                // the results will be rounded, so products may be too
  bool may_round = false;  // the results only steer training, so four digits of a product will do

  bool rounds_products() const { return matrix_units && gives_bfloat16; }

  // The vectorised routines that compute in float or double.
  template <class T>
  const Kernels<T>& kernels() const {
    if constexpr (std::is_same_v<T, float>) {
      return kernels_at(level).f32;
    } else {
      return kernels_at(level).f64;
    }
  }
};

}  // namespace fastcnn
