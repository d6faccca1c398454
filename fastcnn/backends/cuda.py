"""The CUDA C++ kernels of csrc/cuda, for GPUs on which Triton cannot run."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from fastcnn.backends import gpu, plain
from fastcnn.backends.native import load_failure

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
    return device, torch._C._cuda_getCurrentRawStream(device)  # builds no Stream object


def _by_tap(weight: Tensor) -> Tensor:
    """A view that ends in [k, D], in which a warp reads a tap's columns together."""
    return weight if weight.dim() == 4 else weight.transpose(1, 2)


class _Forward:
    def __init__(
        self,
        table: Tensor,
        static_table: Tensor | None,
        weights: Sequence[Tensor],
        padding: Sequence[int],
        dtype: torch.dtype,
        tf32: bool,
    ) -> None:
        self.features, self._options = sum(map(len, weights)), (list(padding), tf32)

    def route(self, positions: int, tokens: int) -> str:
        return _ONLY_ROUTE

    def __call__(self, route: str, features: Tensor, windows: Tensor, *arguments: Any) -> None:
        ids, table, static_table, weights, biases, lengths = arguments
        outputs = (features, windows, torch.zeros_like(windows, dtype=torch.int64))
        inputs = (ids, table, static_table, [_by_tap(weight).contiguous() for weight in weights])
        _ops.conv_pool_forward.default(
            *_queue(table), *outputs, *inputs, biases, lengths, *self._options
        )


class _Backward:
    def __init__(
        self,
        weights: Sequence[Tensor],
        padding: Sequence[int],
        *_: Any,
        inputs: bool,
        into_table: bool,
        **_unused: Any,
    ) -> None:
        self._padding, self._inputs, self._into_table = list(padding), inputs, into_table

    def route(self, batch: int, length: int, tokens: int) -> str:
        return _ONLY_ROUTE

    def __call__(
        self,
        route: str,
        weight_grads: Sequence[Tensor | None],
        bias_grad: Tensor | None,
        *arguments: Any,
    ) -> tuple[Tensor | None, bool]:
        grad, windows, ids, table, static_table, weights, padding_idx = arguments
        sums = None
        if self._inputs:
            rows = table.shape[:-1].numel() if ids is None or self._into_table else ids.numel()
            sums = table.new_zeros(rows, table.shape[-1], dtype=torch.float32)
        grads = [weights[0].new_empty(0) if g is None else _by_tap(g) for g in weight_grads]
        outputs = (grads, bias_grad, sums, self._into_table)
        taps = [_by_tap(weight).contiguous() for weight in weights]
        inputs = (grad, windows, ids, table, static_table, taps, self._padding, padding_idx)
        _ops.conv_pool_backward.default(*_queue(table), *outputs, *inputs)
        return sums, self._into_table


class _Lrn:
    def __init__(self, x: Tensor, *window_and_beta: Any) -> None:
        self._window = window_and_beta[:-1]

    def __call__(self, result: Tensor, grad: Tensor | None, x: Tensor, *constants: float) -> None:
        _ops.lrn.default(*_queue(result), result, grad, x, *self._window, *constants)


conv_pool_forward = partial(gpu.conv_pool_forward, _Forward)
conv_pool_backward = partial(gpu.conv_pool_backward, _Backward)
lrn_forward = partial(gpu.lrn_forward, _Lrn)
lrn_backward = partial(gpu.lrn_backward, _Lrn)
# It has no kernels for these.
adam_rows, tabulate = plain.adam_rows, plain.tabulate
