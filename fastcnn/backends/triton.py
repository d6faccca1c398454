"""The Triton kernels of fastcnn_kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from fastcnn.backends.records import Network
from fastcnn.backends.support import gpu, self_check
from fastcnn.backends.support.adam import AdamTables, RowHistory, StepConstants
from fastcnn.backends.support.row_sums import sum_repeats
from fastcnn.torch_private import convolutions_use_tf32

_failure = None
try:
    from fastcnn_kernels import adam, bank, frozen, lrn, runtime
    from fastcnn_kernels.conv_pool_backward import Backward
    from fastcnn_kernels.conv_pool_forward import Forward
except Exception as error:  # a Triton that is too old or damaged fails in many ways
    _failure = f"its kernels do not import ({error!r}); install Triton 3.6 or later"
else:
    _primitives = gpu.Primitives(Forward, Backward, lrn.Lrn)
    conv_pool_forward = _primitives.conv_pool_forward
    conv_pool_backward = _primitives.conv_pool_backward
    lrn_forward = _primitives.lrn_forward
    lrn_backward = _primitives.lrn_backward

characters = None


def why_not(device_type: str, dtype: torch.dtype) -> str | None:
    if device_type == "cpu" and not _failure and runtime.INTERPRETED:
        return gpu.why_not_dtype(dtype)
    return gpu.why_not(device_type, dtype) or _failure or _launch_failure()


@cache
def _launch_failure() -> str | None:
    for index in range(torch.cuda.device_count()):
        if torch.cuda.get_device_capability(index) < (8, 0):
            name = torch.cuda.get_device_name(index)
            return f"it needs compute capability 8.0, which the {name} lacks"
    try:
        runtime.probe()
    except Exception as error:
        return (
            f"it cannot launch a kernel ({error}); Triton needs a C compiler and Python's headers"
        )
    return None


def adam_rows(
    tables: AdamTables, rows: Tensor, values: Tensor, history: RowHistory, step: StepConstants
) -> None:
    device, width = tables.weights.get_device(), tables.weights.shape[1]
    kind = (adam.AdamRows, device, width, *gpu.alignments(*tables))
    with gpu.on_device(device):
        launcher, checked = gpu.known.get(kind) or gpu.remember(kind, adam.AdamRows(width))
        if not checked:
            self_check.adam(partial(_adam_rows, launcher), tables)
            checked.add("adam")
        _adam_rows(launcher, tables, rows, values, history, step)


def _adam_rows(
    launcher: "adam.AdamRows",
    tables: AdamTables,
    rows: Tensor,
    values: Tensor,
    history: RowHistory,
    step: StepConstants,
) -> None:
    sums = sum_repeats(rows, values, history.slots)
    launcher((*tables, sums, history.stamps, history.levels, history.slots), step)


class _Form(NamedTuple):
    """What a frozen model's kernels are compiled for, apart from the device and the lengths."""

    shapes: tuple[torch.Size, ...]
    padding: tuple[int, ...]
    dim: int
    tf32: bool
    dtype: torch.dtype
    whole: bool
    relu: bool
    classifies: bool

    def server(self, like: Tensor, masked: bool) -> "frozen.Server":
        kind = (self, like.get_device(), masked)
        server, checked = gpu.known.get(kind) or gpu.remember(
            kind,
            frozen.Server(self.shapes, self.padding, self.dim, self.tf32, self.dtype, self.relu),
        )
        if not checked:

            def tabulate(network: Network, chosen: Tensor) -> Callable[..., Tensor]:
                return partial(server.logits, self.fill(server, network, chosen))

            options = (self.whole, masked, self.relu, self.classifies)
            self_check.frozen(tabulate, like, self.shapes, self.padding, *options)
            checked.add("frozen")
        return server

    def fill(self, server: "frozen.Server", network: Network, chosen: Tensor) -> "frozen.Served":
        table, weights, biases, _, class_weight, class_bias, _ = network
        return server.tabulate(table, weights, biases, class_weight, class_bias, chosen)


@dataclass(frozen=True)
class _Tabulated:
    form: _Form
    served: "frozen.Served"

    @property
    def rows(self) -> int:
        return len(self.served.projections)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.served if isinstance(part, Tensor))

    def __call__(self, ids: Tensor, lengths: Tensor | None) -> Tensor:
        gpu.check_size(ids.shape[0], ids.shape[1], self.served.tokens)
        with gpu.on_device(ids.get_device()):
            server = self.form.server(self.served.bias, masked=lengths is not None)
            return server.logits(self.served, ids, lengths)


def tabulate(network: Network, order: Tensor, memory_budget: int, dtype: torch.dtype) -> _Tabulated:
    table, shapes = network.table, tuple(weight.shape for weight in network.weights)
    chosen = order[: memory_budget // (bank.row_size(shapes) * dtype.itemsize)]
    whole = len(chosen) == len(table)
    sizes = (shapes, tuple(network.padding), table.shape[1])
    head = (network.relu, len(network.class_bias) > 0)
    form = _Form(*sizes, convolutions_use_tf32(), dtype, whole, *head)
    with gpu.on_device(table.get_device()):
        return _Tabulated(form, form.fill(form.server(table, masked=False), network, chosen))
