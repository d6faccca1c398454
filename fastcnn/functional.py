"""The fused operations as functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastcnn import backends
from fastcnn.arguments import checks
from fastcnn.arguments.activations import Activation, activated, check_activation, is_relu
from fastcnn.arguments.padding import Padding, flat_sides
from fastcnn.backends.records import ConvInputs, LrnOptions
from fastcnn.ops.conv_pool import Options, differentiable, forward
from fastcnn.ops.lrn import lrn
from fastcnn.ops.registry import is_traced
from fastcnn.reference import functional as reference

__all__ = ["conv_pool", "embed_conv_pool", "local_response_norm", "relu_pool_lrn"]

_checked_filters: dict[tuple[Any, ...], tuple[list[int], int]] = {}


def embed_conv_pool(
    ids: Tensor,
    table: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None = None,
    *,
    lengths: Tensor | None = None,
    padding: Padding = 0,
    padding_idx: int | None = None,
    sparse: bool = False,
    static_table: Tensor | None = None,
    activation: Activation = "relu",
) -> Tensor:
    """Embedding, one convolution per weight, activation and max over positions: [B, all filters].

    Args:
        ids: int64 or int32 [B, L]. A text shorter than a filter is completed with zero vectors.
            With more leading dimensions, as in [B, words, L], the result has those too.
        table: [V, D].
        weights: each [F, D, k] as in Conv1d, or [F, 1, k, D] as in Conv2d.
        biases: each [F] or None.
        lengths: [B]. Only windows inside the text and its `padding` count, or else the first.
        padding: zero vectors on both sides: a count, "valid" or "same"; or one of those per weight.
        padding_idx: a row that is used as stored but gets no gradient.
        sparse: give `table` a sparse gradient.
        static_table: a frozen second channel [V, D], read by the same filters.
        activation: None, a name such as "tanh", or any elementwise function that never decreases.
    """
    if ids is None:
        raise TypeError("ids must be a tensor, not None")
    options = (lengths, padding, padding_idx, sparse, static_table, activation)
    return conv_pool_windows(ids, table, weights, biases, *options)[0]


def conv_pool(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None = None,
    *,
    lengths: Tensor | None = None,
    padding: Padding = 0,
    activation: Activation = "relu",
) -> Tensor:
    """`embed_conv_pool` for vectors [B, L, D] that are already embedded."""
    return conv_pool_windows(None, x, weights, biases, lengths, padding, activation=activation)[0]


def conv_pool_windows(
    ids: Tensor | None,
    table: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None,
    lengths: Tensor | None,
    padding: Padding,
    padding_idx: int | None = None,
    sparse: bool = False,
    static_table: Tensor | None = None,
    activation: Activation = "relu",
    keeps_rows: bool = False,
) -> tuple[Tensor, Tensor]:
    """The features and each one's window. With no ids, `table` is the float input.

    `keeps_rows` lets a table that has no second channel change before the backward pass.
    """
    check_activation(activation)
    options = (padding, padding_idx, sparse, static_table, is_relu(activation), keeps_rows)
    source, inner = (table, 2) if ids is None else (ids, 1)
    if not isinstance(source, Tensor) or source.dim() <= inner + 1:
        features, windows = _conv_pool(ids, table, weights, biases, lengths, *options)
        return activated(features, activation), windows
    texts, lengths, leading = checks.flat_batch(source, lengths, inner)
    ids, table = (None, texts) if ids is None else (texts, table)
    features, windows = _conv_pool(ids, table, weights, biases, lengths, *options)
    return activated(features, activation).unflatten(0, leading), windows.unflatten(0, leading)


def _conv_pool(
    ids: Tensor | None,
    table: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None,
    lengths: Tensor | None,
    padding: Padding,
    padding_idx: int | None,
    sparse: bool,
    static_table: Tensor | None,
    relu: bool,
    keeps_rows: bool,
) -> tuple[Tensor, Tensor]:
    ids = _check_source(ids, table, static_table, padding_idx)
    device = table.device
    device_type = device.type
    dtype = checks.compute_dtype(device_type, table.dtype)
    weights = list(weights)
    biases = [None] * len(weights) if biases is None else list(biases)
    sides, bias_count = _check_filters(table, weights, biases, padding, dtype)
    if lengths is not None:
        lengths = checks.text_lengths(lengths, (table if ids is None else ids).shape[0], device)

    backend = backends.choose(device_type, dtype)
    if backend == backends.REFERENCE:
        checks.values(ids, table.shape[0], lengths)
        x = table if ids is None else reference.embed(ids, table, static_table, padding_idx, sparse)
        return reference.pool_with_sides(x, weights, biases, lengths, sides, relu)

    all_biases: Any = biases if bias_count == len(weights) else []
    if 0 < bias_count < len(weights):  # the kernels take a bias for every weight, or none at all
        pairs = zip(weights, biases, strict=True)
        all_biases = [w.new_zeros(w.shape[0]) if bias is None else bias for w, bias in pairs]
    if not torch.is_grad_enabled():
        inputs = ConvInputs(ids, table, static_table, weights, sides)
        return forward(backend, inputs, all_biases, lengths, dtype, relu)
    if static_table is not None and static_table.requires_grad:
        raise ValueError("static_table is a frozen channel, but it has requires_grad=True")
    pad_row = -1 if padding_idx is None else padding_idx % table.shape[0]
    options = Options(backend, sides, dtype, pad_row, sparse, relu, keeps_rows)
    return differentiable(options, ids, lengths, static_table, table, *weights, *all_biases)


def _check_filters(
    table: Tensor,
    weights: list[Tensor],
    biases: Sequence[Tensor | None],
    padding: Padding,
    dtype: torch.dtype,
) -> tuple[list[int], int]:
    """Each weight's padding left and right, and how many have a bias.

    A model passes the same shapes in every step, so the answer is remembered.
    """
    kind = None
    if not is_traced(table) and not torch.jit.is_tracing():
        try:
            tensors = [
                t if t is None else (t.shape, t.dtype, t.device) for t in (*weights, *biases)
            ]
            pads = tuple(padding) if isinstance(padding, list) else padding
            kind = (table.shape[-1], table.dtype, table.device, dtype, pads, len(weights), *tensors)
            return _checked_filters[kind]
        except KeyError:
            pass
        except (AttributeError, TypeError):  # the checks below name the fault
            kind = None
    checks.filters(table, weights, biases, dtype)
    answer = flat_sides(padding, weights), sum(bias is not None for bias in biases)
    if kind is not None and weights[0].dtype == table.dtype:  # else it holds only under autocast
        _checked_filters[kind] = answer
    return answer


def _check_source(
    ids: Tensor | None, table: Tensor, static_table: Tensor | None, padding_idx: int | None
) -> Tensor | None:
    if ids is None:
        checks.floats("x", table)
        if table.dim() != 3:
            raise ValueError(f"x must be [batch, length, dim], not {list(table.shape)}")
    else:
        checks.floats("table", table)
        if table.dim() != 2:
            raise ValueError(f"table must be [rows, dim], not {list(table.shape)}")
        ids = checks.integers("ids", ids, 2, table.device)
    if padding_idx is not None and not -table.shape[0] <= padding_idx < table.shape[0]:
        raise IndexError(f"padding_idx {padding_idx} is outside the table's {table.shape[0]} rows")
    if static_table is not None:
        checks.second_table(static_table, table)
    return ids


def local_response_norm(
    x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """As `torch.nn.functional.local_response_norm`. A channels-last input is not copied."""
    if isinstance(x, torch.fx.Proxy):  # recorded as one call, as PyTorch's function is
        arguments = (x, size, alpha, beta, k)
        return x.tracer.create_proxy("call_function", local_response_norm, arguments, {})
    checks.lrn_arguments(x, size, smallest_size=1)
    backend = backends.choose(x.device.type, x.dtype)
    if backend == backends.REFERENCE:
        return reference.local_response_norm(x, size, alpha, beta, k)
    constants = (0, size, float(alpha), float(beta), float(k))
    if x.is_contiguous() or x.stride(1) != 1:
        y = lrn(x.flatten(2), backend, LrnOptions(False, *constants))
        return y.view(x.shape) if x.dim() > 3 else y
    moved = x.movedim(1, -1)
    y = lrn(moved.flatten(1, -2), backend, LrnOptions(True, *constants))
    return y.view(moved.shape).movedim(-1, 1)


def relu_pool_lrn(
    x: Tensor, pool: int, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """ReLU, `max_pool1d(pool)` and `local_response_norm` of [B, C, L] in one pass.

    `pool=1` leaves the pooling out, and `size=0` the normalisation. The result is channels-last,
    and an input that is not is copied first.
    """
    checks.lrn_arguments(x, size, smallest_size=0)
    if x.dim() != 3 or not 1 <= pool <= x.shape[2]:
        raise ValueError(f"pool={pool} does not fit [batch, channels, length] = {list(x.shape)}")
    backend = backends.choose(x.device.type, x.dtype)
    if backend == backends.REFERENCE:
        return reference.relu_pool_lrn(x, pool, size, alpha, beta, k)
    options = LrnOptions(True, pool, size, float(alpha), float(beta), float(k))
    return lrn(x.transpose(1, 2), backend, options).transpose(1, 2)
