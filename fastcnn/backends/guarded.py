"""The default for CUDA tensors: the first GPU backend that works.

A backend that gives a wrong result in its check, or fails to compile or launch, is dropped for the
rest of the process with one warning. This happens inside each primitive, so that it covers a
backward pass and a compiled model too.
"""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from fastcnn import backends
from fastcnn.backends import gpu
from fastcnn.backends.interface import Network, Tabulated
from fastcnn.backends.self_check import CannotCheck

_PLAIN = "plain"
_ORDER = (*backends.GPU_BACKENDS, _PLAIN)
_INPUT_FAULTS = (torch.OutOfMemoryError, gpu.TooLarge)  # no other backend would do better

dropped: set[str] = set()


@cache
def _usable(name: str, on_gpu: bool) -> Any:
    backend = backends.get(name)
    return None if backend.why_not("cuda" if on_gpu else "cpu", torch.float32) else backend


def _first_that_works(call: Callable[..., Any], tensor_at: int, *arguments: Any) -> Any:
    """`call(backend, *arguments)`, where one of the arguments is a tensor on the device."""
    on_gpu, failures = arguments[tensor_at].is_cuda, {}
    for name in _ORDER:
        if name in dropped or (backend := _usable(name, on_gpu)) is None:
            continue
        try:
            result = call(backend, *arguments)
        except _INPUT_FAULTS:
            raise
        except Exception as error:
            failures[name] = error
            continue
        if failures:
            _report(failures, name)
        return result
    raise next(iter(failures.values()))  # they all failed, so the input is to blame


def _may_pass(error: Exception) -> bool:
    """A graph being captured, or a library short of memory, says nothing against a backend."""
    return isinstance(error, CannotCheck) or bool(
        re.search("out of memory|ALLOC_FAILED", str(error))
    )


def _report(failures: dict[str, Exception], used: str) -> None:
    dropped.update(name for name, error in failures.items() if not _may_pass(error))
    reasons = "; ".join(f"{name}: {_last_line(error)}" for name, error in failures.items())
    backends.warn_of_fallback(backends.REFERENCE if used == _PLAIN else used, reasons)


def _last_line(error: Exception) -> str:
    """Triton's compile errors begin with a listing of the source."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[-1].strip() if lines else ''}"


def _guarded(primitive: str, tensor_at: int = 0) -> Callable[..., Any]:
    def call(backend: Any, *arguments: Any) -> Any:
        return getattr(backend, primitive)(*arguments)

    return partial(_first_that_works, call, tensor_at)


conv_pool_forward = _guarded("conv_pool_forward", tensor_at=1)
conv_pool_backward = _guarded("conv_pool_backward")
lrn_forward, lrn_backward = _guarded("lrn_forward"), _guarded("lrn_backward")
adam_rows = _guarded("adam_rows")


class _Tabulated:
    """Keeps the network on the host, since a later call or process may compile another kernel."""

    def __init__(self, backend: Any, table: Tabulated, network: Network) -> None:
        self._made_by, self._table = backend.__name__, table
        self._spare = network.to(torch.device("cpu"))

    @property
    def rows(self) -> int:
        return self._table.rows

    @property
    def nbytes(self) -> int:
        return self._table.nbytes + self._spare.nbytes

    def __call__(self, ids: Tensor, lengths: Tensor | None) -> Tensor:
        return _first_that_works(self._logits, 0, ids, lengths)

    def _logits(self, backend: Any, ids: Tensor, lengths: Tensor | None) -> Tensor:
        if backend.__name__ == self._made_by:
            return self._table(ids, lengths)
        self._spare = self._spare.to(ids.device)
        return self._spare.logits(backend, ids, lengths)


def tabulate(network: Network, order: Tensor, *options: Any) -> _Tabulated | None:
    def call(backend: Any, order: Tensor) -> _Tabulated | None:
        table = backend.tabulate(network, order, *options)
        return table and _Tabulated(backend, table, network)

    return _first_that_works(call, 0, order)
