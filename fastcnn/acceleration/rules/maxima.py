"""The ways to write a max over all windows."""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fastcnn.acceleration.descriptions import (
    Branch,
    Obstacle,
    Pooled,
    Positions,
    Scores,
    Shape,
    Tokens,
)
from fastcnn.acceleration.fusion import distinct_vectors
from fastcnn.acceleration.rules.table import (
    Func,
    checked_dim,
    name_of,
    needs_values,
    per_dim,
    refuse_while_capturing,
    rule,
)

_HASHABLE = frozenset([int, tuple])


def _pooled(func: Func, x: Any, dims: Shape, keepdim: bool) -> Pooled:
    if type(x) is not Scores:
        raise needs_values(func)
    if (shape := _reduced(x.shape, x.window_dim, dims, keepdim)) is None:
        raise Obstacle(f"{name_of(func)} is not over its windows alone")
    return Pooled(shape, x.dtype, x.device, x.sites, x)


@lru_cache(maxsize=4096)
def _reduced(shape: Shape, window_dim: int | None, dims: Shape, keepdim: bool) -> Shape | None:
    if [dim for dim in dims if shape[dim] > 1] != ([] if window_dim is None else [window_dim]):
        return None
    kept = [dim for dim in range(len(shape)) if keepdim or dim not in dims]
    return tuple(1 if dim in dims else shape[dim] for dim in kept)


def _with_positions(pooled: Pooled) -> Any:
    return pooled, Positions(pooled.shape, torch.int64, pooled.device, pooled.sites)


@rule("max")
def max_(func: Func, x: Any, dim: int, keepdim: bool = False) -> Any:
    pooled = _pooled(func, x, (checked_dim(dim, len(x.shape)),), keepdim)
    return torch.return_types.max(_with_positions(pooled))


@rule("amax")
def amax(func: Func, x: Any, dim: Any, keepdim: bool = False) -> Pooled:
    dims = dim if isinstance(dim, (tuple, list)) and dim else [dim]
    pooled = _pooled(func, x, tuple(checked_dim(dim, len(x.shape)) for dim in dims), keepdim)
    _check_ties_are_harmless(func, x)
    return pooled


@rule("topk")
def topk(
    func: Func, x: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    if k != 1 or not largest:
        raise Obstacle(f"topk keeps {k} windows" if largest else "topk keeps the smallest")
    pooled = _pooled(func, x, (checked_dim(dim, len(x.shape)),), True)
    _check_ties_are_harmless(func, x)
    return torch.return_types.topk(_with_positions(pooled))


def _last_dims(func: Func, shape: Shape) -> range:
    count = int(func.__name__[-2])
    if len(shape) - count not in (1, 2):
        raise needs_values(func)
    return range(len(shape) - count, len(shape))


def _pooled_by_layer(func: Func, x: Any, dims: Shape) -> Pooled:
    pooled = _pooled(func, x, dims, True)
    if func.__name__.endswith("3d") and torch.is_autocast_enabled(x.device.type):
        raise Obstacle(f"autocast may change the type of {name_of(func)}")
    return pooled


@rule("max_pool1d max_pool2d max_pool3d")
def max_pool(
    func: Func,
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Pooled:
    if return_indices:
        raise needs_values(func)
    options = (kernel_size, stride or kernel_size, padding, dilation)
    whole = _whole_dims if _HASHABLE.issuperset(map(type, options)) else _whole_dims.__wrapped__
    return _pooled_by_layer(func, x, whole(func, x.shape, *options))


@lru_cache(maxsize=4096)
def _whole_dims(func: Func, shape: Shape, *options: Any) -> Shape:
    """The dimensions that a pool covers at once, where it must leave the others alone."""
    dims = _last_dims(func, shape)
    kernel, strides, pads, dilations = (per_dim(option, len(dims)) for option in options)
    if any(pads) or set(dilations) != {1} or min(strides) < 1:
        raise needs_values(func)
    for dim, size, step in zip(dims, kernel, strides, strict=True):
        if size != shape[dim] and (size, step) != (1, 1):
            raise Obstacle(f"{name_of(func)} takes {size} of {shape[dim]} windows at a time")
    return tuple(dim for dim, size in zip(dims, kernel, strict=True) if size == shape[dim])


@rule("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d")
def adaptive_max_pool(func: Func, x: Any, output_size: Any, return_indices: bool = False) -> Pooled:
    dims = _last_dims(func, x.shape)
    sizes = output_size if isinstance(output_size, (tuple, list)) else [output_size] * len(dims)
    if len(sizes) != len(dims) or func.__module__ != "torch.nn.functional" or return_indices:
        raise needs_values(func)  # torch's own function of this name returns the indices too
    if any(size not in (1, None, x.shape[dim]) for dim, size in zip(dims, sizes, strict=True)):
        raise Obstacle(f"{name_of(func)} keeps {output_size} windows")
    whole = tuple(dim for dim, size in zip(dims, sizes, strict=True) if size == 1)
    return _pooled_by_layer(func, x, whole)


def _check_ties_are_harmless(func: Func, x: Scores) -> None:
    """The op gives the gradient to the first of tied windows, amax shares it, and topk picks any.

    These agree if tied windows hold the same ids, or equal vectors that need no gradient. Other
    windows tie only by an accident of rounding, unless two vectors or two taps are equal.
    """
    if not torch.is_grad_enabled():
        return
    refuse_while_capturing(x.device)
    with torch.no_grad():
        harmless = all(map(_ties_are_harmless, x.branches))
    if not harmless:
        raise Obstacle(f"{name_of(func)} would send the gradient to other windows that may tie")


def _ties_are_harmless(branch: Branch) -> bool:
    filters, source, padded = branch.filters(), branch.source, any(branch.sides)
    taps = filters.sum(1) if filters.dim() == 3 else filters.sum(3)[:, 0]
    if (branch.mask is not None and branch.mask.may_tie) or not _all_differ(taps, and_zero=True):
        return False
    if not isinstance(source, Tokens):
        return not source.x.requires_grad or _all_differ(_fingerprints(source.floats()), padded)
    lookups = [lookup for channel in source.text.channels for lookup in channel if lookup.trained]
    key = ("all differ", source.key, padded)
    if lookups and key not in source.text.memo:
        ids, vectors, _ = distinct_vectors(source)
        pad_rows = {one.padding_idx and one.padding_idx % len(one.table) for one in lookups}
        if len(pad_rows) == 1 and (pad_row := pad_rows.pop()) is not None:
            # A padding row of zeros is no different from the zero vectors outside the text.
            is_blank = (ids == pad_row) & ~vectors.any(1)
            vectors, padded = vectors[~is_blank], padded or bool(is_blank.any())
        source.text.memo[key] = _all_differ(_fingerprints(vectors), padded)
    return not lookups or source.text.memo[key]


def _fingerprints(vectors: Tensor) -> Tensor:
    """A number for each vector. Equal vectors get equal ones, and a zero vector gets 0."""
    first, middle, last = (vectors[..., at].double() for at in (0, vectors.shape[-1] // 2, -1))
    return first + middle * math.e + last * math.pi


def _all_differ(values: Tensor, and_zero: bool) -> bool:
    """Along the last dimension."""
    if and_zero and not bool(values.all()):
        return False
    return bool(values.sort().values.diff().all())
