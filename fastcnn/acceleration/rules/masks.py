"""Masks that hide the last windows of each text from the max."""

import math
from typing import Any

import torch
from torch import Tensor

from fastcnn.acceleration.descriptions import Branch, Mask, Obstacle, Scores, Shape, Step, Tokens
from fastcnn.acceleration.fusion import distinct_vectors
from fastcnn.acceleration.rules.monotone import followed_by
from fastcnn.acceleration.rules.table import Func, needs_values, refuse_while_capturing, rule

_BELOW_ANY_TIE = -1e4  # no score equals a fill value this low, other than by rounding


def broadcast_sizes(func: Func, x: Any, other: Any) -> Shape:
    """The shape of `other` at the rank of the scores, which it must not enlarge."""
    if type(x) is not Scores or not isinstance(other, Tensor) or other.dim() > len(x.shape):
        raise needs_values(func)
    sizes = (1,) * (len(x.shape) - other.dim()) + other.shape
    if other.device != x.device or any(
        n not in (1, m) for n, m in zip(sizes, x.shape, strict=True)
    ):
        raise needs_values(func)
    return sizes


def result_dtype(x: Scores, other: Tensor) -> torch.dtype:
    return torch.result_type(other.new_empty(1, dtype=x.dtype), other)


def _per_window(x: Scores, mask: Tensor) -> Tensor:
    """[texts, windows]"""
    refuse_while_capturing(x.device)
    if mask.requires_grad:
        raise Obstacle("its mask has a gradient")
    mask = mask.expand(x.shape)
    if x.filter_dim is not None:
        first = mask.narrow(x.filter_dim, 0, 1)
        if mask.stride(x.filter_dim) and not torch.equal(mask, first.expand(x.shape)):
            raise Obstacle("its filters have different masks")
        mask = first
    return (mask if x.window_dim is None else mask.movedim(x.window_dim, -1)).reshape(-1, x.windows)


def _counts(kept: Tensor) -> Tensor:
    if bool((kept[:, 1:] > kept[:, :-1]).any()):
        raise Obstacle("its mask hides other windows than the last of a text")
    return kept.sum(1)


def _masked(x: Scores, mask: Mask, step: Step, first_alone: bool = False) -> Scores:
    """With `first_alone`, a text that keeps no window must be given exactly its first."""
    branches = []
    for branch in x.branches:
        if branch.mask is not None:
            raise Obstacle("it is masked twice")
        # The op counts from a text's length, and even an empty text has these windows.
        if (fewest := sum(branch.sides) - branch.width + 1) > 1:
            too_few = (mask.counts < fewest) & (mask.counts >= (0 if first_alone else 1))
            if bool(too_few.any()):
                raise Obstacle("its mask keeps fewer windows than its padding alone gives")
        branches.append(branch._replace(mask=mask))
    return followed_by(x._replace(branches=tuple(branches)), step)


def _filled(x: Scores, kept: Tensor, value: float) -> Scores:
    """Exact for any value: it wins where a text has a hidden window and nothing as high."""
    if math.isnan(value):
        raise Obstacle("its mask is filled with NaN")
    counts = _counts(kept)
    empty, cut = (counts == 0)[:, None], (counts < x.windows)[:, None]

    def fill(y: Tensor) -> Tensor:
        return y.masked_fill(empty if value == -math.inf else (y < value) & cut | empty, value)

    return _masked(x, Mask(counts, value > _BELOW_ANY_TIE), fill)


def _constant(func: Func, value: Any) -> float:
    if type(value) in (int, float):
        return value
    if not isinstance(value, Tensor) or value.requires_grad or not value.is_floating_point():
        raise needs_values(func)
    refuse_while_capturing(value.device)
    lowest, highest = map(float, value.aminmax())
    if lowest != highest:
        raise Obstacle("its mask is filled with several values")
    return lowest


def _condition(func: Func, x: Any, mask: Any) -> Tensor:
    broadcast_sizes(func, x, mask)
    if mask.dtype != torch.bool:
        raise needs_values(func)
    return _per_window(x, mask)


@rule("masked_fill masked_fill_")
def masked_fill(func: Func, x: Any, mask: Any, value: Any) -> Scores:
    return _filled(x, ~_condition(func, x, mask), _constant(func, value))


@rule("where")
def where(func: Func, first: Any, second: Any, other: Any) -> Scores:
    condition, chosen = (second, first) if func is Tensor.where else (first, second)
    x, value = (chosen, other) if type(chosen) is Scores else (other, chosen)
    true = _condition(func, x, condition)
    if isinstance(value, Tensor):
        broadcast_sizes(func, x, value)
        if result_dtype(x, value) != x.dtype:
            raise needs_values(func)
    return _filled(x, true if x is chosen else ~true, _constant(func, value))


def multiplied(x: Scores, mask: Tensor) -> Scores:
    factors = _per_window(x, mask)
    kept = factors == 1
    if not bool((kept | (factors == 0)).all()):
        raise Obstacle("its windows are multiplied by other numbers than 0 and 1")
    _range(x)  # 0 times infinity would be NaN
    return _filled(x, kept, 0.0)


def added(x: Scores, mask: Tensor) -> Scores:
    terms = _per_window(x, mask).to(x.dtype)
    kept, value = terms == 0, terms.min()
    if not bool((kept | (terms == value)).all()):
        raise Obstacle("different numbers are added to its windows")
    if bool(kept.all()):
        return x._replace()
    counts, (lowest, highest) = _counts(kept), _range(x)
    if not highest + value < lowest:
        raise Obstacle(f"adding {float(value):g} is not sure to hide a window")
    empty = (counts == 0)[:, None]
    any_empty = bool(empty.any())
    # The sum must swallow every score, so that the first window of a wholly masked text wins.
    if any_empty and highest + value != lowest + value:
        raise Obstacle("a text is wholly masked, so that rounding chooses its window")
    shift = torch.where(empty, value, 0)
    return _masked(x, Mask(counts, any_empty), lambda y: y + shift, any_empty)


@torch.no_grad()
def _range(x: Scores) -> tuple[Tensor, Tensor]:
    """Bounds on all the scores, masked ones included."""
    ends = []
    for branch in x.branches:
        if branch.mask is not None:
            raise Obstacle("it is masked twice")
        reach = 2 * _largest_score(branch).to(x.dtype)  # twice, for rounding
        y = torch.stack([-reach, reach])
        for step in branch.steps:
            y = step(y)
        ends += [y.flatten(), reach * 0]
    lowest, highest = torch.cat(ends).aminmax()
    if not bool((highest - lowest).isfinite()):
        raise Obstacle("a masked window may not be finite")
    return lowest, highest


def _largest_score(branch: Branch) -> Tensor:
    """[filters], by the Cauchy-Schwarz inequality."""
    source = branch.source
    vectors = distinct_vectors(source)[1] if isinstance(source, Tokens) else source.floats()
    window = torch.linalg.vector_norm(vectors, dim=-1).max() * math.sqrt(branch.width)
    bound = torch.linalg.vector_norm(branch.weight.flatten(1), dim=1) * window
    return bound if branch.bias is None else bound + branch.bias.abs()
