// For tests only: see cuda_runtime.h.
#pragma once

#include <torch/headeronly/util/Half.h>

using __half = c10::Half;

inline __half __ushort_as_half(uint16_t bits) { return __half(bits, __half::from_bits()); }
