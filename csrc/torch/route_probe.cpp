// Operators through which tests force and see the routes of core/conv_pool/route.h. They act on the
// whole process, and must not be called while a kernel runs.
#include <torch/csrc/stable/library.h>

#include "tensors.h"

namespace fastcnn::ops {

RouteProbe* route_probe = nullptr;

namespace {

RouteProbe probe;

// A negative `forced` leaves the choice to the cost model.
void start_route_probe(int64_t forced) {
  probe.forced = forced < 0 ? std::nullopt : std::optional(static_cast<Route>(forced));
  probe.taken = 0;
  route_probe = &probe;
}

// Returns a bit for each route that was taken.
int64_t stop_route_probe() {
  route_probe = nullptr;
  return probe.taken;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastcnn_cpu, m) {
  m.def("start_route_probe(int forced) -> ()");
  m.def("stop_route_probe() -> int");
}
STABLE_TORCH_LIBRARY_IMPL(fastcnn_cpu, CompositeExplicitAutograd, m) {
  m.impl("start_route_probe", TORCH_BOX(&start_route_probe));
  m.impl("stop_route_probe", TORCH_BOX(&stop_route_probe));
}

}  // namespace fastcnn::ops
