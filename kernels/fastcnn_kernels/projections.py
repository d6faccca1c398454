"""Scoring windows from rows of projections (see `bank`): a window is the sum of one row per tap."""

import triton
import triton.language as tl

from fastcnn_kernels.bank import Bank, group_of, pick, row_places
from fastcnn_kernels.texts import last_windows, source_rows

WARPS = 8
_WINDOWS = tl.constexpr(32)


def pooling_programs(batch: int, length: int, bank: Bank) -> int:
    """One for each block of filters and run of windows of each text."""
    return batch * (max(length + bank.reach, 0) // _WINDOWS.value + 1) * bank.blocks


@triton.jit
def program_windows(
    lengths: tl.tensor, batch: tl.tensor, length: tl.tensor, BANK: tl.constexpr
) -> tl.tuple:
    """This program's text, width (as an index), filters and windows, and whether any count."""
    block, piece = tl.program_id(0) % BANK.blocks, tl.program_id(0) // BANK.blocks
    text, first_window = piece % batch, piece // batch * _WINDOWS
    group = group_of(block, BANK.block_starts)
    last = last_windows(lengths, text, length, pick(group, BANK.reaches))
    windows = tl.minimum(first_window + tl.arange(0, _WINDOWS), last)  # repeats change no maximum
    filters = (block - pick(group, BANK.block_starts)) * BANK.block + tl.arange(0, BANK.block)
    return text, group, filters, windows, first_window <= last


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
) -> tl.tensor:
    """The scores [windows, filters], without the bias.

    `slots`, if given, holds each token's row. Rows from `tabulated` on are in `on_demand`.
    """
    scores = tl.full((_WINDOWS, BANK.block), 0.0, tl.float32)
    firsts = windows - pick(group, BANK.lefts)
    ends = firsts + pick(group, BANK.widths)
    for tap in tl.range(BANK.widest, loop_unroll_factor=min(BANK.widest, 5)):
        rows = source_rows(ids, text, firsts + tap, firsts + tap < ends, length, tokens)
        if slots is not None:
            rows = tl.load(slots + rows, rows >= 0, other=-1)
        places, held = row_places(group, filters, tap, BANK)
        rows, stored = rows[:, None], held[None, :]
        at = rows.to(tl.int64) * BANK.row_size + places[None, :]
        values = tl.load(projections + at, stored & (rows >= 0) & (rows < tabulated), other=0.0)
        if slots is not None:
            at -= tabulated.to(tl.int64) * BANK.row_size
            values = tl.load(on_demand + at, stored & (rows >= tabulated), other=values)
        scores += values.to(tl.float32)
    return scores
