"""Tile shapes. They follow the model and the precision, never the batch or the length.

No GPU has timed them. They are the largest that fit 99 KB of shared memory, which every card since
Ampere has, and half of an H100 multiprocessor's registers. Rows whose bytes are no multiple of 8
need more addresses, and spill a few.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch.torch_version import TorchVersion

from fastcnn_kernels.runtime import INTERPRETED, cdiv, is_hopper

_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}

# Before 3.9, Triton's Hopper code may overwrite an operand's registers while the tensor cores
# still read them (triton-lang/triton issues 9433 and 11781).
HAS_HOPPER_RACE = TorchVersion(triton.__version__) < "3.9"


@dataclass(frozen=True, eq=False)
class Tile:
    """A matrix product's tile: `segments` runs of `segment` positions, by filters, by columns."""

    segments: int
    segment: int
    filters: int
    columns: int
    warps: int
    stages: int
    dtype: object  # of the operands
    tf32: bool
    waits: bool  # for each step's product to end before the next begins


def score_tile(
    filters: int, stored: torch.dtype, tables: int, dtype: torch.dtype, tf32: bool
) -> Tile:
    """For at most `filters` per width, and rows summed from so many tables of the `stored` type."""
    tf32 = tf32 and dtype == torch.float32
    tensor_cores = tf32 or dtype != torch.float32
    if not tensor_cores:
        segments, block, columns, warps, stages = 4, 64, 16, 4, 3
    elif tables > 1:
        segments, block, columns, warps, stages = 8, 64, 16, 8, 4
    else:
        block = 128 if filters > 64 else 64
        segments, columns, warps, stages = 8, 64 // stored.itemsize, 8, 5
    # Rows that need no rounding or adding stay in shared memory, where the race cannot happen.
    in_registers = tf32 or tables > 1 or stored != dtype
    waits = HAS_HOPPER_RACE and tensor_cores and in_registers and is_hopper()
    # 16 positions are one warp's rows of a tensor-core product, and a fine grain for padding.
    return Tile(segments, 16, block, columns, warps, stages, _DTYPES[dtype], tf32, waits)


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
