"""Convolutions that slide along one dimension."""

import math
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastcnn import backends
from fastcnn.acceleration.descriptions import (
    Branch,
    Obstacle,
    Scores,
    Shape,
    Site,
    Text,
    Tokens,
    Vectors,
)
from fastcnn.acceleration.rules.lookups import row_major
from fastcnn.acceleration.rules.table import Func, needs_values, per_dim, rule
from fastcnn.acceleration.rules.views import view
from fastcnn.arguments.checks import FLOAT_DTYPES, compute_dtype
from fastcnn.arguments.padding import sides


class _Geometry(NamedTuple):
    """How a convolution reads its input."""

    split: Shape  # the input's shape, with a flattened text cut into its vectors
    text_dims: Shape  # of `split`: those that number the texts,
    position_dim: int  # the one that the filters slide along,
    vector_dims: Shape  # and those that they span
    kernel: Shape  # the weight's shape, cut like `split`
    sides: tuple[int, int]
    output: Shape


@rule("conv1d conv2d conv3d")
def convolution(
    func: Func,
    x: Any,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if not isinstance(x, (Tensor, Text)) or not isinstance(weight, Tensor):
        raise needs_values(func)
    rank = int(func.__name__[4])
    is_unbatched = len(x.shape) == rank + 1
    if is_unbatched and isinstance(x, Text):
        x = view(torch.unsqueeze, x, 0)
    batch_shape = (1, *x.shape) if len(x.shape) == rank + 1 else x.shape
    padding = padding if isinstance(padding, str) else per_dim(padding, rank)
    options = (per_dim(stride, rank), padding, per_dim(dilation, rank), groups)
    token_dims = _token_dims(x.strides, x.width) if isinstance(x, Text) else ()
    geometry = _geometry(batch_shape, weight.shape, token_dims, *options)
    device, dtype = weight.device, _output_dtype(x, weight, bias)
    if backends.choose(device.type, dtype) == backends.REFERENCE:
        raise Obstacle("no kernels can run here")

    split, text_dims, position_dim, vector_dims, kernel, (left, right), output = geometry
    sites = frozenset([Site.of("convolution", weight)])
    source: Tokens | Vectors
    if isinstance(x, Text):
        source, sites = _tokens(x, geometry), sites | x.sites
        left, right = left + x.margins[0], right + x.margins[1]
    else:
        texts = math.prod(split[dim] for dim in text_dims)
        shape = (texts, split[position_dim], math.prod(split[dim] for dim in vector_dims))
        source = Vectors(x, split, (*text_dims, position_dim, *vector_dims), shape)
    as_taken = weight.shape == kernel and (
        rank == 1 or (rank == 2 and kernel[1] == 1 and position_dim == 2)
    )
    arrange = None if as_taken else partial(_by_tap, kernel, position_dim)
    branch = Branch(source, weight, arrange, bias, kernel[position_dim], (left, right))
    roles = (1 if output[1] > 1 else None, position_dim if output[position_dim] > 1 else None)
    scores = Scores(output, dtype, device, sites, (branch,), *roles)
    return view(torch.squeeze, scores, 0) if is_unbatched else scores


@lru_cache(maxsize=4096)
def _token_dims(strides: Shape, width: int) -> Shape:
    return tuple(dim for dim, stride in enumerate(strides) if stride % width == 0)


def _by_tap(kernel: Shape, position_dim: int, weight: Tensor) -> Tensor:
    moved = weight.reshape(kernel).movedim(position_dim, 1)
    return moved.reshape(kernel[0], 1, kernel[position_dim], -1)


def _output_dtype(x: Tensor | Text, weight: Tensor, bias: Any) -> Any:
    device = weight.device
    dtype = compute_dtype(device.type, weight.dtype)
    if (
        weight.dtype not in FLOAT_DTYPES
        or x.dtype not in FLOAT_DTYPES
        or x.device != device
        or (x.dtype != weight.dtype and compute_dtype(device.type, x.dtype) != dtype)
    ):
        raise Obstacle(f"it convolves {x.dtype} on {x.device} with {weight.dtype} on {device}")
    if bias is not None and not (
        isinstance(bias, Tensor)
        and (bias.shape, bias.dtype, bias.device) == (weight.shape[:1], weight.dtype, device)
    ):
        raise Obstacle("its bias does not match its weight")
    return dtype


@lru_cache(maxsize=4096)
def _geometry(
    shape: Shape,
    kernel: Shape,
    token_dims: Shape,
    stride: Shape,
    padding: Shape | str,
    dilation: Shape,
    groups: int,
) -> _Geometry:
    rank = len(stride)
    if groups != 1:
        raise Obstacle(f"it has groups={groups}")
    if set(dilation) != {1}:
        raise Obstacle(f"it has dilation={dilation}")
    if not len(shape) == len(kernel) == rank + 2 or shape[1] != kernel[1] or 0 in (*shape, *kernel):
        raise Obstacle(f"its input has the shape {list(shape)}")
    if isinstance(padding, str):
        if padding != "valid" and (padding != "same" or set(stride) != {1}):
            raise Obstacle(f"it has padding={padding!r} and stride={stride}")
        pads = [sides(padding, width) for width in kernel[2:]]
    elif min(padding) < 0 or min(stride) < 1:
        raise Obstacle(f"it has padding={padding} and stride={stride}")
    else:
        pads = [(count, count) for count in padding]

    step = stride[0]
    if (
        rank == 1
        and shape[1] == 1 < step
        and not any(n % step for n in (shape[2], kernel[2], *pads[0]))
    ):
        # A text flattened to one channel, which the filters cross a vector at a time.
        shape, kernel = ((*sizes[:2], sizes[2] // step, step) for sizes in (shape, kernel))
        stride, pads = (1, 1), [(pads[0][0] // step, pads[0][1] // step), (0, 0)]

    dims = range(2, len(shape))
    sliding = [dim for dim in dims if kernel[dim] != shape[dim] or any(pads[dim - 2])]
    wide = [dim for dim in sliding if kernel[dim] > 1 or any(pads[dim - 2])]
    if len(wide) > 1:
        raise Obstacle(f"its filters {list(kernel)} slide along {len(wide)} dimensions")
    if any(stride[dim - 2] != 1 for dim in sliding):
        raise Obstacle(f"it has stride={stride}")
    # A text as long as the filters is spanned, just as its vectors are.
    spanned = [dim for dim in dims if kernel[dim] > 1 and dim not in sliding]
    whole_text = [dim for dim in spanned if dim in token_dims]
    position_dim = (wide or whole_text or sliding or spanned[:1] or [2])[-1]
    output = [shape[0], kernel[0]]
    output += [shape[dim] + sum(pads[dim - 2]) - kernel[dim] + 1 for dim in dims]
    if output[position_dim] < 1:
        raise Obstacle("the text is shorter than its filters")
    text_dims = (0, *(dim for dim in sliding if dim != position_dim))
    vector_dims = (1, *(dim for dim in dims if dim != position_dim and dim not in sliding))
    reading = (tuple(shape), text_dims, position_dim, vector_dims, tuple(kernel))
    return _Geometry(*reading, pads[position_dim - 2], tuple(output[: rank + 2]))


def _tokens(text: Text, geometry: _Geometry) -> Tokens:
    layout = (text.strides, text.offset, text.width, text.ids.shape[-1], sum(text.margins))
    return Tokens(text, *_token_layout(geometry, *layout))


@lru_cache(maxsize=4096)
def _token_layout(
    geometry: _Geometry, strides: Shape, offset: int, width: int, length: int, margins: int
) -> tuple[Shape, Shape, int]:
    """The view of the ids whose vectors the filters read, if they read whole vectors."""
    split, text_dims, position_dim, vector_dims, *_ = geometry
    if len(split) > len(strides):
        strides = (*strides[:2], strides[2] * split[3], strides[2])
    strides = tuple(stride * (size > 1) for size, stride in zip(split, strides, strict=True))
    spanned = [dim for dim in vector_dims if split[dim] > 1]
    sizes, dims = [split[dim] for dim in spanned], (*text_dims, position_dim)
    steps = [offset, *(strides[dim] for dim in dims)]
    shape = [split[dim] for dim in dims]
    whole = math.prod(sizes) == width and row_major(tuple(sizes)) == tuple(
        strides[d] for d in spanned
    )
    if not whole or any(step % width for step in steps):
        raise Obstacle("a convolution reads parts of its vectors")
    steps = [step // width for step in steps]
    if margins:
        padded = length + margins
        if shape[-1] != padded or steps[-1] != 1 or any(step % padded for step in steps[:-1]):
            raise Obstacle("a convolution reads parts of its padded rows")
        shape[-1], steps = length, [*(step // padded * length for step in steps[:-1]), 1]
    return tuple(shape), tuple(steps[1:]), steps[0]
