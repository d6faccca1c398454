"""The SIMD kernels of csrc/core."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fastcnn.backends.records import ConvInputs, Gradients, LrnOptions, Network, Wanted
from fastcnn.backends.support import pages
from fastcnn.backends.support.adam import AdamTables, RowHistory, StepConstants
from fastcnn.backends.support.matrix_units import bfloat16_speedup
from fastcnn.backends.support.native import load_failure

_failure = load_failure("_cpu", "a C++17 compiler")
_ops: Any = torch.ops.fastcnn_cpu

LEVELS = ("portable", "avx2", "avx512")
# PyTorch's choice, so that ATEN_CPU_CAPABILITY holds both libraries to one instruction set.
level = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability(), LEVELS[0])
if _failure is None:
    _ops.set_bfloat16_speedup(bfloat16_speedup(level))

_TABLE_FORMS = {"none": 0, "dense": 1, "sparse": 2}  # as in csrc/torch/conv_pool.cpp
# By how their messages start, since torch 2.16 turns these C++ exceptions into RuntimeError.
_ERRORS = {"lengths holds": ValueError, "std::bad_alloc": MemoryError}


def why_not(device_type: str, dtype: torch.dtype) -> str | None:
    return _failure if device_type == "cpu" else f"it takes CPU tensors, not {device_type} ones"


@cache
def _operator(name: str) -> Any:
    return getattr(_ops, name).default.op  # without the overload's Python wrapper


def call(op: str, *arguments: Any) -> Any:
    """Run a compiled operator at the current instruction-set level."""
    try:
        return _operator(op)(LEVELS.index(level), *arguments)
    except RuntimeError as error:
        for start, kind in _ERRORS.items():
            if str(error).startswith(start):
                raise kind(str(error)) from None
        raise


def conv_pool_forward(
    inputs: ConvInputs,
    biases: Sequence[Tensor],
    lengths: Tensor | None,
    dtype: torch.dtype,
    relu: bool,
) -> tuple[Tensor, Tensor]:
    ids, table, static_table, weights, padding = inputs
    arguments = (ids, table, static_table, weights, biases, lengths, padding, dtype)
    return call("conv_pool_forward", *arguments, relu)


def conv_pool_backward(
    inputs: ConvInputs, grad: Tensor, windows: Tensor, wanted: Wanted
) -> Gradients:
    is_dense_embedding = wanted.table == "dense" and inputs.ids is not None
    mapping = pages.recycled(inputs.table) if is_dense_embedding else None
    flags = [*wanted.weights, wanted.biases]
    options = (wanted.padding_idx, _TABLE_FORMS[wanted.table], mapping, flags)
    table, rows, weights, biases = call("conv_pool_backward", grad, windows, *inputs, *options)
    if not all(wanted.weights):
        weights = [w if asked else None for w, asked in zip(weights, wanted.weights, strict=True)]
    return Gradients(table, rows, weights, biases)


@dataclass(frozen=True)
class _Tabulated:
    rows: int
    tensors: tuple[Tensor | None, ...]
    relu: bool = True
    narrow_panel: Tensor | None = None  # the filters, if the matrix units make the projections

    @property
    def nbytes(self) -> int:
        held = (*self.tensors, self.narrow_panel)
        return sum(tensor.nbytes for tensor in held if tensor is not None)

    def __call__(self, ids: Tensor, lengths: Tensor | None) -> Tensor:
        return call("frozen_forward", ids, lengths, *self.tensors, self.relu, self.narrow_panel)


def tabulate(network: Network, order: Tensor, memory_budget: int, dtype: torch.dtype) -> _Tabulated:
    table, weights, biases, padding, class_weight, class_bias, relu = network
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
    # Then products in bfloat16 round nothing that the table would not round anyway.
    if dtype == torch.bfloat16 and all(map(_is_exact_in_bfloat16, (*weights, table))):
        table = table.bfloat16()
    parameters = (table, weights, biases, class_weight, class_bias)
    packed, narrow_panel = call("frozen_tabulate", sizes, ids[None], *parameters, projections)
    filters = None
    if len(ids) == len(table):
        table = table.new_empty(len(table), 0)  # only its length is still needed
    elif dtype == torch.float32:  # a bypass would not round as a half-precision table does
        rows = [weight if weight.dim() == 4 else weight.transpose(1, 2) for weight in weights]
        filters = torch.cat([t.flatten() for pair in zip(rows, biases, strict=True) for t in pair])
    tensors = (sizes, table, row_of, projections, packed, filters)
    return _Tabulated(len(ids), tensors, relu, narrow_panel)


def _is_exact_in_bfloat16(values: Tensor) -> bool:
    return torch.equal(values, values.bfloat16().float())


def lrn_forward(x: Tensor, options: LrnOptions) -> Tensor:
    return call("lrn_forward", x, *options)


def lrn_backward(grad: Tensor, x: Tensor, options: LrnOptions) -> Tensor:
    return call("lrn_backward", grad, x, *options)


def adam_rows(
    tables: AdamTables, rows: Tensor, values: Tensor, history: RowHistory, step: StepConstants
) -> None:
    call("adam_rows", *tables, rows, values, *history, step)


class _Characters:
    def look_up(self, ids: Tensor, table: Tensor) -> Tensor:
        return call("char_lookup_forward", ids, table)

    def look_up_gradient(self, grad: Tensor, ids: Tensor, symbols: int) -> Tensor:
        return call("char_lookup_backward", grad, ids, symbols).sum(0)

    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        return call("char_conv_forward", x, weight, bias, dtype)

    def input_gradient(self, grad: Tensor, x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return call("char_conv_input_gradient", grad, x, weight, dtype)

    def weight_gradient(
        self, grad: Tensor, x: Tensor, weight: Tensor, dtype: torch.dtype
    ) -> Tensor:
        return call("char_conv_weight_gradient", grad, x, weight, dtype)


characters = _Characters()
