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
_compiled: dict[tuple[Any, ...], Any] = {}
_parameters: dict[Any, tuple[list[int], list[int]]] = {}


def cdiv(count: int, size: int) -> int:
    """`triton.cdiv`, at a tenth of its cost on the host."""
    return -(-count // size)


def launch(kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
    """Run on the current device and stream. With no programs, the kernel is only compiled."""
    if INTERPRETED:
        _interpret(kernel, programs, arguments, options)
        return
    # Triton's own search for the compiled kernel takes the host longer than launching it does.
    active = driver.active
    device = active.get_current_device()
    key = (kernel.fn, device, *variant(kernel, arguments), *options.items())
    if (compiled := _compiled.get(key)) is None:
        _compiled[key] = kernel[(programs,)](*arguments, enable_fp_fusion=True, **options)
    elif programs:
        compiled[programs, 1, 1](*arguments, stream=active.get_current_stream(device))


def variant(kernel: Any, arguments: tuple[Any, ...]) -> list[Any]:
    """All that Triton compiles for, given that no kernel is specialised on its integers."""
    if kernel.fn not in _parameters:
        pointers = [p.num for p in kernel.params if not (p.is_constexpr or p.annotation_type)]
        _parameters[kernel.fn] = pointers, [p.num for p in kernel.params if p.is_constexpr]
    pointers, constants = _parameters[kernel.fn]
    return [_pointee(arguments[i]) for i in pointers] + [arguments[i] for i in constants]


def _pointee(argument: Any) -> Any:
    if type(argument) is tuple:
        return tuple(map(_pointee, argument))
    return None if argument is None else (argument.dtype, argument.data_ptr() % 16 == 0)


def _interpret(
    kernel: Any, programs: int, arguments: tuple[Any, ...], options: dict[str, Any]
) -> None:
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
