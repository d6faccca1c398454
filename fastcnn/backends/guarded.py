"""The default for CUDA tensors: the first GPU backend that works.

A backend that gives a wrong result in its check, or fails to compile or launch, is dropped for the
rest of the process with one warning. This happens inside each primitive, so that it covers a
backward pass and a compiled model too.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from fastcnn import backends
from fastcnn.backends.interface import Backend, Tabulated, network_logits
from fastcnn.backends.records import ConvInputs, Gradients, LrnOptions, Network, Wanted
from fastcnn.backends.support import gpu
from fastcnn.backends.support.adam import AdamTables, RowHistory, StepConstants
from fastcnn.backends.support.self_check import CannotCheck

_PLAIN = "plain"
_ORDER = (*backends.GPU_BACKENDS, _PLAIN)
_INPUT_FAULTS = (torch.OutOfMemoryError, gpu.TooLarge)  # no other backend would do better

dropped: set[str] = set()
characters = None


def why_not(device_type: str, dtype: torch.dtype) -> None:
    """Its last resort runs anywhere."""


@cache
def _usable(name: str, on_gpu: bool) -> Backend | None:
    backend = backends.get(name)
    return None if backend.why_not("cuda" if on_gpu else "cpu", torch.float32) else backend


def _first_that_works[Result](on_device: Tensor, call: Callable[[Backend], Result]) -> Result:
    on_gpu, failures = on_device.is_cuda, dict[str, Exception]()
    for name in _ORDER:
        if name in dropped or (backend := _usable(name, on_gpu)) is None:
            continue
        try:
            result = call(backend)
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


def conv_pool_forward(
    inputs: ConvInputs,
    biases: Sequence[Tensor],
    lengths: Tensor | None,
    dtype: torch.dtype,
    relu: bool,
) -> tuple[Tensor, Tensor]:
    return _first_that_works(
        inputs.table,
        lambda backend: backend.conv_pool_forward(inputs, biases, lengths, dtype, relu),
    )


def conv_pool_backward(
    inputs: ConvInputs, grad: Tensor, windows: Tensor, wanted: Wanted
) -> Gradients:
    return _first_that_works(
        grad, lambda backend: backend.conv_pool_backward(inputs, grad, windows, wanted)
    )


def lrn_forward(x: Tensor, options: LrnOptions) -> Tensor:
    return _first_that_works(x, lambda backend: backend.lrn_forward(x, options))


def lrn_backward(grad: Tensor, x: Tensor, options: LrnOptions) -> Tensor:
    return _first_that_works(x, lambda backend: backend.lrn_backward(grad, x, options))


def adam_rows(
    tables: AdamTables, rows: Tensor, values: Tensor, history: RowHistory, step: StepConstants
) -> None:
    _first_that_works(rows, lambda backend: backend.adam_rows(tables, rows, values, history, step))


class _Tabulated:
    """Keeps the network on the host, since a later call or process may compile another kernel."""

    def __init__(self, backend: Backend, table: Tabulated, network: Network) -> None:
        self._made_by = next(name for name in _ORDER if backends.get(name) is backend)
        self._table, self._spare = table, network.to(torch.device("cpu"))

    @property
    def rows(self) -> int:
        return self._table.rows

    @property
    def nbytes(self) -> int:
        return self._table.nbytes + self._spare.nbytes

    def __call__(self, ids: Tensor, lengths: Tensor | None) -> Tensor:
        def logits(backend: Backend) -> Tensor:
            if backend is backends.get(self._made_by):
                return self._table(ids, lengths)
            self._spare = self._spare.to(ids.device)
            return network_logits(backend, self._spare, ids, lengths)

        return _first_that_works(ids, logits)


def tabulate(
    network: Network, order: Tensor, memory_budget: int, dtype: torch.dtype
) -> _Tabulated | None:
    def call(backend: Backend) -> _Tabulated | None:
        table = backend.tabulate(network, order, memory_budget, dtype)
        return None if table is None else _Tabulated(backend, table, network)

    return _first_that_works(order, call)
