"""Lookup + convolutions + global max + optional ReLU. Arguments are as in `backends.interface`.

A registered operator takes no records, so those of a traced call are taken apart and put together
again. An eager call goes straight to the backend.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastcnn import backends
from fastcnn.backends.records import ConvInputs, Gradients, TableGradient, Wanted
from fastcnn.ops.registry import backward_backend, eager_apply, is_traced, register
from fastcnn.torch_private import sparse_rows

_INPUTS = "Tensor? ids, Tensor table, Tensor? static_table, Tensor[] weights, int[] padding"


def _empty_outputs(inputs: ConvInputs, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    shape = (inputs.sizes()[0], sum(weight.shape[0] for weight in inputs.weights))
    table = inputs.table
    return table.new_empty(shape, dtype=dtype), table.new_empty(shape, dtype=torch.int32)


def _forward(
    backend: str,
    inputs: ConvInputs,
    biases: Sequence[Tensor],
    lengths: Tensor | None,
    dtype: torch.dtype,
    relu: bool,
) -> tuple[Tensor, Tensor]:
    if (inputs.table if inputs.ids is None else inputs.ids).shape[0] == 0:
        return _empty_outputs(inputs, dtype)
    return backends.get(backend).conv_pool_forward(
        inputs.contiguous(),
        [bias.contiguous() for bias in biases],
        None if lengths is None else lengths.contiguous(),
        dtype,
        relu,
    )


def _zero_gradients(inputs: ConvInputs, wanted: Wanted, sparse_count: int = 0) -> Gradients:
    table, weights, table_grad, rows = inputs.table, inputs.weights, None, None
    if wanted.table == "dense":
        table_grad = table.new_zeros(table.shape)
    elif wanted.table == "sparse":
        table_grad = table.new_zeros(sparse_count, table.shape[1])
        rows = table.new_zeros(sparse_count, dtype=torch.int64)
    pairs = zip(weights, wanted.weights, strict=True)
    weight_grads = [weight.new_zeros(weight.shape) if asked else None for weight, asked in pairs]
    features = sum(weight.shape[0] for weight in weights)
    bias_grad = weights[0].new_zeros(features) if wanted.biases else None
    return Gradients(table_grad, rows, weight_grads, bias_grad)


def _backward(
    backend: str, inputs: ConvInputs, grad: Tensor, windows: Tensor, wanted: Wanted
) -> Gradients:
    if grad.shape[0] == 0:
        return _zero_gradients(inputs, wanted)
    return backends.get(backend).conv_pool_backward(
        inputs.contiguous(), grad.contiguous(), windows.contiguous(), wanted
    )


def _forward_fake(
    backend: str,
    inputs: ConvInputs,
    biases: Sequence[Tensor],
    lengths: Tensor | None,
    dtype: torch.dtype,
    relu: bool,
) -> tuple[Tensor, Tensor]:
    return _empty_outputs(inputs, dtype)


def _backward_fake(
    backend: str, inputs: ConvInputs, grad: Tensor, windows: Tensor, wanted: Wanted
) -> Gradients:
    count: Any = torch.library.get_ctx().new_dynamic_size() if wanted.table == "sparse" else 0
    return _zero_gradients(inputs, wanted, count)


def _as_forward_operator(run: Callable[..., tuple[Tensor, Tensor]]) -> Callable[..., Any]:
    def operator(
        backend: str,
        biases: list[Tensor],
        lengths: Tensor | None,
        dtype: torch.dtype,
        relu: bool,
        *inputs: Any,
    ) -> tuple[Tensor, Tensor]:
        return run(backend, ConvInputs(*inputs), biases, lengths, dtype, relu)

    return operator


def _as_backward_operator(run: Callable[..., Gradients]) -> Callable[..., Any]:
    def operator(
        backend: str,
        grad: Tensor,
        windows: Tensor,
        table_grad: TableGradient,
        padding_idx: int,
        weight_grads: list[bool],
        bias_grads: bool,
        *inputs: Any,
    ) -> list[Tensor]:
        wanted = Wanted(table_grad, padding_idx, tuple(weight_grads), bias_grads)
        found = run(backend, ConvInputs(*inputs), grad, windows, wanted)
        parts = (found.table, found.rows, found.biases, *found.weights)
        return [grad.new_empty(0) if part is None else part for part in parts]  # it can't give None

    return operator


forward_op = register(
    "conv_pool_forward(str backend, Tensor[] biases, Tensor? lengths, ScalarType dtype, "
    f"bool relu, {_INPUTS}) -> (Tensor, Tensor)",
    _as_forward_operator(_forward),
    _as_forward_operator(_forward_fake),
)
backward_op = register(
    "conv_pool_backward(str backend, Tensor grad, Tensor windows, str table_grad, int padding_idx, "
    f"bool[] weight_grads, bool bias_grads, {_INPUTS}) -> Tensor[]",
    _as_backward_operator(_backward),
    _as_backward_operator(_backward_fake),
)


def forward(
    backend: str,
    inputs: ConvInputs,
    biases: Sequence[Tensor],
    lengths: Tensor | None,
    dtype: torch.dtype,
    relu: bool,
) -> tuple[Tensor, Tensor]:
    if is_traced(inputs.table):
        return forward_op(backend, biases, lengths, dtype, relu, *inputs)
    return _forward(backend, inputs, biases, lengths, dtype, relu)


def _traced_backward(
    backend: str, inputs: ConvInputs, grad: Tensor, windows: Tensor, wanted: Wanted
) -> Gradients:
    table, rows, biases, *weights = backward_op(backend, grad, windows, *wanted, *inputs)
    return Gradients(
        None if wanted.table == "none" else table,
        rows if wanted.table == "sparse" else None,
        [weight if asked else None for weight, asked in zip(weights, wanted.weights, strict=True)],
        biases if wanted.biases else None,
    )


class Options(NamedTuple):
    """The arguments of `ConvPool` that are not tensors."""

    backend: str
    padding: Sequence[int]
    dtype: torch.dtype
    padding_idx: int
    sparse: bool
    relu: bool
    keeps_rows: bool  # copy the rows that were read, so that the table may change before backward


def _rows_read(ids: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Ids that cover the texts, a copy of their rows, and the texts as places in that copy."""
    if ids.is_cpu:
        listed, places = ids.unique(return_inverse=True)
    else:  # finding the distinct ones would wait for the GPU
        listed, places = ids.flatten(), torch.arange(ids.numel(), device=ids.device).view(ids.shape)
    return listed, table.index_select(0, listed), places


def _backward_from_copy(
    run: Callable[[ConvInputs, Wanted], Gradients],
    inputs: ConvInputs,
    wanted: Wanted,
    copied: Sequence[Tensor],
) -> Gradients:
    """Only the filters' gradients depend on the table's values. They come from `_rows_read`."""
    listed, rows, places = copied
    if torch.is_grad_enabled():  # second derivatives flow on to the table
        pad = wanted.padding_idx if wanted.padding_idx >= 0 else None
        live = torch.nn.functional.embedding(
            listed, inputs.table, pad, sparse=wanted.table == "sparse"
        )
        rows = rows + (live - live.detach())
    of_filters = run(
        inputs._replace(ids=places, table=rows), wanted._replace(table="none", padding_idx=-1)
    )
    if wanted.table == "none":
        return of_filters
    of_table = run(inputs, wanted._replace(weights=(False,) * len(wanted.weights), biases=False))
    return of_filters._replace(table=of_table.table, rows=of_table.rows)


class ConvPool(torch.autograd.Function):
    """Saves the winning windows, and neither the embedded text nor the feature maps."""

    @staticmethod
    def forward(
        ctx: Any,
        options: Options,
        ids: Tensor | None,
        lengths: Tensor | None,
        static_table: Tensor | None,
        table: Tensor,
        *parameters: Tensor,
    ) -> tuple[Tensor, Tensor]:
        ctx.options, widths = options, len(options.padding) // 2
        weights, biases = list(parameters[:widths]), list(parameters[widths:])
        inputs = ConvInputs(ids, table, static_table, weights, options.padding)
        features, windows = forward(
            options.backend, inputs, biases, lengths, options.dtype, options.relu
        )
        if options.keeps_rows and ids is not None and ids.numel():
            ctx.table = table  # saving it would forbid edits in place
            ctx.save_for_backward(windows, ids, None, None, *weights, *_rows_read(ids, table))
        else:
            ctx.save_for_backward(windows, ids, table, static_table, *weights)
        ctx.set_materialize_grads(False)
        return features, windows

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        options: Options = ctx.options
        windows, ids, table, static_table, *rest = ctx.saved_tensors
        widths = len(options.padding) // 2
        weights, copied = rest[:widths], rest[widths:]
        table = ctx.table if copied else table
        _, _, _, _, need_table, *needs = ctx.needs_input_grad
        need_weights, need_biases = tuple(needs[:widths]), needs[widths:]
        form: TableGradient = "none" if not need_table else "sparse" if options.sparse else "dense"
        wanted = Wanted(form, options.padding_idx, need_weights, any(need_biases))
        inputs = ConvInputs(ids, table, static_table, weights, options.padding)
        backward = _traced_backward if is_traced(grad) else _backward
        backend = backward_backend(options.backend)
        if copied:
            grads = _backward_from_copy(
                lambda read, asked: backward(backend, read, grad, windows, asked),
                inputs,
                wanted,
                copied,
            )
        else:
            grads = backward(backend, inputs, grad, windows, wanted)

        table_grad = grads.table
        if table_grad is not None and grads.rows is not None:
            table_grad = sparse_rows(grads.rows, table_grad, table.shape)
        bias_grads: Sequence[Tensor | None] = [grads.biases] * len(need_biases)
        if grads.biases is not None and widths > 1:
            bias_grads = grads.biases.split_with_sizes([weight.shape[0] for weight in weights])
        return None, None, None, None, table_grad, *grads.weights, *bias_grads


_apply_eagerly = eager_apply(ConvPool)


def differentiable(options: Options, *tensors: Tensor | None) -> tuple[Tensor, Tensor]:
    """`ConvPool.apply`."""
    return (ConvPool.apply if torch.compiler.is_compiling() else _apply_eagerly)(options, *tensors)
