"""A batch of texts: the checks of its values, its windows, and the rows that they read."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from fastcnn_kernels.runtime import INTERPRETED

# What both passes read: ids (or None), the table (or float input), a second table (or None), each
# width's weight, and each width's padding on the left and on the right.
Inputs = tuple[Tensor | None, Tensor, Tensor | None, Sequence[Tensor], Sequence[int]]
# The arguments that describe a batch: ids, lengths, batch size, length, and the table's rows.
Texts = tuple[Tensor | None, Tensor | None, int, int, int]

# Launch options of a kernel that calls `check_*`: assertions on, but not one for every addition.
CHECKED = {"debug": True, "sanitize_overflow": False}

if INTERPRETED:

    def _refuse_id(value: tl.tensor, rows: tl.tensor) -> None:
        raise IndexError(f"id {int(value)} is outside the table's {int(rows)} rows")

    def _refuse_length(value: tl.tensor) -> None:
        raise ValueError(f"lengths holds the negative value {int(value)}")

else:

    @triton.jit
    def _refuse_id(value: tl.tensor, rows: tl.tensor) -> None:
        tl.device_print("fastcnn: this id is outside the table: ", value)
        tl.device_assert((value >= 0) & (value < rows), "an id is outside the table")

    @triton.jit
    def _refuse_length(value: tl.tensor) -> None:
        tl.device_print("fastcnn: lengths holds the negative value ", value)
        tl.device_assert(value >= 0, "a length is negative")


@triton.jit
def check_ids(ids: tl.tensor, at: tl.tensor, count: tl.tensor, rows: tl.tensor) -> None:
    values = tl.load(ids + at, at < count, other=0)
    lowest, highest = tl.min(values), tl.max(tl.where(at < count, values, -1))
    if (lowest < 0) | (highest >= rows):
        _refuse_id(tl.where(lowest < 0, lowest, highest), rows)


@triton.jit
def check_lengths(lengths: tl.tensor, at: tl.tensor, batch: tl.tensor) -> None:
    lowest = tl.min(tl.load(lengths + at, at < batch, other=0))
    if lowest < 0:
        _refuse_length(lowest)


@triton.jit
def used_length(lengths: tl.tensor, texts: tl.tensor, length: tl.tensor) -> tl.tensor:
    if lengths is None:
        return length
    else:
        return tl.minimum(tl.maximum(tl.load(lengths + texts), 0), length).to(tl.int32)


@triton.jit
def source_rows(
    ids: tl.tensor,
    texts: tl.tensor,
    positions: tl.tensor,
    wanted: tl.tensor,
    length: tl.tensor,
    rows: tl.tensor,
) -> tl.tensor:
    """The row of the table, or with no ids of the input, at each position; -1 for a zero vector."""
    inside = wanted & (positions >= 0) & (positions < length)
    flat = texts * length + positions
    if ids is None:
        return tl.where(inside, flat, -1)
    else:
        found = tl.load(ids + flat, inside, other=-1)
        return tl.where((found >= 0) & (found < rows), found.to(tl.int32), -1)


@triton.jit
def load_rows(
    table: tl.tensor,
    static_table: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:
    """`rows` and `columns` broadcast against each other."""
    offsets, mask = rows.to(tl.int64) * DIM + columns, (rows >= 0) & (columns < DIM)
    values = tl.load(table + offsets, mask, other=0.0)
    if static_table is not None:
        second = tl.load(static_table + offsets, mask, other=0.0)
        values = values.to(tl.float32) + second.to(tl.float32)
    return values
