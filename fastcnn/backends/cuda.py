"""The CUDA C++ kernels of csrc/cuda, for GPUs on which Triton cannot run."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from fastcnn.backends import gpu
from fastcnn.backends.native import load_failure

_ops: Any = torch.ops.fastcnn_cuda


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


def _forward(features: Tensor, windows: Tensor, *arguments: Any) -> None:
    ids, table, static_table, weights, *options = arguments
    keys = torch.zeros_like(windows, dtype=torch.int64)
    inputs = (ids, table, static_table, [_by_tap(weight).contiguous() for weight in weights])
    _ops.conv_pool_forward.default(*_queue(table), features, windows, keys, *inputs, *options)


def _backward(weight_grads: Sequence[Tensor | None], *arguments: Any) -> None:
    *tensors, weights, padding, padding_idx, _tf32 = arguments
    grads = [weights[0].new_empty(0) if grad is None else _by_tap(grad) for grad in weight_grads]
    taps = [_by_tap(weight).contiguous() for weight in weights]
    _ops.conv_pool_backward.default(*_queue(taps[0]), grads, *tensors, taps, padding, padding_idx)


def _lrn(result: Tensor, *arguments: Any) -> None:
    _ops.lrn.default(*_queue(result), result, *arguments)


conv_pool_forward = partial(gpu.conv_pool_forward, _forward)
conv_pool_backward = partial(gpu.conv_pool_backward, _backward)
lrn_forward = partial(gpu.lrn_forward, _lrn)
lrn_backward = partial(gpu.lrn_backward, _lrn)


def tabulate(*_: Any) -> None:
    """A frozen model is served by the forward kernel instead."""
