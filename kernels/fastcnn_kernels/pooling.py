"""Scoring windows from rows of projections (see `bank`): a window is the sum of one row per tap."""

import triton
import triton.language as tl

from fastcnn_kernels.bank import group_of, pick, row_places
from fastcnn_kernels.texts import source_rows, used_length

_SCANNED = tl.constexpr(128)  # positions in one step of the search for a text's padding


@triton.jit
def program_filters(count: tl.tensor, BANK: tl.constexpr) -> tl.tuple:
    """This program's place among `count` texts or pieces, its width (as an index) and its filters.

    Programs that run together have the same filters, so frequent tokens stay in the caches.
    """
    index, block = tl.program_id(0) % count, tl.program_id(0) // count
    group = group_of(block, BANK.block_starts)
    filters = (block - pick(group, BANK.block_starts)) * BANK.block + tl.arange(0, BANK.block)
    return index, group, filters


@triton.jit
def distinct_windows(
    ids: tl.tensor,
    lengths: tl.tensor,
    text: tl.tensor,
    group: tl.tensor,
    length: tl.tensor,
    BANK: tl.constexpr,
) -> tl.tuple:
    """How many of a text's windows need scoring, and after which one how many are skipped.

    Of the windows inside a final run of one id, such as the padding, only the first can win.
    """
    used = used_length(lengths, text, length)
    count = tl.maximum(used + pick(group, BANK.reaches), 0) + 1
    ids += text * length
    final = tl.load(ids + used - 1, used > 0, other=0)
    run_start, end = used, used
    while (run_start == end) & (end > 0):
        at = end - 1 - tl.arange(0, _SCANNED)
        differs = (at < 0) | (tl.load(ids + at, at >= 0, other=0) != final)
        end -= _SCANNED
        run_start = tl.max(tl.where(differs, at + 1, end))
    skipped = tl.maximum(used - pick(group, BANK.widths) - run_start, 0)
    return count - skipped, run_start + pick(group, BANK.lefts), skipped


@triton.jit
def step_windows(
    first: tl.tensor, count: tl.tensor, gap_after: tl.tensor, skipped: tl.tensor, POOL: tl.constexpr
) -> tl.tensor:
    """A column of those that `distinct_windows` counts. Repeating the last changes no maximum."""
    windows = tl.minimum(first + tl.arange(0, POOL.windows)[:, None], count - 1)
    return tl.where(windows > gap_after, windows + skipped, windows)


@triton.jit
def window_sums(
    projections: tl.tensor,
    on_demand: tl.tensor,
    slots: tl.tensor,
    ids: tl.tensor,
    text: tl.tensor,
    windows: tl.tensor,
    group: tl.tensor,
    filters: tl.tensor,
    length: tl.tensor,
    tokens: tl.tensor,
    tabulated: tl.tensor,
    BANK: tl.constexpr,
    POOL: tl.constexpr,
) -> tl.tensor:
    """The scores [windows, filters], without the bias.

    `slots`, if given, holds each token's row. Rows from `tabulated` on are in `on_demand`.
    """
    scores = tl.full((POOL.windows, BANK.block), 0.0, tl.float32)
    firsts = windows - pick(group, BANK.lefts)
    ends = firsts + pick(group, BANK.widths)
    for tap in tl.range(BANK.widest, loop_unroll_factor=min(BANK.widest, 5)):
        rows = source_rows(ids, text, firsts + tap, firsts + tap < ends, length, tokens)
        if slots is not None:
            rows = tl.load(slots + rows, rows >= 0, other=-1)
        places, held = row_places(group, filters[None, :], tap, BANK)
        starts = projections + rows.to(tl.int64) * BANK.row_size
        if on_demand is not None:
            later = on_demand + (rows - tabulated).to(tl.int64) * BANK.row_size
            values = tl.load(starts + places, held & (rows >= 0) & (rows < tabulated), other=0.0)
            values = tl.load(later + places, held & (rows >= tabulated), other=values)
        else:
            values = tl.load(starts + places, held & (rows >= 0), other=0.0)
        scores += values.to(tl.float32)
    return scores
