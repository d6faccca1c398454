"""Launching, and the few operations that Triton's interpreter needs spelled differently."""

import threading
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import driver
from triton.runtime.errors import InterpreterError

INTERPRETED = bool(triton.knobs.runtime.interpret)
TRITON_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
# Launch options of a kernel that calls `refuse_*`: assertions on, but not one for every addition.
CHECKED = {"debug": True, "sanitize_overflow": False}

_interpreter_lock = threading.Lock()  # the interpreter keeps the program's index in a global


def cdiv(count: int, size: int) -> int:
    """`triton.cdiv`, at a tenth of its cost on the host."""
    return -(-count // size)


def launch(kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
    """Run on the current device and stream. With no programs, the kernel is only compiled."""
    if not INTERPRETED:
        kernel.run(*arguments, grid=(programs,), warmup=False, enable_fp_fusion=True, **options)
        return
    with _interpreter_lock, np.errstate(all="ignore"):
        try:
            kernel[(programs,)](*arguments, **options)
        except InterpreterError as error:
            cause = error.__cause__
            while isinstance(cause, InterpreterError):
                cause = cause.__cause__
            raise cause or error from None


def launch_product(kernel: Any, programs: int, tile: Any, *arguments: Any) -> None:
    """Launch a matrix product with its tile's warps and stages."""
    # On Hopper the operands stay in shared memory, and two programs of 8 warps fit a multiprocessor
    # if told to. One then multiplies while the other gathers.
    limit = register_limit(on_hopper=128) if tile.warps == 8 else None
    launch(
        kernel, programs, *arguments, maxnreg=limit, num_warps=tile.warps, num_stages=tile.stages
    )


def register_limit(on_hopper: int | None) -> int | None:
    """Elsewhere kernels need more than 128, and left to itself ptxas spills to stay at that."""
    return on_hopper if INTERPRETED or _is_hopper(driver.active.get_current_device()) else 255


@cache
def _is_hopper(current_device: int) -> bool:
    return driver.active.get_current_target().arch == 90


if INTERPRETED:

    def narrow(x: tl.tensor, dtype: tl.dtype) -> tl.tensor:
        """Round float32 to `dtype`. The interpreter's own cast to bfloat16 truncates."""
        if dtype != tl.bfloat16:
            return x.to(dtype)
        bits = x.to(tl.uint32, bitcast=True)
        nearest = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF)
        return nearest.to(tl.uint16).to(tl.bfloat16, bitcast=True)

    def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, tf32: bool) -> tl.tensor:
        """The interpreter would multiply the bit patterns of bfloat16 operands."""
        return tl.dot(a.to(tl.float32), b.to(tl.float32), total)

    def power(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
        return tl.exp(tl.log(x.to(tl.float64)) * exponent).to(tl.float32)

    def refuse_id(value: tl.tensor, rows: tl.tensor) -> None:
        raise IndexError(f"id {int(value)} is outside the table's {int(rows)} rows")

    def refuse_length(value: tl.tensor) -> None:
        raise ValueError(f"lengths holds the negative value {int(value)}")

else:

    @triton.jit
    def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
        return x.to(dtype)

    @triton.jit
    def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, TF32: tl.constexpr) -> tl.tensor:
        return tl.dot(a, b, total, input_precision="tf32" if TF32 else "ieee")

    @triton.jit
    def power(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
        return libdevice.pow(x, exponent)

    @triton.jit
    def refuse_id(value: tl.tensor, rows: tl.tensor) -> None:
        tl.device_print("fastcnn: this id is outside the table: ", value)
        tl.device_assert((value >= 0) & (value < rows), "an id is outside the table")

    @triton.jit
    def refuse_length(value: tl.tensor) -> None:
        tl.device_print("fastcnn: lengths holds the negative value ", value)
        tl.device_assert(value >= 0, "a length is negative")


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


@triton.jit
def _nothing(UNUSED: tl.constexpr) -> None:
    pass


def probe() -> None:
    """Raise whatever stops Triton from compiling and launching here, such as no C compiler."""
    launch(_nothing, 1, 0)
