"""Filters of several widths as one grid.

Each width's filters are cut into blocks. One tap of one block is a slab, [block, dim].

A token's products with every tap of every filter are its projections. They form one row,
[width, tap, filter], in which each tap's filters are padded to a multiple of 8: its pitch.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
import triton
import triton.language as tl

from fastcnn_kernels.runtime import INTERPRETED, cdiv


@dataclass(frozen=True, eq=False)
class Bank:
    """A compile-time constant. Its constexprs are tuples with a value for each width."""

    dim: int
    block: int
    features: int
    blocks: int
    slabs: int
    widest: int
    reach: int  # the largest of `reaches`
    row_size: int  # of a row of projections
    counts: tl.constexpr
    widths: tl.constexpr
    lefts: tl.constexpr
    reaches: tl.constexpr  # a text's last window is its length plus this
    tap_strides: tl.constexpr
    column_strides: tl.constexpr
    feature_starts: tl.constexpr
    block_starts: tl.constexpr
    slab_starts: tl.constexpr
    pitches: tl.constexpr
    row_starts: tl.constexpr


def per_width(values: Iterable[int]) -> tl.constexpr:
    # Triton 3.6 passes a tuple to a function only as a constexpr; the interpreter, only bare.
    return tuple(values) if INTERPRETED else tl.constexpr(tuple(values))


def starts(sizes: Iterable[int]) -> tl.constexpr:
    """Where each begins, and then the total."""
    return per_width(accumulate(sizes, initial=0))


def _pitch(count: int) -> int:
    return cdiv(count, 8) * 8


def row_size(shapes: Sequence[torch.Size]) -> int:
    return sum(_pitch(shape[0]) * shape[2] for shape in shapes)


def make_bank(shapes: Sequence[torch.Size], padding: Sequence[int], dim: int, block: int) -> Bank:
    """For weights of these shapes, each [F, 1, k, dim] or [F, dim, k]."""
    counts, widths = [shape[0] for shape in shapes], [shape[2] for shape in shapes]
    blocks = [cdiv(count, block) for count in counts]
    slabs = [count * width for count, width in zip(blocks, widths, strict=True)]
    reaches = [padding[2 * i] + padding[2 * i + 1] - width for i, width in enumerate(widths)]
    pitches = [_pitch(count) for count in counts]
    row_parts = [pitch * width for pitch, width in zip(pitches, widths, strict=True)]
    return Bank(
        dim=dim,
        block=block,
        features=sum(counts),
        blocks=sum(blocks),
        slabs=sum(slabs),
        widest=max(widths),
        reach=max(reaches),
        row_size=row_size(shapes),
        counts=per_width(counts),
        widths=per_width(widths),
        lefts=per_width(padding[::2]),
        reaches=per_width(reaches),
        tap_strides=per_width(dim if len(shape) == 4 else 1 for shape in shapes),
        column_strides=per_width(1 if len(shape) == 4 else shape[2] for shape in shapes),
        feature_starts=starts(counts),
        block_starts=starts(blocks),
        slab_starts=starts(slabs),
        pitches=per_width(pitches),
        row_starts=starts(row_parts),
    )


@triton.jit
def group_of(index: tl.tensor, firsts: tl.tuple) -> tl.tensor:
    """Which width a feature, block, slab or place in a row belongs to."""
    group = index * 0
    for i in tl.static_range(1, len(firsts) - 1):
        group = tl.where(index >= firsts[i], i, group)
    return group


@triton.jit
def pick(group: tl.tensor, values: tl.tuple) -> tl.tensor:
    """`values[group]`, for numbers or pointers."""
    value = values[0]
    for i in tl.static_range(1, len(values)):
        value = tl.where(group == i, values[i], value)
    return value


@triton.jit
def find_slab(slab: tl.tensor, BANK: tl.constexpr) -> tl.tuple:
    """A slab's width (as an index), its first filter within that width, and its tap."""
    group = group_of(slab, BANK.slab_starts)
    index, width = slab - pick(group, BANK.slab_starts), pick(group, BANK.widths)
    return group, index // width * BANK.block, index % width


@triton.jit
def find_place(places: tl.tensor, BANK: tl.constexpr) -> tl.tuple:
    """The width (as an index), tap and filter at these places in a row of projections."""
    group = group_of(places, BANK.row_starts)
    within, pitch = places - pick(group, BANK.row_starts), pick(group, BANK.pitches)
    return group, within // pitch, within % pitch


@triton.jit
def weight_offsets(
    group: tl.tensor, filters: tl.tensor, tap: tl.tensor, columns: tl.tensor, BANK: tl.constexpr
) -> tl.tuple:
    """Where [filters, columns] of a tap lie in their weight, and which of them exist."""
    rows = filters.to(tl.int64) * pick(group, BANK.widths) * BANK.dim
    rows += tap * pick(group, BANK.tap_strides)
    offsets = rows[:, None] + columns[None, :] * pick(group, BANK.column_strides)
    return offsets, (filters < pick(group, BANK.counts))[:, None] & (columns < BANK.dim)[None, :]


@triton.jit
def row_places(
    group: tl.tensor, filters: tl.tensor, tap: tl.tensor, BANK: tl.constexpr
) -> tl.tuple:
    """Where these filters of a tap lie in a row of projections, and which of them it holds."""
    pitch = pick(group, BANK.pitches)
    return pick(group, BANK.row_starts) + tap * pitch + filters, filters < pitch
