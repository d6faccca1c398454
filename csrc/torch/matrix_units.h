// PyTorch's bfloat16 product, lent to the core.
#pragma once

#include "core/matrix_units.h"

namespace fastcnn::ops {

// Null unless fastcnn/backends/cpu.py has found that the processor has such units.
const MatrixUnits* matrix_units();

}  // namespace fastcnn::ops
