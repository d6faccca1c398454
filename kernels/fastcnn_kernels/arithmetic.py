"""Rounding and products. Triton's interpreter needs some of them spelled differently."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from fastcnn_kernels.runtime import INTERPRETED

if INTERPRETED:

    def narrow(x: tl.tensor, dtype: tl.dtype) -> tl.tensor:
        """Round float32 to `dtype`. The interpreter's own cast to bfloat16 truncates."""
        if dtype != tl.bfloat16:
            return x.to(dtype)
        bits = x.to(tl.uint32, bitcast=True)
        nearest = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF)
        return nearest.to(tl.uint16).to(tl.bfloat16, bitcast=True)

    def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, tile: object) -> tl.tensor:
        """The interpreter would multiply the bit patterns of bfloat16 operands."""
        return tl.dot(a.to(tl.float32), b.to(tl.float32), total)

    def power(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
        return tl.exp(tl.log(x.to(tl.float64)) * exponent).to(tl.float32)

else:

    @triton.jit
    def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
        return x.to(dtype)

    @triton.jit
    def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
        return tl.dot(a, b, total, input_precision="tf32" if TILE.tf32 else "ieee")

    @triton.jit
    def power(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
        return libdevice.pow(x, exponent)


@triton.jit
def operand(x: tl.tensor, DTYPE: tl.constexpr, TF32: tl.constexpr) -> tl.tensor:
    """`x`, rounded to the precision in which it is about to be multiplied."""
    if TF32:
        # Tensor cores would truncate, which doubles the error and biases it. Half a unit is added
        # as a float, so that NaN stays NaN.
        wide = x.to(tl.float32)
        signed_power = (wide.to(tl.int32, bitcast=True) & -0x800000).to(tl.float32, bitcast=True)
        raised = tl.fma(signed_power, 2.0**-11, wide)
        return (raised.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
    elif x.dtype == DTYPE:
        return x
    else:
        return narrow(x.to(tl.float32), DTYPE)
