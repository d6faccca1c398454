"""A score and its window as one 64-bit key, so that a plain maximum finds both.

Keys are ordered as the pooling is: NaN, then the higher score, then the first window.
"""

import triton
import triton.language as tl

LOWEST_KEY = tl.constexpr(-(2**63))
_INT32_MAX = tl.constexpr(2**31 - 1)


@triton.jit
def as_ranks(scores: tl.tensor) -> tl.tensor:
    """Integers that are ordered as the scores are, with NaN on top. Zero stays zero."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(scores == scores, bits ^ (bits >> 31 & _INT32_MAX), _INT32_MAX)


@triton.jit
def as_scores(ranks: tl.tensor) -> tl.tensor:
    return (ranks ^ (ranks >> 31 & _INT32_MAX)).to(tl.float32, bitcast=True)


@triton.jit
def best_keys(scores: tl.tensor, windows: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """The highest key along an axis. Two 32-bit reductions need fewer registers than one of 64."""
    ranks = as_ranks(scores)
    best = tl.max(ranks, AXIS)
    first = tl.min(tl.where(ranks == tl.expand_dims(best, AXIS), windows, _INT32_MAX), AXIS)
    return best.to(tl.int64) << 32 | (first ^ _INT32_MAX).to(tl.int64)


@triton.jit
def read_keys(keys: tl.tensor) -> tl.tuple:
    """The scores and the windows."""
    return as_scores((keys >> 32).to(tl.int32)), keys.to(tl.int32) ^ _INT32_MAX
