"""Lookup + convolutions + ReLU + max over positions.

`_prepare` packs the weights. On the direct route `_score` multiplies gathered rows by them. On the
projected route a library multiplies the whole table, and `_score_projected` adds up its rows.
Both keep each (text, filter)'s best key, and `_finish` adds bias and ReLU. A maximum does not
depend on the order of its atomics, so the result is deterministic.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastcnn_kernels import products, routes
from fastcnn_kernels.arithmetic import dot, narrow, operand
from fastcnn_kernels.bank import (
    Bank,
    find_slab,
    group_of,
    make_bank,
    pick,
    row_places,
    weight_offsets,
)
from fastcnn_kernels.projections import WARPS, pooling_programs, program_windows, window_sums
from fastcnn_kernels.runtime import Kernel, cdiv, product_kernel
from fastcnn_kernels.texts import (
    CHECKED,
    Inputs,
    Texts,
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
    AS_MATRIX: tl.constexpr,
) -> None:
    """Reset the keys, check the ids, and pack the weights.

    They become [slab, step, filter, column], or AS_MATRIX [place in a row of projections, column].
    """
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
        own_columns = program % STEPS * TILE.columns + columns
        offsets, exists = weight_offsets(group, first + filters, tap, own_columns, BANK)
        values = tl.load(pick(group, weights) + offsets, exists, other=0.0)
        if AS_MATRIX:
            places, held = row_places(group, first + filters, tap, BANK)
            place = places.to(tl.int64)[:, None] * BANK.dim + own_columns[None, :]
            wanted = held[:, None] & (own_columns < BANK.dim)[None, :]
            tl.store(packed + place, values.to(tl.float32), wanted)
        else:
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
        sums = dot(x, w, sums, TILE)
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


@triton.jit(do_not_specialize=["ids", "lengths", "batch", "length", "rows"])
def _score_projected(
    keys: tl.tensor,
    projections: tl.tensor,
    ids: tl.tensor,
    lengths: tl.tensor,
    batch: tl.int32,
    length: tl.int32,
    rows: tl.int32,
    BANK: tl.constexpr,
) -> None:
    text, group, filters, windows, has_windows = program_windows(lengths, batch, length, BANK)
    if has_windows:
        sums = window_sums(
            projections, None, None, ids, text, windows, group, filters, length, rows, rows, BANK
        )
        best = tl.max(_make_keys(sums, windows[:, None]), 0)
        keys += text.to(tl.int64) * BANK.features + pick(group, BANK.feature_starts)
        tl.atomic_max(keys + filters, best, filters < pick(group, BANK.counts), sem="relaxed")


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


class Packer:
    """Launches `_prepare`."""

    def __init__(self, bank: Bank, tile: Tile, dtype: torch.dtype, as_matrix: bool = False) -> None:
        constants = {"BANK": bank, "TILE": tile, "ELEMENTS": _ELEMENTS, "AS_MATRIX": as_matrix}
        self._kernel, self._dtype = Kernel(_prepare, **constants, **CHECKED), dtype
        self._features, self._pieces = bank.features, bank.slabs * cdiv(bank.dim, tile.columns)
        self._size = self._pieces * tile.filters * tile.columns
        if as_matrix:
            self._size = bank.row_size * bank.dim

    def __call__(self, keys: Tensor, weights: Sequence[Tensor], texts: Texts) -> Tensor:
        _, _, batch, length, _ = texts
        packed = keys.new_empty(self._size, dtype=self._dtype)
        programs = max(self._pieces, cdiv(batch * max(self._features, length), _ELEMENTS))
        self._kernel(programs, packed, keys, tuple(weights), *texts)
        return packed


class Forward:
    """The forward pass for tensors like these, at any batch size, length and number of rows."""

    def __init__(self, inputs: Inputs, dtype: torch.dtype, tf32: bool) -> None:
        _, table, static_table, weights, padding = inputs
        shapes, tables = [weight.shape for weight in weights], 1 if static_table is None else 2
        tile = score_tile(max(shape[0] for shape in shapes), table.dtype, tables, dtype, tf32)
        bank = make_bank(shapes, padding, table.shape[-1], tile.filters)
        self._bank, self._tile, self._tf32 = bank, tile, tf32
        self.features = bank.features
        self.route = routes.chooser(
            routes.Work(bank.dim, bank.row_size, dtype.itemsize, tf32).forward
        )
        self._pack = Packer(bank, tile, dtype)
        self._pack_matrix = Packer(bank, tile, torch.float32, as_matrix=True)
        self._score = product_kernel(_score, tile, BANK=bank)
        self._score_projected = Kernel(_score_projected, BANK=bank, num_warps=WARPS)
        self._finish = Kernel(_finish, BANK=bank, ELEMENTS=_ELEMENTS)

    def __call__(
        self,
        route: str,
        features: Tensor,
        windows: Tensor,
        inputs: Inputs,
        biases: Sequence[Tensor],
        lengths: Tensor | None,
    ) -> None:
        """Fill `features` and `windows`."""
        ids, table, static_table, weights, _ = inputs
        bank, tile, shape = self._bank, self._tile, table.shape
        batch, length = shape[:2] if ids is None else ids.shape
        texts = (ids, lengths, batch, length, shape[0])
        keys = torch.empty_like(windows, dtype=torch.int64)
        if route == routes.PROJECTED:
            matrix = self._pack_matrix(keys, weights, texts).view(bank.row_size, bank.dim)
            vectors = products.float32_vectors(table, static_table)
            projections = products.row_products(vectors, matrix, self._tf32)
            self._score_projected(pooling_programs(batch, length, bank), keys, projections, *texts)
        else:
            packed = self._pack(keys, weights, texts)
            segments = batch * (max(length + bank.reach, 0) // tile.segment + 1)
            programs = cdiv(segments, tile.segments) * bank.blocks
            self._score(programs, keys, packed, table, static_table, *texts)
        programs = cdiv(batch * bank.features, _ELEMENTS)
        self._finish(programs, features, windows, keys, tuple(biases) or None, batch)
