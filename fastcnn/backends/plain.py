"""The primitives of `interface` in PyTorch's own operators.

New GPU kernels are checked against them, and they take over a call that no kernel can finish. A
backward pass here starts from the forward pass of any backend, which autograd could not, and can
itself be differentiated.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv1d_input, conv1d_weight

from fastcnn.arguments import checks
from fastcnn.backends.records import ConvInputs, Gradients, LrnOptions, Network, Wanted
from fastcnn.backends.support.adam import adam_rows as adam_rows
from fastcnn.backends.support.row_sums import sum_rows
from fastcnn.reference import functional as reference

characters = None


def why_not(device_type: str, dtype: torch.dtype) -> None:
    """It runs anywhere."""


def _vectors(inputs: ConvInputs, padding_idx: int = -1) -> Tensor:
    ids, table, static_table, _, _ = inputs
    untrained = None if padding_idx < 0 else padding_idx
    return table if ids is None else reference.embed(ids, table, static_table, untrained, False)


def conv_pool_forward(
    inputs: ConvInputs,
    biases: Sequence[Tensor],
    lengths: Tensor | None,
    dtype: torch.dtype,
    relu: bool,
) -> tuple[Tensor, Tensor]:
    checks.values(inputs.ids, inputs.table.shape[0], lengths)
    x = _vectors(inputs).to(dtype)
    filters = [w.to(dtype) for w in inputs.weights], [bias.to(dtype) for bias in biases] or None
    features, windows = reference.pool_with_sides(x, *filters, lengths, inputs.padding, relu)
    return features.contiguous(), windows.contiguous()


def conv_pool_backward(
    inputs: ConvInputs, grad: Tensor, windows: Tensor, wanted: Wanted
) -> Gradients:
    ids, table, _, weights, padding = inputs
    x = _vectors(inputs, wanted.padding_idx).to(grad.dtype)
    x_grad = table.new_zeros(x.shape)
    flowing = grad.masked_fill(windows < 0, 0)
    counts = [len(weight) for weight in weights]
    parts = zip(flowing.split(counts, 1), windows.clamp(min=0).long().split(counts, 1), strict=True)
    weight_grads: list[Tensor | None] = [None] * len(weights)
    for index, (weight, (values, places)) in enumerate(zip(weights, parts, strict=True)):
        left, right = padding[2 * index : 2 * index + 2]
        text, kernel = reference.conv1d_operands(x, weight.to(grad.dtype), left, right)
        maps = values.new_zeros(*values.shape, text.shape[2] - kernel.shape[2] + 1)
        maps.scatter_(2, places[..., None], values[..., None])
        if wanted.table != "none":
            x_grad += conv1d_input(text.shape, kernel, maps).mT[:, left:][:, : x.shape[1]]
        if wanted.weights[index]:
            found = conv1d_weight(text, kernel.shape, maps)
            found = found if weight.dim() == 3 else found.mT[:, None]
            weight_grads[index] = weight.new_empty(weight.shape).copy_(found)
    bias_grad = flowing.sum(0, dtype=weights[0].dtype) if wanted.biases else None
    if wanted.table == "none" or ids is None:
        return Gradients(None if wanted.table == "none" else x_grad, None, weight_grads, bias_grad)
    rows = ids.flatten().clone()
    values = x_grad.flatten(0, 1).masked_fill_(rows[:, None] == wanted.padding_idx, 0)
    if wanted.table == "sparse":
        return Gradients(values, rows, weight_grads, bias_grad)
    return Gradients(sum_rows(rows, values, len(table)), None, weight_grads, bias_grad)


def tabulate(network: Network, order: Tensor, memory_budget: int, dtype: torch.dtype) -> None:
    """A frozen model is served by the forward pass instead."""


def lrn(grad: Tensor | None, x: Tensor, options: LrnOptions) -> Tensor:
    """The output or, given `grad`, the gradient for `x`."""
    return lrn_forward(x, options) if grad is None else lrn_backward(grad, x, options)


def lrn_forward(x: Tensor, options: LrnOptions) -> Tensor:
    channels_last, pool, size, alpha, beta, k = options
    x = x.mT if channels_last else x
    if pool:
        y = reference.relu_pool_lrn(x, pool, size, alpha, beta, k)
    else:
        y = reference.local_response_norm(x, size, alpha, beta, k)
    return (y.mT if channels_last else y).contiguous()


def lrn_backward(grad: Tensor, x: Tensor, options: LrnOptions) -> Tensor:
    channels_last, pool, size, alpha, beta, k = options
    dtype = torch.promote_types(x.dtype, torch.float32)
    flowing, source = ((t.mT if channels_last else t).to(dtype) for t in (grad, x))
    values = source
    if pool:
        values, places = F.max_pool1d(source.relu(), pool, return_indices=True)
    if size:
        before, after = options.reach(values.shape[1])

        def window_sums(terms: Tensor, *reach: int) -> Tensor:
            return F.pad(terms, (0, 0, *reach)).unfold(1, before + after + 1, 1).sum(-1)

        base = window_sums(values * values, before, after) * (alpha / size) + k
        direct = flowing / base.pow(beta)
        shares = window_sums(direct * values / base, after, before)
        flowing = direct.addcmul(values, shares, value=-2 * alpha / size * beta)
    if pool:
        flowing = torch.zeros_like(source).scatter_(2, places, flowing.masked_fill(values <= 0, 0))
    return (flowing.mT if channels_last else flowing).to(x.dtype).contiguous()
