"""Tile shapes. They follow the model and the precision, never the batch or the length.

No GPU has timed them. They are the largest that fit 99 KB of shared memory, which every card since
Ampere has, and half of an H100 multiprocessor's registers. Rows whose bytes are no multiple of 8
need more addresses, and spill a few.
"""

from dataclasses import dataclass

import torch
import triton.language as tl

_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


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


def _tile(shape: tuple[int, int, int, int, int], dtype: torch.dtype, tf32: bool) -> Tile:
    segments, filters, columns, warps, stages = shape
    tf32 = tf32 and dtype == torch.float32
    # 16 positions are one warp's rows of a tensor-core product, and a fine grain for padding.
    return Tile(segments, 16, filters, columns, warps, stages, _DTYPES[dtype], tf32)


def uses_tensor_cores(dtype: torch.dtype, tf32: bool) -> bool:
    return tf32 or dtype != torch.float32


def score_tile(filters: int, itemsize: int, tables: int, dtype: torch.dtype, tf32: bool) -> Tile:
    """For at most `filters` per width, and rows summed from so many tables of this item size."""
    if not uses_tensor_cores(dtype, tf32):
        return _tile((4, 64, 16, 4, 3), dtype, tf32)
    if tables > 1:
        return _tile((8, 64, 16, 8, 4), dtype, tf32)
    return _tile((8, 128 if filters > 64 else 64, 64 // itemsize, 8, 5), dtype, tf32)


def input_grad_tile(dtype: torch.dtype, tf32: bool) -> Tile:
    if not uses_tensor_cores(dtype, tf32):
        return _tile((4, 16, 64, 4, 2), dtype, tf32)
    return _tile((8, 128 // dtype.itemsize, 64, 8, 3), dtype, tf32)


# The weights' gradient: texts in flight, filters, columns. 32 columns are a cache line, and 64
# filters find most of a short text's rows in L1.
GATHER_TEXTS, GATHER_FILTERS, GATHER_COLUMNS, GATHER_WARPS = 4, 64, 32, 8

# The input's gradient costs 2 * length flops on tensor cores where scattering costs 4 bytes of
# atomics. An H100's rated throughputs cross near this length; bench/test_gpu.py times both.
SCATTER_FROM_LENGTH = 192
