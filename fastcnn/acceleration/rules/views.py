"""Functions that move elements about, or leave them alone."""

import math
from collections.abc import Sequence
from functools import lru_cache
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from fastcnn.acceleration.descriptions import Obstacle, Pooled, Scores, Shape, Text
from fastcnn.acceleration.rules.lookups import join_texts, row_major
from fastcnn.acceleration.rules.monotone import widened
from fastcnn.acceleration.rules.table import Func, checked_dim, name_of, needs_values, rule

Layout = tuple[Shape, Shape, int]  # the shape, strides and offset
_INTEGERS = frozenset([int])


def _is_basic(index: Any) -> bool:
    """Whether an argument is made of plain numbers, so that it selects a view."""
    if isinstance(index, (tuple, list)):
        return all(map(_is_basic, index))
    if isinstance(index, slice):
        return _is_basic((index.start, index.stop, index.step))
    if isinstance(index, Tensor):  # a size such as `lengths.max()`
        return index.dim() == 0 and index.is_cpu and index.dtype == torch.int64
    return (
        (isinstance(index, Integral) and type(index) is not bool) or index is None or index is ...
    )


@lru_cache(maxsize=4096)
def _viewed(func: Func, layout: Layout, /, *args: Any, **kwargs: Any) -> Layout:
    """Lets PyTorch work out a view's layout, on a tensor that has no memory."""
    shape, strides, offset = layout
    end = offset + sum(size * stride for size, stride in zip(shape, strides, strict=True))
    memory = torch.empty(end + 1, device="meta")
    try:
        view = func(memory.as_strided(shape, strides, offset), *args, **kwargs)
    except (RuntimeError, IndexError, ValueError):
        raise needs_values(func) from None
    if view.untyped_storage() is not memory.untyped_storage() or not view.numel():
        raise needs_values(func)
    return tuple(view.shape), view.stride(), int(view.storage_offset())


@rule("view reshape flatten unflatten squeeze unsqueeze narrow select __getitem__")
@rule("permute transpose swapaxes swapdims movedim moveaxis t T mT")
def view(func: Func, x: Any, *args: Any, **kwargs: Any) -> Text | Scores | Pooled:
    arguments = (*args, *kwargs.values())
    # Lists and slices cannot be a cache's keys.
    cached = _INTEGERS.issuperset(map(type, arguments))
    if not cached and not _is_basic(arguments):
        raise needs_values(func)
    viewed = _viewed if cached else _viewed.__wrapped__
    if type(x) is Text:
        shape, strides, offset = viewed(func, (x.shape, x.strides, x.offset), *args, **kwargs)
        return Text(shape, x.dtype, x.device, x.sites, strides, offset, *x[6:])
    if type(x) is Pooled:
        shape, _, _ = viewed(func, (x.shape, row_major(x.shape), 0), *args, **kwargs)
        return Pooled(shape, x.dtype, x.device, x.sites, None)
    if type(x) is not Scores:
        raise needs_values(func)
    before = (x.shape, x.filter_dim, x.window_dim)
    shape, strides, start = viewed(func, (x.shape, _score_strides(*before), 0), *args, **kwargs)
    if (roles := _roles(before, shape, strides, start)) is None:
        raise Obstacle(f"{name_of(func)} mixes or drops its texts, filters or windows")
    moved = Scores(shape, x.dtype, x.device, x.sites, x.branches, *roles)
    return moved if moved.windows == x.windows else _trimmed(moved, start, x.windows)


@lru_cache(maxsize=4096)
def _score_strides(shape: Shape, filter_dim: int | None, window_dim: int | None) -> Shape:
    """Those that the scores would have as a view of [texts, filters, windows]."""
    order = [dim for dim in range(len(shape)) if dim not in (filter_dim, window_dim)]
    order += [dim for dim in (filter_dim, window_dim) if dim is not None]
    strides = row_major(tuple(shape[dim] for dim in order))
    return tuple(strides[order.index(dim)] for dim in range(len(shape)))


@lru_cache(maxsize=4096)
def _roles(
    before: tuple[Shape, int | None, int | None], shape: Shape, strides: Shape, start: int
) -> tuple[int | None, int | None] | None:
    """The filters' and windows' dimensions in a view that leaves out only outer windows, if any."""
    filters, windows = (1 if dim is None else before[0][dim] for dim in before[1:])
    dims = [dim for dim, size in enumerate(shape) if size > 1]
    by_stride = {strides[dim]: dim for dim in dims}
    filter_dim = by_stride.get(windows, -1) if filters > 1 else None
    window_dim = by_stride.get(1, -1) if windows > 1 else None
    if -1 in (filter_dim, window_dim) or (filter_dim is not None and shape[filter_dim] != filters):
        return None
    if start + (1 if window_dim is None else shape[window_dim]) > windows:
        return None
    dims = [dim for dim in dims if dim not in (filter_dim, window_dim)]
    whole = (*(shape[dim] for dim in dims), filters * windows)
    in_order = row_major(whole)[:-1] == tuple(strides[dim] for dim in dims)
    return (
        (filter_dim, window_dim) if in_order and math.prod(whole) == math.prod(before[0]) else None
    )


def _trimmed(x: Scores, start: int, windows: int) -> Scores:
    """Leaving out the outermost windows, as a causal convolution does, is padding less."""
    branches = []
    for branch in x.branches:
        sides = (branch.sides[0] - start, branch.sides[1] - (windows - start - x.windows))
        if min(sides) < 0 or branch.mask is not None:
            raise Obstacle("a slice leaves out windows of the text")
        branches.append(branch._replace(sides=sides))
    return x._replace(branches=tuple(branches))


@rule("contiguous clone")
def copy(func: Func, x: Any) -> Text | Scores | Pooled:
    if type(x) is Pooled:
        return x._replace(scores=None)
    if type(x) not in (Text, Scores):
        raise needs_values(func)
    return x._replace()


@rule("to float double half bfloat16 cpu cuda type type_as")
def convert(func: Func, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Returning `x` itself says that the function returns its input."""
    if isinstance(x, Tensor):
        raise needs_values(func)
    probe = torch.empty(0, dtype=x.dtype, device=x.device)
    found = func(probe, *args, **kwargs)
    if "memory_format" in kwargs or type(found) is not Tensor or found.device != x.device:
        raise needs_values(func)
    return x if found is probe else widened(func, x, found.dtype)


@rule("dropout dropout1d dropout2d alpha_dropout feature_alpha_dropout")
def dropout(func: Func, x: Any, p: float, training: bool, inplace: bool = False) -> Any:
    if (training and p) or not 0 <= p <= 1:
        raise Obstacle(f"{name_of(func)} in training needs its whole output")
    return x


@rule("cat concat concatenate")
def cat(func: Func, tensors: Sequence[Any], dim: int = 0) -> Text | Scores:
    first = tensors[0]
    dim = checked_dim(dim, len(first.shape))
    if type(first) is Text:
        return join_texts(func, tensors, dim)

    def outline(x: Any) -> Any:
        if type(x) is not Scores or (x.filter_dim != dim and (x.filters, x.shape[dim]) != (1, 1)):
            raise needs_values(func)
        return x.shape[:dim], x.shape[dim + 1 :], x.window_dim, x.dtype, x.device

    if any(outline(x) != outline(first) for x in tensors):
        raise needs_values(func)
    filters = sum(x.filters for x in tensors)
    return first._replace(
        shape=(*first.shape[:dim], filters, *first.shape[dim + 1 :]),
        sites=frozenset().union(*(x.sites for x in tensors)),
        branches=tuple(branch for x in tensors for branch in x.branches),
        filter_dim=dim if filters > 1 else None,
    )


@rule("stack")
def stack(func: Func, tensors: Sequence[Any], dim: int = 0) -> Text:
    if any(type(x) is not Text for x in tensors):
        raise needs_values(func)
    dim = checked_dim(dim, len(tensors[0].shape) + 1)
    return join_texts(func, [view(torch.unsqueeze, x, dim) for x in tensors], dim)
