"""Lookup + convolutions + ReLU + max over positions, as an implicit matrix product.

Three launches, whatever the number of widths: `_prepare` packs the weights, `_score` multiplies
gathered rows by them and keeps each (text, filter)'s best key, and `_finish` adds bias and ReLU.
A maximum does not depend on the order of its atomics, so the result is deterministic.
"""

from collections.abc import Sequence
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastcnn_kernels.arithmetic import dot, narrow, operand
from fastcnn_kernels.bank import Bank, find_slab, group_of, make_bank, pick, weight_offsets
from fastcnn_kernels.runtime import cdiv, launch, launch_product
from fastcnn_kernels.texts import (
    CHECKED,
    check_ids,
    check_lengths,
    last_windows,
    load_rows,
    segment_places,
    source_rows,
)
from fastcnn_kernels.tiles import Tile, score_tile

_ELEMENTS = 1024  # for each program of the element-wise work
_LOWEST_KEY = tl.constexpr(-(2**63))
_INT32_MAX = tl.constexpr(2**31 - 1)


@triton.jit
def _make_keys(scores: tl.tensor, windows: tl.tensor) -> tl.tensor:
    """Integers ordered as the pooling is: NaN, then the higher score, then the first window."""
    bits = scores.to(tl.int32, bitcast=True)
    ordered = tl.where(scores == scores, bits ^ (bits >> 31 & _INT32_MAX), _INT32_MAX)
    return ordered.to(tl.int64) << 32 | (windows ^ _INT32_MAX).to(tl.int64)


@triton.jit
def _read_keys(keys: tl.tensor) -> tl.tuple:
    ordered = (keys >> 32).to(tl.int32)
    scores = (ordered ^ (ordered >> 31 & _INT32_MAX)).to(tl.float32, bitcast=True)
    return scores, keys.to(tl.int32) ^ _INT32_MAX


@triton.jit(do_not_specialize=["ids", "lengths", "batch", "length", "rows"])
def _prepare(
    packed: tl.tensor,
    keys: tl.tensor,
    weights: tl.tuple,
    ids: tl.tensor,
    lengths: tl.tensor,
    batch: tl.int32,
    length: tl.int32,
    rows: tl.int32,
    BANK: tl.constexpr,
    TILE: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    """Reset the keys, check the ids, and write the weights as [slab, step, filter, column]."""
    STEPS: tl.constexpr = (BANK.dim + TILE.columns - 1) // TILE.columns
    program = tl.program_id(0)
    at = program.to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    tl.store(keys + at, _LOWEST_KEY, at < batch.to(tl.int64) * BANK.features)
    if ids is not None:
        check_ids(ids, at, batch.to(tl.int64) * length, rows)
    if lengths is not None:
        check_lengths(lengths, at, batch)
    if program < BANK.slabs * STEPS:
        group, first, tap = find_slab(program // STEPS, BANK)
        filters, columns = tl.arange(0, TILE.filters), tl.arange(0, TILE.columns)
        offsets, exists = weight_offsets(
            group, first + filters, tap, program % STEPS * TILE.columns + columns, BANK
        )
        values = tl.load(pick(group, weights) + offsets, exists, other=0.0)
        packed += program.to(tl.int64) * (TILE.filters * TILE.columns)
        place = filters[:, None] * TILE.columns + columns[None, :]
        tl.store(packed + place, operand(values, TILE.dtype, TILE.tf32))


@triton.jit
def add_projections(
    sums: tl.tensor,
    table: tl.tensor,
    static_table: tl.tensor,
    rows: tl.tensor,
    packed: tl.tensor,
    slab: tl.tensor,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Add the product of `rows` with a slab of weights, packed as [slab, step, filter, column]."""
    STEPS: tl.constexpr = (DIM + TILE.columns - 1) // TILE.columns
    filters, columns = tl.arange(0, TILE.filters), tl.arange(0, TILE.columns)
    packed += slab.to(tl.int64) * (STEPS * TILE.filters * TILE.columns)
    places = filters[None, :] * TILE.columns + columns[:, None]
    for step in range(STEPS):
        at = step * TILE.columns + columns[None, :]
        x = operand(load_rows(table, static_table, rows[:, None], at, DIM), TILE.dtype, TILE.tf32)
        w = tl.load(packed + step * (TILE.filters * TILE.columns) + places)
        sums = dot(x, w, sums, TILE.tf32)
    return sums


@triton.jit(do_not_specialize=["ids", "lengths", "batch", "length", "rows"])
def _score(
    keys: tl.tensor,
    packed: tl.tensor,
    table: tl.tensor,
    static_table: tl.tensor,
    ids: tl.tensor,
    lengths: tl.tensor,
    batch: tl.int32,
    length: tl.int32,
    rows: tl.int32,
    BANK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    POSITIONS: tl.constexpr = TILE.segments * TILE.segment
    # Neighbouring programs gather the same rows, so these come from memory once.
    block = tl.program_id(0) % BANK.blocks
    first_segment = tl.program_id(0) // BANK.blocks * TILE.segments
    group = group_of(block, BANK.block_starts)
    block -= pick(group, BANK.block_starts)
    width = pick(group, BANK.widths)

    lanes = tl.arange(0, POSITIONS)
    texts, windows = segment_places(first_segment + lanes // TILE.segment, batch, TILE.segment)
    windows += lanes % TILE.segment
    counted = windows <= last_windows(lengths, texts, length, pick(group, BANK.reaches))
    starts = windows - pick(group, BANK.lefts)

    # A window that repeats the one before it cannot be the first maximum.
    fresh = windows == 0
    previous = source_rows(ids, texts, starts - 1, counted, length, rows)
    for tap in range(width):
        current = source_rows(ids, texts, starts + tap, counted, length, rows)
        fresh |= current != previous
        previous = current
    if tl.max(fresh.to(tl.int32)) == 0:
        return

    first_slab = pick(group, BANK.slab_starts) + block * width
    scores = tl.full((POSITIONS, TILE.filters), 0.0, tl.float32)
    for tap in range(width):
        found = source_rows(ids, texts, starts + tap, counted, length, rows)
        scores = add_projections(
            scores, table, static_table, found, packed, first_slab + tap, BANK.dim, TILE
        )

    candidates = tl.where(counted[:, None], _make_keys(scores, windows[:, None]), _LOWEST_KEY)
    best = tl.max(tl.reshape(candidates, (TILE.segments, TILE.segment, TILE.filters)), 1)
    owners, _ = segment_places(first_segment + tl.arange(0, TILE.segments), batch, TILE.segment)
    filters = block * TILE.filters + tl.arange(0, TILE.filters)
    keys += owners.to(tl.int64)[:, None] * BANK.features + pick(group, BANK.feature_starts)
    wanted = (filters < pick(group, BANK.counts))[None, :] & (best != _LOWEST_KEY)
    tl.atomic_max(keys + filters[None, :], best, wanted, sem="relaxed")


@triton.jit(do_not_specialize=["batch"])
def _finish(
    features: tl.tensor,
    windows: tl.tensor,
    keys: tl.tensor,
    biases: tl.tuple,
    batch: tl.int32,
    BANK: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    inside = at < batch.to(tl.int64) * BANK.features
    scores, winners = _read_keys(tl.load(keys + at, inside, other=0))
    if biases is not None:
        feature = (at % BANK.features).to(tl.int32)
        for i in tl.static_range(len(biases)):
            index = feature - BANK.feature_starts[i]
            own = (index >= 0) & (index < BANK.counts[i])
            scores += tl.load(biases[i] + index, own, other=0.0).to(tl.float32)
    dead = scores <= 0
    tl.store(features + at, narrow(tl.where(dead, 0.0, scores), features.dtype.element_ty), inside)
    tl.store(windows + at, tl.where(dead, -1, winners), inside)


@cache
def plan(
    shapes: tuple[torch.Size, ...],
    padding: tuple[int, ...],
    dim: int,
    itemsize: int,
    tables: int,
    dtype: torch.dtype,
    tf32: bool,
) -> tuple[Bank, Tile]:
    tile = score_tile(max(shape[0] for shape in shapes), itemsize, tables, dtype, tf32)
    return make_bank(shapes, padding, dim, tile.filters), tile


def prepare(
    keys: Tensor,
    weights: Sequence[Tensor],
    texts: tuple[Tensor | None, Tensor | None, int, int, int],
    bank: Bank,
    tile: Tile,
    dtype: torch.dtype,
) -> Tensor:
    """Return the packed weights. `texts` is the ids, lengths, batch, length and table's rows."""
    batch, length = texts[2:4]
    pieces = bank.slabs * cdiv(bank.dim, tile.columns)
    packed = keys.new_empty(pieces * tile.filters * tile.columns, dtype=dtype)
    programs = max(pieces, cdiv(batch * max(bank.features, length), _ELEMENTS))
    arguments = (packed, keys, tuple(weights), *texts, bank, tile, _ELEMENTS)
    launch(_prepare, programs, *arguments, **CHECKED)
    return packed


def conv_pool_forward(
    features: Tensor,
    windows: Tensor,
    ids: Tensor | None,
    table: Tensor,
    static_table: Tensor | None,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    lengths: Tensor | None,
    padding: Sequence[int],
    tf32: bool,
) -> None:
    """Fill `features` and `windows`, multiplying in the features' dtype."""
    batch, length = table.shape[:2] if ids is None else ids.shape
    texts = (ids, lengths, batch, length, table.shape[0])
    source = (table.shape[-1], table.itemsize, 1 if static_table is None else 2)
    shapes = tuple(weight.shape for weight in weights)
    bank, tile = plan(shapes, tuple(padding), *source, features.dtype, tf32)

    keys = torch.empty_like(windows, dtype=torch.int64)
    packed = prepare(keys, weights, texts, bank, tile, features.dtype)

    segments = batch * (max(length + bank.reach, 0) // tile.segment + 1)
    programs = cdiv(segments, tile.segments) * bank.blocks
    tensors = (keys, packed, table, static_table)
    launch_product(_score, programs, tile, *tensors, *texts, bank, tile)

    programs = cdiv(batch * bank.features, _ELEMENTS)
    launch(
        _finish, programs, features, windows, keys, tuple(biases) or None, batch, bank, _ELEMENTS
    )
