"""The SIMD kernels of csrc/cpu."""

import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastcnn.backends.interface import Network
from fastcnn.backends.native import load_failure

_failure = load_failure("_cpu", "a C++17 compiler")
_ops: Any = torch.ops.fastcnn_cpu

LEVELS = ("portable", "avx2", "avx512")
# PyTorch's choice, so that ATEN_CPU_CAPABILITY holds both libraries to one instruction set.
level = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability(), LEVELS[0])

_HUGE_PAGE = 2 << 20


def why_not(device_type: str, dtype: torch.dtype) -> str | None:
    return _failure if device_type == "cpu" else f"it takes CPU tensors, not {device_type} ones"


def call(op: str, *arguments: Any) -> Any:
    """Run a compiled operator at the current instruction-set level."""
    return getattr(_ops, op).default(LEVELS.index(level), *arguments)


def _wide(tensor: Tensor) -> Tensor:
    """The kernels compute in float32 or float64."""
    return tensor if tensor.itemsize >= 4 else tensor.float()


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # `to` alone takes 2 us


def lazy_zeros(like: Tensor) -> Tensor:
    """Zeros that cost only the huge pages written to: the system clears those as they fault."""
    if like.nbytes < 8 * _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.zeros_like(like)
    memory = mmap.mmap(-1, like.nbytes, flags=mmap.MAP_PRIVATE)
    zeros = torch.frombuffer(memory, dtype=like.dtype).view(like.shape).detach()
    _ops.prefer_huge_pages.default(zeros)
    return zeros


def conv_pool_forward(
    ids: Tensor | None,
    table: Tensor,
    static_table: Tensor | None,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    lengths: Tensor | None,
    padding: Sequence[int],
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    weights, biases = [_wide(w) for w in weights], [_wide(b) for b in biases]
    features, windows = call(
        "conv_pool_forward", ids, table, static_table, weights, biases, lengths, padding
    )
    return _cast(features, dtype), windows


def conv_pool_backward(
    grad: Tensor,
    windows: Tensor,
    ids: Tensor | None,
    table: Tensor,
    static_table: Tensor | None,
    weights: Sequence[Tensor],
    padding: Sequence[int],
    padding_idx: int,
    table_grad: str,
    weight_grads: Sequence[bool],
    bias_grads: bool,
) -> list[Tensor]:
    grad, wide_weights = _wide(grad), [_wide(weight) for weight in weights]
    # A half-precision table's gradient is summed in float32, over the rows in use only.
    dense = lazy_zeros(table) if table_grad == "dense" and table.dtype == grad.dtype else None
    compact = table_grad != "none" and dense is None
    pairs = zip(wide_weights, weight_grads, strict=True)
    filter_grads = [torch.empty_like(w) if asked else w.new_empty(0) for w, asked in pairs]
    filter_grads.append(grad.new_empty(grad.shape[1] if bias_grads else 0))
    inputs = (grad, windows, ids, table, static_table, wide_weights, padding, padding_idx)
    rows, values = call("conv_pool_backward", *inputs, compact, dense, filter_grads)

    grads = [] if dense is None else [dense]
    if table_grad == "sparse":
        grads = [rows, values.to(table.dtype)]
    elif compact:
        grads = [lazy_zeros(table)]
        grads[0].flatten(0, -2).index_copy_(0, rows, values.to(table.dtype))
    return grads + [_cast(g, weights[0].dtype) for g in filter_grads if g.numel()]


@dataclass(frozen=True)
class _Tabulated:
    rows: int
    tensors: tuple[Tensor | None, ...]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors if tensor is not None)

    def __call__(self, ids: Tensor, lengths: Tensor | None) -> Tensor:
        return call("frozen_forward", ids, lengths, *self.tensors)


def tabulate(network: Network, order: Tensor, memory_budget: int, dtype: torch.dtype) -> _Tabulated:
    table, weights, biases, padding, class_weight, class_bias = network
    layout = [table.shape[1], len(class_weight)]
    for index, weight in enumerate(weights):
        layout += [len(weight), weight.shape[2], *padding[2 * index : 2 * index + 2]]
    sizes = order.new_tensor(layout)
    row_size = _ops.frozen_row_size(sizes)
    ids = order[: memory_budget // (row_size * dtype.itemsize)]
    row_of = torch.full_like(order, -1, dtype=torch.int32)
    row_of[ids] = torch.arange(len(ids), dtype=torch.int32, device="cpu")
    projections = table.new_empty(len(ids) + 2, row_size, dtype=dtype)
    projections[-1] = 0
    parameters = (table, weights, biases, class_weight, class_bias)
    packed = call("frozen_tabulate", sizes, ids[None], *parameters, projections)
    filters = None
    if len(ids) == len(table):
        table = table.new_empty(len(table), 0)  # only its length is still needed
    elif dtype == torch.float32:  # a bypass would not round as a half-precision table does
        rows = [weight if weight.dim() == 4 else weight.transpose(1, 2) for weight in weights]
        filters = torch.cat([t.flatten() for pair in zip(rows, biases, strict=True) for t in pair])
    return _Tabulated(len(ids), (sizes, table, row_of, projections, packed, filters))


def lrn_forward(x: Tensor, *options: Any) -> Tensor:
    return call("lrn_forward", x, *options)


def lrn_backward(grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    return call("lrn_backward", grad, x, *options)


def adam_rows(*arguments: Any) -> None:
    *tensors, marks, step = arguments
    call("adam_rows", *tensors, *marks, step)
