"""Sums and products: with a number, with one for each filter, or with a mask."""

import math
from typing import Any

import torch
from torch import Tensor

from fastcnn.acceleration.descriptions import Scores, Text
from fastcnn.acceleration.rules import masks
from fastcnn.acceleration.rules.lookups import add_texts
from fastcnn.acceleration.rules.monotone import followed_by, widened
from fastcnn.acceleration.rules.table import Func, needs_values, rule


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _promoted(func: Func, x: Any, other: Any) -> Scores:
    """The scores in the type of the result, which under autocast a mask often widens."""
    masks.broadcast_sizes(func, x, other)
    if (dtype := masks.result_dtype(x, other)) == x.dtype:
        return x
    if func.__name__.endswith("_"):
        raise needs_values(func)
    return widened(func, x, dtype)


def _per_filter(func: Func, x: Scores, other: Tensor) -> Tensor | None:
    """`other` as [filters], or None if it differs between texts or windows."""
    sizes = masks.broadcast_sizes(func, x, other)
    if any(size > 1 for dim, size in enumerate(sizes) if dim != x.filter_dim):
        return None
    if len(x.branches) > 1:
        raise needs_values(func)
    return other.reshape(-1).to(x.dtype)


@rule("add add_")
def add(func: Func, x: Any, other: Any) -> Text | Scores:
    if type(x) is Text:
        if func.__name__.endswith("_"):
            raise needs_values(func)
        return add_texts(func, x, other)
    if isinstance(x, Tensor) and not func.__name__.endswith("_"):
        x, other = other, x
    if type(x) is Scores and _is_number(other):
        return followed_by(x, lambda y: y + other)
    x = _promoted(func, x, other)
    if (bias := _per_filter(func, x, other)) is not None:
        return followed_by(x, lambda y: y + bias)
    return masks.added(x, other)


@rule("sub sub_")
def subtract(func: Func, x: Any, other: Any) -> Text | Scores:
    negatable = isinstance(other, Tensor) and other.dtype.is_signed
    if type(x) is not Scores or not (negatable or _is_number(other)):
        raise needs_values(func)
    return add(func, x, -other)


@rule("mul mul_")
def multiply(func: Func, x: Any, other: Any) -> Scores:
    if isinstance(x, Tensor) and not func.__name__.endswith("_"):
        x, other = other, x
    if type(x) is Scores and _is_number(other) and other > 0:
        return followed_by(x, lambda y: y * other)
    x = _promoted(func, x, other)
    if (scale := _per_filter(func, x, other)) is not None:
        return followed_by(x, lambda y: y * scale, scale.expand(x.filters))
    return masks.multiplied(x, other)


@rule("div div_ true_divide")
def divide(func: Func, x: Any, other: Any) -> Scores:
    if type(x) is not Scores or not _is_number(other) or other <= 0:
        raise needs_values(func)
    return followed_by(x, lambda y: torch.div(y, other))
