"""The Triton kernels of fastcnn_kernels."""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from fastcnn.backends import gpu
from fastcnn.backends.adam import sum_repeats
from fastcnn.backends.interface import Network

_failure = None
try:
    from fastcnn_kernels import adam, frozen, lrn, runtime
    from fastcnn_kernels import conv_pool_backward as _backward
    from fastcnn_kernels import conv_pool_forward as _forward
except Exception as error:  # a Triton that is too old or damaged fails in many ways
    _failure = f"its kernels do not import ({error!r}); install Triton 3.6 or later"
else:
    conv_pool_forward = partial(gpu.conv_pool_forward, _forward.conv_pool_forward)
    conv_pool_backward = partial(gpu.conv_pool_backward, _backward.conv_pool_backward)
    lrn_forward = partial(gpu.lrn_forward, lrn.lrn)
    lrn_backward = partial(gpu.lrn_backward, lrn.lrn)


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


def adam_rows(*arguments: Any) -> None:
    *tables, rows, values, marks, step = arguments
    sums = sum_repeats(rows, values, marks.slots)
    with gpu.device_of(sums):
        adam.adam_rows((*tables, sums, marks.stamps, marks.levels, marks.slots), step)


@dataclass(frozen=True)
class _Tabulated:
    served: "frozen.Served"

    @property
    def rows(self) -> int:
        return len(self.served.projections)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.served if isinstance(part, Tensor))

    def __call__(self, ids: Tensor, lengths: Tensor | None) -> Tensor:
        gpu.check_size(ids, [self.served.tokens])
        with gpu.device_of(ids):
            return frozen.logits(self.served, ids, lengths)


def tabulate(network: Network, order: Tensor, memory_budget: int, dtype: torch.dtype) -> _Tabulated:
    with gpu.device_of(network.table):
        return _Tabulated(frozen.tabulate(*network, order, memory_budget, dtype, gpu.allows_tf32()))
