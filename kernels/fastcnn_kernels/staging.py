"""The first kernel of a forward pass: it copies both operands into the form that tensor cores read.

The copies are rounded, and their rows padded with zeros to whole steps of the product. So the
product reads them straight from shared memory, whatever the table's type, width and alignment.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastcnn_kernels.arithmetic import operand
from fastcnn_kernels.bank import Bank, find_place
from fastcnn_kernels.keys import LOWEST_KEY
from fastcnn_kernels.runtime import Kernel, cdiv
from fastcnn_kernels.texts import CHECKED, Texts, check_ids, check_lengths, load_rows
from fastcnn_kernels.tiles import Tile

# `slots` holds each token's row, or one of these. Its last entry counts the rows up from NO_ROW.
NO_ROW, _CLAIMED = tl.constexpr(-2), tl.constexpr(-1)
_ROWS, _KEYS = tl.constexpr(16), tl.constexpr(1024)  # for each program
_MOST_COLUMNS = 512  # in one step


def new_slots(ids: Tensor, tokens: int) -> Tensor:
    return ids.new_full((tokens + 1,), NO_ROW.value, dtype=torch.int32)


@triton.jit
def claimed_rows(slots: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """How many tokens have been given a row. The host never learns it."""
    return tl.load(slots + tokens) - NO_ROW


@triton.jit
def _claim(
    slots: tl.tensor, found: tl.tensor, wanted: tl.tensor, tokens: tl.tensor, first_slot: tl.tensor
) -> tl.tensor:
    """Give a row to each token that has none. Returns it at one of the token's positions, or -1."""
    # A plain load first would spare atomics, but threads that hold copies of one position could
    # then see different values. Triton shares an atomic's result among them.
    claim = tl.full((_ROWS,), _CLAIMED, tl.int32)
    won = wanted & (tl.atomic_max(slots + found, claim, wanted, sem="relaxed") == NO_ROW)
    ones = won.to(tl.int32)
    count = tl.sum(ones)
    first = tl.atomic_add(slots + tokens, count, count > 0, sem="relaxed") - NO_ROW
    rows = first + tl.cumsum(ones, 0) - 1
    tl.atomic_max(slots + found, first_slot + rows, won, sem="relaxed")
    return tl.where(won, rows, -1)


@triton.jit
def _pack_weights(
    packed: tl.tensor,
    weights: tl.tuple,
    first: tl.tensor,
    BANK: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """As [place in a row of projections, column]."""
    places = first + tl.arange(0, _ROWS)[:, None]
    for i in tl.static_range(len(weights)):
        if (first + _ROWS > BANK.row_starts[i]) & (first < BANK.row_starts[i + 1]):
            group, tap, filters = find_place(places, BANK)
            own = (group == i) & (places < BANK.row_size)
            starts = filters.to(tl.int64) * (BANK.widths[i] * BANK.dim) + tap * BANK.tap_strides[i]
            for step in range(0, TILE.padded_dim, COLUMNS):
                columns = step + tl.arange(0, COLUMNS)[None, :]
                exists = own & (filters < BANK.counts[i]) & (columns < BANK.dim)
                values = tl.load(
                    weights[i] + starts + columns * BANK.column_strides[i], exists, 0.0
                )
                at = packed + places.to(tl.int64) * TILE.padded_dim + columns
                tl.store(
                    at, operand(values, TILE.dtype, TILE.tf32), own & (columns < TILE.padded_dim)
                )


@triton.jit(do_not_specialize=["ids", "lengths", "batch", "length", "tokens", "first_slot"])
def _stage(
    staged: tl.tensor,
    packed: tl.tensor,
    keys: tl.tensor,
    slots: tl.tensor,
    table: tl.tensor,
    static_table: tl.tensor,
    weights: tl.tuple,
    ids: tl.tensor,
    lengths: tl.tensor,
    batch: tl.int32,
    length: tl.int32,
    tokens: tl.int32,
    first_slot: tl.int32,
    BANK: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Fill `packed`, reset `keys`, check the texts and fill `staged`. Any of them may be absent.

    `staged` gets a row for each position or, given `slots`, for each token that has no row yet.
    """
    program = tl.program_id(0)
    if keys is not None:
        places = program.to(tl.int64) * _KEYS + tl.arange(0, _KEYS)
        tl.store(keys + places, LOWEST_KEY, places < batch.to(tl.int64) * BANK.features)
    if packed is not None:
        if program < (BANK.row_size + _ROWS - 1) // _ROWS:
            _pack_weights(packed, weights, program * _ROWS, BANK, TILE, COLUMNS)
        program -= (BANK.row_size + _ROWS - 1) // _ROWS

    positions = batch * length
    if (program >= 0) & (program <= tl.maximum(positions, batch) // _ROWS):
        at = program * _ROWS + tl.arange(0, _ROWS)
        if lengths is not None:
            check_lengths(lengths, at, batch)
        sources = tl.where(at < positions, at, -1)
        targets = sources
        if ids is not None:
            check_ids(ids, at, positions, tokens)
            found = tl.load(ids + at, at < positions, other=-1)
            sources = tl.where((found >= 0) & (found < tokens), found.to(tl.int32), -1)
            if slots is not None:
                # A run of padding would queue for one slot.
                repeats = found == tl.load(ids + at - 1, (at > 0) & (at < positions), other=-1)
                targets = _claim(slots, sources, (sources >= 0) & ~repeats, tokens, first_slot)
                sources = tl.where(targets >= 0, sources, -1)
        for step in range(0, TILE.padded_dim, COLUMNS):
            columns = step + tl.arange(0, COLUMNS)[None, :]
            values = load_rows(table, static_table, sources[:, None], columns, BANK.dim)
            place = staged + targets.to(tl.int64)[:, None] * TILE.padded_dim + columns
            wanted = (targets >= 0)[:, None] & (columns < TILE.padded_dim)
            tl.store(place, operand(values, TILE.dtype, TILE.tf32), wanted)


class Stager:
    """Launches `_stage`, with the same tensors absent in every call."""

    def __init__(self, bank: Bank, tile: Tile, dtype: torch.dtype) -> None:
        columns = min(triton.next_power_of_2(tile.padded_dim), _MOST_COLUMNS)
        self._kernel = Kernel(_stage, BANK=bank, TILE=tile, COLUMNS=columns, num_warps=8, **CHECKED)
        self._bank, self._padded_dim, self._dtype = bank, tile.padded_dim, dtype
        # The last tile reads past the filters. What it finds there goes into no result.
        self._packed_size = (bank.row_size + tile.filters) * tile.padded_dim

    def __call__(
        self,
        table: Tensor,
        texts: Texts,
        rows: int,
        *,
        static_table: Tensor | None = None,
        weights: Sequence[Tensor] | None = None,
        keys: Tensor | None = None,
        slots: Tensor | None = None,
        first_slot: int = 0,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the staged rows, of which there are at most `rows`, and the packed weights."""
        _, _, batch, length, _ = texts
        staged, packed = table.new_empty(rows * self._padded_dim, dtype=self._dtype), None
        programs = cdiv(batch * max(length, 1), _ROWS.value)
        if weights is not None:
            weights = tuple(weights)
            packed = staged.new_empty(self._packed_size)
            programs += cdiv(self._bank.row_size, _ROWS.value)
        if keys is not None:
            programs = max(programs, cdiv(batch * self._bank.features, _KEYS.value))
        tensors = (staged, packed, keys, slots, table, static_table, weights)
        self._kernel(programs, *tensors, *texts, first_slot)
        return staged, packed
