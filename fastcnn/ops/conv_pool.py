"""Lookup + convolutions + ReLU + global max-pool. Arguments are as in `backends.interface`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastcnn import backends
from fastcnn.ops.registry import eager_apply, is_traced, refuse_second_derivatives, register


def _forward_fake(
    backend: str,
    ids: Tensor | None,
    table: Tensor,
    static_table: Tensor | None,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    lengths: Tensor | None,
    padding: Sequence[int],
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    shape = ((table if ids is None else ids).shape[0], sum(w.shape[0] for w in weights))
    return table.new_empty(shape, dtype=dtype), table.new_empty(shape, dtype=torch.int32)


def _forward(
    backend: str,
    ids: Tensor | None,
    table: Tensor,
    static_table: Tensor | None,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    lengths: Tensor | None,
    padding: Sequence[int],
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    if (table if ids is None else ids).shape[0] == 0:
        return _forward_fake(backend, ids, table, None, weights, biases, None, padding, dtype)
    return backends.get(backend).conv_pool_forward(
        None if ids is None else ids.contiguous(),
        table.contiguous(),
        None if static_table is None else static_table.contiguous(),
        [weight.contiguous() for weight in weights],
        [bias.contiguous() for bias in biases],
        None if lengths is None else lengths.contiguous(),
        padding,
        dtype,
    )


def _zero_gradients(row_count: Any, *arguments: Any) -> list[Tensor]:
    grad, _, _, table, _, weights, _, _, table_grad, weight_grads, bias_grads = arguments
    grads = []
    if table_grad == "dense":
        grads = [table.new_zeros(table.shape)]
    elif table_grad == "sparse":
        rows = table.new_zeros(row_count, dtype=torch.int64)
        grads = [rows, table.new_zeros(row_count, table.shape[1])]
    grads += [w.new_zeros(w.shape) for w, asked in zip(weights, weight_grads, strict=True) if asked]
    return [*grads, weights[0].new_zeros(grad.shape[1])] if bias_grads else grads


def _backward_fake(backend: str, *arguments: Any) -> list[Tensor]:
    sparse = arguments[-3] == "sparse"
    return _zero_gradients(torch.library.get_ctx().new_dynamic_size() if sparse else 0, *arguments)


def _backward(backend: str, *arguments: Any) -> list[Tensor]:
    grad, windows, ids, table, static_table, weights, *options = arguments
    if grad.shape[0] == 0:
        return _zero_gradients(0, *arguments)
    return backends.get(backend).conv_pool_backward(
        grad.contiguous(),
        windows.contiguous(),
        None if ids is None else ids.contiguous(),
        table.contiguous(),
        None if static_table is None else static_table.contiguous(),
        [weight.contiguous() for weight in weights],
        *options,
    )


forward_op = register(
    "conv_pool_forward(str backend, Tensor? ids, Tensor table, Tensor? static_table, "
    "Tensor[] weights, Tensor[] biases, Tensor? lengths, int[] padding, ScalarType dtype) "
    "-> (Tensor, Tensor)",
    _forward,
    _forward_fake,
)
backward_op = register(
    "conv_pool_backward(str backend, Tensor grad, Tensor windows, Tensor? ids, Tensor table, "
    "Tensor? static_table, Tensor[] weights, int[] padding, int padding_idx, str table_grad, "
    "bool[] weight_grads, bool bias_grads) -> Tensor[]",
    _backward,
    _backward_fake,
)


def sparse_rows(rows: Tensor, values: Tensor, shape: Sequence[int], **options: bool) -> Tensor:
    """A table's sparse gradient, unchecked. `sparse_coo_tensor` warns of that even when told to."""
    return torch.ops.aten._sparse_coo_tensor_unsafe.default(rows[None], values, shape, **options)


def forward(backend: str, ids: Tensor | None, table: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return (forward_op if is_traced(table) else _forward)(backend, ids, table, *rest)


class ConvPool(torch.autograd.Function):
    """Saves the winning windows, and neither the embedded text nor the feature maps."""

    @staticmethod
    def forward(
        ctx: Any,
        options: tuple[str, list[int], torch.dtype, int, bool],
        ids: Tensor | None,
        lengths: Tensor | None,
        static_table: Tensor | None,
        table: Tensor,
        *parameters: Tensor,
    ) -> tuple[Tensor, Tensor]:
        backend, padding, dtype, _, _ = ctx.options = options
        widths = len(padding) // 2
        weights, biases = list(parameters[:widths]), list(parameters[widths:])
        features, windows = forward(
            backend, ids, table, static_table, weights, biases, lengths, padding, dtype
        )
        ctx.save_for_backward(windows, ids, table, static_table, *weights)
        ctx.mark_non_differentiable(windows)
        ctx.set_materialize_grads(False)
        return features, windows

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        backend, padding, _dtype, padding_idx, sparse = ctx.options
        windows, ids, table, static_table, *weights = ctx.saved_tensors
        needs, end = ctx.needs_input_grad, 5 + len(weights)
        need_weights, need_biases = list(needs[5:end]), any(needs[end:])
        table_grad = "none" if not needs[4] else "sparse" if sparse else "dense"
        inputs = (grad, windows, ids, table, static_table, weights, padding, padding_idx)
        run = backward_op if is_traced(grad) else _backward
        grads: list[Any] = run(backend, *inputs, table_grad, need_weights, need_biases)

        if table_grad == "sparse":
            grads = [sparse_rows(grads[0], grads[1], table.shape), *grads[2:]]
        if need_biases and len(weights) > 1:
            sizes = [weight.shape[0] for weight in weights]
            grads = [*grads[:-1], *grads[-1].split_with_sizes(sizes)]
        if len(grads) < len(needs) - 4:  # some tensors are frozen
            computed = iter(grads)
            asked = (*needs[4:end], *[need_biases] * (len(needs) - end))
            grads = [next(computed) if need else None for need in asked]
        return None, None, None, None, *grads


_apply_eagerly = eager_apply(ConvPool)


def differentiable(options: tuple[Any, ...], *tensors: Tensor | None) -> tuple[Tensor, Tensor]:
    return (ConvPool.apply if torch.compiler.is_compiling() else _apply_eagerly)(options, *tensors)
