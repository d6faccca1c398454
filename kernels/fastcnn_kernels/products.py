"""The products of staged rows with packed weights (see `staging`), on tensor cores."""

import triton
import triton.language as tl

from fastcnn_kernels.arithmetic import dot, narrow
from fastcnn_kernels.bank import Bank, group_of, pick, row_places
from fastcnn_kernels.keys import best_keys
from fastcnn_kernels.runtime import cdiv
from fastcnn_kernels.texts import source_rows, used_length
from fastcnn_kernels.tiles import Tile

# Windows in a segment: one warp's rows of a tensor-core product, and a fine grain for padding.
_SEGMENT = tl.constexpr(16)


def projection_tiles(rows: int, bank: Bank, tile: Tile) -> int:
    return cdiv(rows, tile.rows) * cdiv(bank.row_size, tile.filters)


def score_tiles(batch: int, length: int, bank: Bank, tile: Tile) -> int:
    segments = batch * (max(length + bank.reach, 0) // _SEGMENT.value + 1)
    return cdiv(segments * _SEGMENT.value, tile.rows) * bank.blocks


@triton.jit
def _add_products(
    sums: tl.tensor,
    staged: tl.tensor,
    rows: tl.tensor,
    packed: tl.tensor,
    first_place: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """sums[rows x filters] += staged[rows] * packed[first_place:]^T, where row -1 is zeros."""
    columns = tl.arange(0, TILE.columns)
    staged += rows.to(tl.int64)[:, None] * TILE.padded_dim + columns[None, :]
    places = first_place + tl.arange(0, TILE.filters).to(tl.int64)
    packed += places[None, :] * TILE.padded_dim + columns[:, None]
    for step in range(0, TILE.padded_dim, TILE.columns):
        x = tl.load(staged + step, (rows >= 0)[:, None], other=0.0)
        sums = dot(x, tl.load(packed + step), sums, TILE)
    return sums


@triton.jit
def project(
    projections: tl.tensor,
    staged: tl.tensor,
    packed: tl.tensor,
    count: tl.tensor,
    BANK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A row of projections for each of the first `count` staged rows. Any grid covers them."""
    BLOCKS: tl.constexpr = (BANK.row_size + TILE.filters - 1) // TILE.filters
    tiles = (count + TILE.rows - 1) // TILE.rows * BLOCKS
    for index in range(tl.program_id(0), tiles, tl.num_programs(0)):
        rows = index // BLOCKS * TILE.rows + tl.arange(0, TILE.rows)
        first_place = index % BLOCKS * TILE.filters
        sums = tl.full((TILE.rows, TILE.filters), 0.0, tl.float32)
        sums = _add_products(sums, staged, tl.minimum(rows, count - 1), packed, first_place, TILE)
        places = first_place + tl.arange(0, TILE.filters)
        at = projections + rows.to(tl.int64)[:, None] * BANK.row_size + places[None, :]
        wanted = (rows < count)[:, None] & (places < BANK.row_size)[None, :]
        tl.store(at, narrow(sums, projections.dtype.element_ty), wanted)


@triton.jit
def _segment_windows(
    segments: tl.tensor,
    offsets: tl.tensor,
    lengths: tl.tensor,
    batch: tl.tensor,
    length: tl.tensor,
    reach: tl.tensor,
) -> tl.tuple:
    """Each one's text and window, and whether that exists. Past the last, it is the last again.

    All texts' first segments come first, then their second ones, so that padding fills whole tiles.
    """
    texts, windows = segments % batch, segments // batch * _SEGMENT + offsets
    last = tl.maximum(used_length(lengths, texts, length) + reach, 0)
    return texts, tl.minimum(windows, last), windows <= last


@triton.jit
def score(
    keys: tl.tensor,
    staged: tl.tensor,
    packed: tl.tensor,
    slots: tl.tensor,
    ids: tl.tensor,
    lengths: tl.tensor,
    batch: tl.tensor,
    length: tl.tensor,
    tokens: tl.tensor,
    tiles: tl.tensor,
    BANK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Multiply the rows of one tile's windows, and raise each (text, filter)'s key to the best."""
    SEGMENTS: tl.constexpr = TILE.rows // _SEGMENT
    index = tl.program_id(0)
    if index < tiles:
        # Neighbouring programs gather the same rows, so these come from memory once.
        block, first_segment = index % BANK.blocks, index // BANK.blocks * SEGMENTS
        group = group_of(block, BANK.block_starts)
        first_filter = (block - pick(group, BANK.block_starts)) * TILE.filters
        width, reach = pick(group, BANK.widths), pick(group, BANK.reaches)
        lanes = tl.arange(0, TILE.rows)
        texts, windows, exists = _segment_windows(
            lanes // _SEGMENT + first_segment, lanes % _SEGMENT, lengths, batch, length, reach
        )
        starts = windows - pick(group, BANK.lefts)

        # A window that repeats the one before it cannot be the first maximum.
        fresh = exists & (windows == 0)
        previous = source_rows(ids, texts, starts - 1, exists, length, tokens)
        for tap in range(width):
            current = source_rows(ids, texts, starts + tap, exists, length, tokens)
            fresh |= current != previous
            previous = current

        if tl.max(fresh.to(tl.int32)) > 0:
            scores = tl.full((TILE.rows, TILE.filters), 0.0, tl.float32)
            for tap in range(width):
                if slots is None:
                    rows = source_rows(None, texts, starts + tap, True, length, tokens)
                else:
                    rows = source_rows(ids, texts, starts + tap, True, length, tokens)
                    rows = tl.load(slots + rows, rows >= 0, other=-1)
                first_place, _ = row_places(group, first_filter, tap, BANK)
                scores = _add_products(scores, staged, rows, packed, first_place, TILE)

            by_segment = tl.reshape(scores, (SEGMENTS, _SEGMENT, TILE.filters))
            offsets = tl.arange(0, _SEGMENT)[None, :, None]
            owners, firsts, live = _segment_windows(
                tl.arange(0, SEGMENTS) + first_segment, 0, lengths, batch, length, reach
            )
            best = best_keys(by_segment, offsets, 1) - firsts[:, None]  # earlier is higher
            filters = first_filter + tl.arange(0, TILE.filters)
            at = keys + owners.to(tl.int64)[:, None] * BANK.features + filters[None, :]
            wanted = live[:, None] & (filters < pick(group, BANK.counts))[None, :]
            tl.atomic_max(at + pick(group, BANK.feature_starts), best, wanted, sem="relaxed")
