"""The primitives of `interface` in PyTorch's own operators.

New GPU kernels are checked against them, and they take over a call that no kernel can finish. A
backward pass here starts from the forward pass of any backend, which autograd could not.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv1d_input, conv1d_weight

from fastcnn.arguments import checks
from fastcnn.backends.adam import adam_rows as adam_rows
from fastcnn.backends.row_sums import sum_rows
from fastcnn.reference import functional as reference


def why_not(device_type: str, dtype: torch.dtype) -> None:
    """It runs anywhere."""


def _vectors(ids: Tensor | None, table: Tensor, static_table: Tensor | None) -> Tensor:
    return table if ids is None else reference.embed(ids, table, static_table, None, False)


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
    checks.values(ids, table.shape[0], lengths)
    x = _vectors(ids, table, static_table).to(dtype)
    filters = [w.to(dtype) for w in weights], [bias.to(dtype) for bias in biases] or None
    features, windows = reference.pool_with_sides(x, *filters, lengths, padding)
    return features.contiguous(), windows.contiguous()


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
    x = _vectors(ids, table, static_table).to(grad.dtype)
    x_grad = table.new_zeros(x.shape)
    flowing = grad.masked_fill(windows < 0, 0)
    counts = [len(weight) for weight in weights]
    parts = zip(flowing.split(counts, 1), windows.clamp(min=0).long().split(counts, 1), strict=True)
    grads = []
    for index, (weight, (values, places)) in enumerate(zip(weights, parts, strict=True)):
        left, right = padding[2 * index : 2 * index + 2]
        text, kernel = reference.conv1d_operands(x, weight.to(grad.dtype), left, right)
        maps = values.new_zeros(*values.shape, text.shape[2] - kernel.shape[2] + 1)
        maps.scatter_(2, places[..., None], values[..., None])
        if table_grad != "none":
            x_grad += conv1d_input(text.shape, kernel, maps).mT[:, left:][:, : x.shape[1]]
        if weight_grads[index]:
            found = conv1d_weight(text, kernel.shape, maps)
            found = found if weight.dim() == 3 else found.mT[:, None]
            grads.append(weight.new_empty(weight.shape).copy_(found))
    if bias_grads:
        grads.append(flowing.sum(0, dtype=weights[0].dtype))
    if table_grad == "none":
        return grads
    if ids is None:
        return [x_grad, *grads]
    rows = ids.flatten().clone()
    values = x_grad.flatten(0, 1).masked_fill_(rows[:, None] == padding_idx, 0)
    if table_grad == "sparse":
        return [rows, values, *grads]
    return [sum_rows(rows, values, len(table)), *grads]


def tabulate(*_: Any) -> None:
    """A frozen model is served by the forward pass instead."""


def lrn_reach(size: int, channels: int) -> tuple[int, int]:
    """How many channels a window can hold before and after its own."""
    return (min(size // 2, channels - 1), min((size - 1) // 2, channels - 1)) if size else (0, 0)


def lrn(grad: Tensor | None, x: Tensor, *options: Any) -> Tensor:
    """The output or, given `grad`, the gradient for `x`."""
    return lrn_forward(x, *options) if grad is None else lrn_backward(grad, x, *options)


def lrn_forward(x: Tensor, channels_last: bool, pool: int, *constants: Any) -> Tensor:
    x = x.mT if channels_last else x
    if pool:
        y = reference.relu_pool_lrn(x, pool, *constants)
    else:
        y = reference.local_response_norm(x, *constants)
    return (y.mT if channels_last else y).contiguous()


def lrn_backward(
    grad: Tensor,
    x: Tensor,
    channels_last: bool,
    pool: int,
    size: int,
    alpha: float,
    beta: float,
    k: float,
) -> Tensor:
    dtype = torch.promote_types(x.dtype, torch.float32)
    flowing, source = ((t.mT if channels_last else t).to(dtype) for t in (grad, x))
    values = source
    if pool:
        values, places = F.max_pool1d(source.relu(), pool, return_indices=True)
    if size:
        before, after = lrn_reach(size, values.shape[1])

        def window_sums(terms: Tensor, *reach: int) -> Tensor:
            return F.pad(terms, (0, 0, *reach)).unfold(1, before + after + 1, 1).sum(-1)

        base = window_sums(values * values, before, after).mul_(alpha / size).add_(k)
        direct = flowing / base.pow(beta)
        shares = window_sums(direct * values / base, after, before)
        flowing = direct.addcmul_(values, shares, value=-2 * alpha / size * beta)
    if pool:
        flowing = torch.zeros_like(source).scatter_(2, places, flowing.masked_fill(values <= 0, 0))
    return (flowing.mT if channels_last else flowing).to(x.dtype).contiguous()
