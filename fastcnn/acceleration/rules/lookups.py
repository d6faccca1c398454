"""Lookups, and what leaves their result a text of known ids."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fastcnn.acceleration.descriptions import Lookup, Obstacle, Shape, Site, Text
from fastcnn.acceleration.rules.table import RULES, Func, needs_values, refuse_while_capturing, rule
from fastcnn.arguments.checks import FLOAT_DTYPES


@lru_cache(maxsize=4096)
def row_major(shape: Shape) -> Shape:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size
    return tuple(reversed(strides))


def embedding(
    func: Func,
    ids: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Text:
    if max_norm is not None:
        raise Obstacle(f"it has max_norm={max_norm}")
    if scale_grad_by_freq:
        raise Obstacle("it has scale_grad_by_freq=True")
    if not (
        isinstance(ids, Tensor)
        and isinstance(weight, Tensor)
        and ids.dtype in (torch.int64, torch.int32)
        and ids.dim() > 0
        and ids.numel() > 0
        and weight.dim() == 2
        and weight.numel() > 0
        and weight.dtype in FLOAT_DTYPES
        and weight.device == ids.device
        and -weight.shape[0] <= (padding_idx or 0) < weight.shape[0]
    ):
        raise Obstacle("it is not a lookup of some ids in a table of floats")
    width = weight.shape[1]
    shape, sites = (*ids.shape, width), frozenset([Site.of("lookup", weight)])
    lookup = Lookup(weight, padding_idx, sparse, weight.requires_grad and torch.is_grad_enabled())
    layout: Any = (row_major(shape), 0, ids, ((lookup,),), width, (0, 0), {})
    return Text(shape, weight.dtype, weight.device, sites, *layout)


RULES[torch.nn.functional.embedding] = embedding  # torch.embedding takes other arguments


@rule("detach data")
def detach(func: Func, x: Any) -> Text:
    if type(x) is not Text:
        raise needs_values(func)
    channels = tuple(tuple(one._replace(trained=False) for one in sum_) for sum_ in x.channels)
    return x._replace(channels=channels, memo={})


@rule("pad")
def pad(func: Func, x: Any, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Text:
    """Zero vectors around each row of ids."""
    if type(x) is not Text or len(pad) % 2 or len(pad) > 2 * len(x.shape):
        raise needs_values(func)
    padded = [at for at in range(0, len(pad), 2) if pad[at] or pad[at + 1]]
    if not padded:
        return x._replace()
    dim, (left, right) = len(x.shape) - 1 - padded[0] // 2, map(int, pad[padded[0] :][:2])
    length = x.ids.shape[-1] + sum(x.margins)
    if mode != "constant" or value or len(padded) > 1 or min(left, right) < 0:
        raise needs_values(func)
    if x.shape[dim] != length or x.strides[dim] != x.width:
        raise needs_values(func)

    def moved(step: int) -> int:
        return step + step // (length * x.width) * (left + right) * x.width

    strides = [moved(stride) for stride in x.strides]
    strides[dim] = x.width
    return x._replace(
        shape=(*x.shape[:dim], length + left + right, *x.shape[dim + 1 :]),
        strides=tuple(strides),
        offset=moved(x.offset),
        margins=(x.margins[0] + left, x.margins[1] + right),
    )


def _check_same_ids(func: Func, texts: Sequence[Any]) -> None:
    first = texts[0]
    for text in texts:
        if type(text) is not Text or text.ids is not first.ids:
            raise needs_values(func)
        if (text.dtype, text.margins) != (first.dtype, first.margins):
            raise needs_values(func)
    refuse_while_capturing(first.device)  # `fusion` will look for the distinct ids


def add_texts(func: Func, a: Any, b: Any) -> Text:
    _check_same_ids(func, (a, b))
    layouts = [(text.shape, text.strides, text.offset, text.width) for text in (a, b)]
    if layouts[0] != layouts[1] or len(a.channels) > 1 or len(b.channels) > 1:
        raise needs_values(func)
    return a._replace(channels=(a.channels[0] + b.channels[0],), sites=a.sites | b.sites, memo={})


def join_texts(func: Func, texts: Sequence[Any], dim: int) -> Text:
    """Several tables' vectors for the same ids: end to end, or as channels of a new dimension."""
    _check_same_ids(func, texts)
    first, width = texts[0], sum(text.width for text in texts)
    stacked = first.shape[dim] == 1
    vector_dim = _vector_dim(func, first)
    if not stacked and dim != vector_dim:
        raise needs_values(func)

    def in_tokens(text: Text) -> Any:
        if text.offset % text.width or len(text.shape) != len(first.shape):
            raise needs_values(func)
        if text.shape[vector_dim] != text.width or text.strides[vector_dim] != 1:
            raise needs_values(func)
        pairs = enumerate(zip(text.shape, text.strides, strict=True))
        steps = [
            (n, stride // text.width * (n > 1)) for at, (n, stride) in pairs if at != vector_dim
        ]
        return steps, text.offset // text.width, text.width * stacked

    if any(in_tokens(text) != in_tokens(first) for text in texts):
        raise needs_values(func)
    shape = list(first.shape)
    strides = [stride // first.width * width for stride in first.strides]
    strides[vector_dim] = 1
    shape[dim], strides[dim] = (len(texts), first.width) if stacked else (width, 1)
    return first._replace(
        shape=tuple(shape),
        sites=frozenset().union(*(text.sites for text in texts)),
        strides=tuple(strides),
        offset=first.offset // first.width * width,
        channels=tuple(channel for text in texts for channel in text.channels),
        width=width,
        memo={},
    )


def _vector_dim(func: Func, text: Text) -> int:
    for dim, (size, stride) in enumerate(zip(text.shape, text.strides, strict=True)):
        if size == text.width > 1 and stride == 1:
            return dim
    raise needs_values(func)
