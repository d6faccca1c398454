"""Launching, on a GPU or in Triton's interpreter."""

import threading
from collections.abc import Callable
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


class Kernel:
    """A Triton function with its constants and launch options, compiled at its first call.

    Later calls skip Triton's search for the compiled code, which takes the host longer than a
    launch does. So they must be like the first: the same device, dtypes, 16-byte alignment and
    absent tensors. Integers may change if the function lists them in `do_not_specialize`.
    """

    def __init__(self, function: Any, **constants_and_options: Any) -> None:
        self.function, self.named = function, constants_and_options
        self._launch: Callable[..., None] = self._interpret if INTERPRETED else self._compile

    def __call__(self, programs: int, *arguments: Any) -> None:
        """Run on the current stream. `arguments` are the function's, up to its constants."""
        if programs:
            self._launch(programs, arguments)

    def _compile(self, programs: int, arguments: tuple[Any, ...]) -> None:
        compiled = self.function[(programs,)](*arguments, enable_fp_fusion=True, **self.named)
        constants = [self.named[name] for name in self.function.arg_names[len(arguments) :]]
        run, settings = compiled.run, triton.knobs.runtime
        handles = (compiled.function, compiled.packed_metadata, None, None, None)  # and no hooks
        device, stream_of = driver.active.get_current_device(), driver.active.get_current_stream

        def launch(programs: int, arguments: tuple[Any, ...]) -> None:
            hook = settings.launch_enter_hook
            if getattr(hook, "calls", hook):  # a profiler is listening
                compiled[programs, 1, 1](*arguments, *constants)
            else:
                run(programs, 1, 1, stream_of(device), *handles, *arguments, *constants)

        self._launch = launch

    def _interpret(self, programs: int, arguments: tuple[Any, ...]) -> None:
        with _interpreter_lock, np.errstate(all="ignore"):
            try:
                self.function[(programs,)](*arguments, **self.named)
            except InterpreterError as error:
                cause = error.__cause__
                while isinstance(cause, InterpreterError):
                    cause = cause.__cause__
                raise cause or error from None


def product_kernel(function: Any, tile: Any, **constants: Any) -> Kernel:
    """A matrix product, with its tile's warps and stages."""
    # On Hopper two programs of 8 warps fit a multiprocessor if told to. One then multiplies while
    # the other gathers.
    limit = register_limit(on_hopper=128) if tile.warps == 8 else None
    options = {"maxnreg": limit, "num_warps": tile.warps, "num_stages": tile.stages}
    return Kernel(function, TILE=tile, **constants, **options)


def pool_kernel(function: Any, pool: Any, **constants: Any) -> Kernel:
    """A sum of projections, with its tile's warps."""
    limit = register_limit(on_hopper=None)
    return Kernel(function, POOL=pool, **constants, num_warps=pool.warps, maxnreg=limit)


def register_limit(on_hopper: int | None) -> int | None:
    """Elsewhere kernels need more than 128, and left to itself ptxas spills to stay at that."""
    return on_hopper if is_hopper() else 255


def is_hopper() -> bool:
    return not INTERPRETED and driver.active.get_current_target().arch == 90


@triton.jit
def _nothing(UNUSED: tl.constexpr) -> None:
    pass


def probe() -> None:
    """Raise whatever stops Triton from compiling and launching here, such as no C compiler."""
    Kernel(_nothing, UNUSED=0)(1)
