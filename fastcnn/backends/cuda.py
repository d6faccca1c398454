"""The CUDA C++ kernels of csrc/cuda, for GPUs on which Triton cannot run."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fastcnn.backends import plain
from fastcnn.backends.records import ConvInputs
from fastcnn.backends.support import gpu
from fastcnn.backends.support.native import load_failure
from fastcnn.torch_private import current_stream_handle

_ops: Any = torch.ops.fastcnn_cuda
_ONLY_ROUTE = "direct"


def why_not(device_type: str, dtype: torch.dtype) -> str | None:
    return gpu.why_not(device_type, dtype) or load_failure("_cuda", "nvcc") or _launch_failure()


@cache
def _launch_failure() -> str | None:
    try:
        _ops.probe(torch.cuda.current_device())
    except RuntimeError as error:
        return f"{error}; reinstall fastcnn on this machine, with an nvcc that its driver supports"
    return None


def _queue(tensor: Tensor) -> tuple[int, int]:
    """The device and its current stream. Passing them keeps the library free of CUDA PyTorch."""
    device = tensor.get_device()
    return device, current_stream_handle(device)


def _by_tap(weight: Tensor) -> Tensor:
    """A view that ends in [k, D], in which a warp reads a tap's columns together."""
    return weight if weight.dim() == 4 else weight.transpose(1, 2)


def _sources(inputs: ConvInputs) -> tuple[Tensor | None, Tensor, Tensor | None, list[Tensor]]:
    taps = [_by_tap(weight).contiguous() for weight in inputs.weights]
    return inputs.ids, inputs.table, inputs.static_table, taps


class _Forward:
    def __init__(self, inputs: ConvInputs, dtype: torch.dtype, tf32: bool) -> None:
        self.features, self._tf32 = sum(map(len, inputs.weights)), tf32

    def route(self, batch: int, length: int, tokens: int) -> str:
        return _ONLY_ROUTE

    def __call__(
        self,
        route: str,
        features: Tensor,
        windows: Tensor,
        inputs: ConvInputs,
        biases: Sequence[Tensor],
        lengths: Tensor | None,
        relu: bool,
    ) -> None:
        outputs = (features, windows, torch.zeros_like(windows, dtype=torch.int64))
        _ops.conv_pool_forward.default(
            *_queue(features),
            *outputs,
            *_sources(inputs),
            biases,
            lengths,
            inputs.padding,
            relu,
            self._tf32,
        )


class _Backward:
    def __init__(
        self,
        inputs: ConvInputs,
        dtype: torch.dtype,
        tf32: bool,
        *,
        trained: Sequence[bool],
        input_grad: bool,
        into_table: bool,
        ordered: bool,
    ) -> None:
        self._input_grad, self._into_table = input_grad, into_table

    def route(self, batch: int, length: int, tokens: int) -> str:
        return _ONLY_ROUTE

    def __call__(
        self,
        route: str,
        weight_grads: Sequence[Tensor | None],
        bias_grad: Tensor | None,
        inputs: ConvInputs,
        grad: Tensor,
        windows: Tensor,
        padding_idx: int,
    ) -> tuple[Tensor | None, bool]:
        table, sums = inputs.table, None
        if self._input_grad:
            batch, length, tokens = inputs.sizes()
            rows = tokens if self._into_table else batch * length
            sums = table.new_zeros(rows, table.shape[-1], dtype=torch.float32)
        grads = [inputs.weights[0].new_empty(0) if g is None else _by_tap(g) for g in weight_grads]
        outputs = (grads, bias_grad, sums, self._into_table)
        _ops.conv_pool_backward.default(
            *_queue(table), *outputs, grad, windows, *_sources(inputs), inputs.padding, padding_idx
        )
        return sums, self._into_table


class _Lrn:
    def __init__(
        self,
        x: Tensor,
        channels_last: bool,
        pool: int,
        normalise: bool,
        before: int,
        after: int,
        beta: float,
    ) -> None:
        self._window = (channels_last, pool, normalise, before, after)

    def __call__(
        self, result: Tensor, grad: Tensor | None, x: Tensor, alpha: float, beta: float, k: float
    ) -> None:
        _ops.lrn.default(*_queue(result), result, grad, x, *self._window, alpha, beta, k)


_primitives = gpu.Primitives(_Forward, _Backward, _Lrn)
conv_pool_forward = _primitives.conv_pool_forward
conv_pool_backward = _primitives.conv_pool_backward
lrn_forward = _primitives.lrn_forward
lrn_backward = _primitives.lrn_backward
# It has no kernels for these.
adam_rows, tabulate, characters = plain.adam_rows, plain.tabulate, plain.characters
