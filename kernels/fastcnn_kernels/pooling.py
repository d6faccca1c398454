"""What both forward passes share: checking the ids, and a maximum that knows its window."""

import triton
import triton.language as tl

from fastcnn_kernels.runtime import refuse_id, refuse_length

LOWEST_KEY = tl.constexpr(-(2**63))
_INT32_MAX = tl.constexpr(2**31 - 1)


@triton.jit
def check_ids(ids: tl.tensor, at: tl.tensor, count: tl.tensor, rows: tl.tensor) -> None:
    values = tl.load(ids + at, at < count, other=0)
    lowest, highest = tl.min(values), tl.max(tl.where(at < count, values, -1))
    if (lowest < 0) | (highest >= rows):
        refuse_id(tl.where(lowest < 0, lowest, highest), rows)


@triton.jit
def check_lengths(lengths: tl.tensor, at: tl.tensor, batch: tl.tensor) -> None:
    lowest = tl.min(tl.load(lengths + at, at < batch, other=0))
    if lowest < 0:
        refuse_length(lowest)


@triton.jit
def last_windows(
    lengths: tl.tensor, texts: tl.tensor, length: tl.tensor, reach: tl.tensor
) -> tl.tensor:
    used = length
    if lengths is not None:
        used = tl.minimum(tl.maximum(tl.load(lengths + texts), 0), length).to(tl.int32)
    return tl.maximum(used + reach, 0)


@triton.jit
def make_keys(scores: tl.tensor, windows: tl.tensor) -> tl.tensor:
    """Integers ordered as the pooling is: NaN, then the higher score, then the first window."""
    bits = scores.to(tl.int32, bitcast=True)
    ordered = tl.where(scores == scores, bits ^ (bits >> 31 & _INT32_MAX), _INT32_MAX)
    return ordered.to(tl.int64) << 32 | (windows ^ _INT32_MAX).to(tl.int64)


@triton.jit
def read_keys(keys: tl.tensor) -> tl.tuple:
    ordered = (keys >> 32).to(tl.int32)
    scores = (ordered ^ (ordered >> 31 & _INT32_MAX)).to(tl.float32, bitcast=True)
    return scores, keys.to(tl.int32) ^ _INT32_MAX
