"""Tile shapes. They follow the model and the precision, never the batch or the length.

No GPU has timed them. They fit 99 KB of shared memory, which every card since Ampere has, and half
of an H100 multiprocessor's registers.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton.language as tl

from fastcnn_kernels.runtime import INTERPRETED, cdiv

_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
# Eight programs for each of an H100's multiprocessors. It is prime, so that a program that takes
# several tiles gets those of every filter width in turn.
_FULL_GRID = 1061


@dataclass(frozen=True, eq=False)
class Tile:
    """One step of a matrix product: [rows x columns] by [columns x filters]."""

    rows: int
    filters: int
    columns: int
    padded_dim: int  # whole steps of columns
    warps: int
    stages: int
    programs: int  # at most; each takes several tiles if there are more
    dtype: object  # of the operands
    tf32: bool


def product_tile(shapes: Sequence[torch.Size], dim: int, dtype: torch.dtype, tf32: bool) -> Tile:
    tf32 = tf32 and dtype == torch.float32
    if tf32 or dtype != torch.float32:
        filters = _filters_per_tile(shapes)
        rows, columns, warps, stages = 128, 128 // dtype.itemsize, 8, 3
        # Take narrower steps where the last would be mostly padding.
        if -dim % columns >= columns // 2:
            columns, stages = columns // 2, 5
    else:
        rows, filters, columns, warps, stages = 64, 64, 16, 4, 3
    padded_dim = cdiv(dim, columns) * columns
    return Tile(rows, filters, columns, padded_dim, warps, stages, _FULL_GRID, _DTYPES[dtype], tf32)


@dataclass(frozen=True, eq=False)
class PoolTile:
    """One step of summing projections."""

    windows: int
    filters: int
    warps: int


def pool_tile(shapes: Sequence[torch.Size]) -> PoolTile:
    return PoolTile(16, _filters_per_tile(shapes), 4)


def _filters_per_tile(shapes: Sequence[torch.Size]) -> int:
    return 128 if max(shape[0] for shape in shapes) > 64 else 64


def pieces(programs: int, length: int, pool: PoolTile) -> int:
    """Into how many pieces to cut each text, so that a few long ones still fill the GPU."""
    return max(min(_FULL_GRID // max(programs, 1), length // (2 * pool.windows), 32), 1)


# A program of the weights' gradient has this many (text, filter) pairs in flight, and 32 columns,
# which are a cache line.
GATHER_PAIRS, GATHER_COLUMNS, GATHER_WARPS = 256, 32, 8
# Two for each of an H100's multiprocessors. The interpreter's time goes with their number.
GATHER_PROGRAMS = 1 if INTERPRETED else 264


def gather_filters(shapes: Sequence[torch.Size], dim: int) -> int:
    """Filters in a program of the weights' gradient. The rest of its pairs are texts.

    64 filters find most of a short text's rows in L1. A small model takes fewer, so that every
    multiprocessor has work.
    """
    for block in (64, 32, 16):
        slabs = sum(cdiv(shape[0], block) * shape[2] for shape in shapes)
        if slabs * cdiv(dim, GATHER_COLUMNS) >= GATHER_PROGRAMS:
            return block
    return 8
