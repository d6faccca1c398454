"""Launching, on a GPU or in Triton's interpreter."""

import threading
from functools import cache
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.runtime import driver
from triton.runtime.errors import InterpreterError

INTERPRETED = bool(triton.knobs.runtime.interpret)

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


@triton.jit
def _nothing(UNUSED: tl.constexpr) -> None:
    pass


def probe() -> None:
    """Raise whatever stops Triton from compiling and launching here, such as no C compiler."""
    launch(_nothing, 1, 0)
