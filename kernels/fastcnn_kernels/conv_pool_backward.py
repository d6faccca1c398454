"""The gradients of lookup + convolutions + ReLU + max, from the winning windows alone.

`_filter_grads` gathers each filter's winning rows and sums them over the batch in a fixed order.
The input's gradient has two routes. For long texts the same kernel scatters each winner's weights
with atomics. For short ones `_input_grad` multiplies on tensor cores, with the feature maps'
gradient built in registers; it writes each position once, so it is also the deterministic route.
"""

from collections.abc import Sequence
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastcnn_kernels import tiles
from fastcnn_kernels.arithmetic import dot, narrow, operand
from fastcnn_kernels.bank import Bank, find_slab, make_bank, pick, weight_offsets
from fastcnn_kernels.runtime import cdiv, launch, launch_product, register_limit
from fastcnn_kernels.texts import load_rows, segment_places, source_rows

_VARYING = ["grad", "windows", "ids", "batch", "length", "rows", "padding_idx"]


@triton.jit
def _winners(
    grad: tl.tensor,
    windows: tl.tensor,
    texts: tl.tensor,
    features: tl.tensor,
    wanted: tl.tensor,
    BANK: tl.constexpr,
) -> tl.tuple:
    """The gradient behind ReLU and the windows that it flows to, at texts and features."""
    at = texts.to(tl.int64) * BANK.features + features
    winners = tl.load(windows + at, wanted, other=-1)
    flowing = tl.load(grad + at, wanted, other=0.0).to(tl.float32)
    return tl.where(winners >= 0, flowing, 0.0), winners


@triton.jit
def _target_rows(
    found: tl.tensor,
    texts: tl.tensor,
    positions: tl.tensor,
    length: tl.tensor,
    padding_idx: tl.tensor,
    BY_TOKEN: tl.constexpr,
) -> tl.tensor:
    """The row of the input's gradient for each position, given its source row; -1 for none."""
    target = found if BY_TOKEN else texts * length + positions
    return tl.where((found >= 0) & (found != padding_idx), target, -1)


@triton.jit(do_not_specialize=[*_VARYING, "scatter"])
def _filter_grads(
    weight_grads: tl.tuple,
    bias_grad: tl.tensor,
    input_grad: tl.tensor,
    transposed: tl.tensor,
    weights: tl.tuple,
    table: tl.tensor,
    static_table: tl.tensor,
    grad: tl.tensor,
    windows: tl.tensor,
    ids: tl.tensor,
    batch: tl.int32,
    length: tl.int32,
    rows: tl.int32,
    padding_idx: tl.int32,
    scatter: tl.int32,
    BANK: tl.constexpr,
    TILE: tl.constexpr,
    TRAINED: tl.constexpr,
    BY_TOKEN: tl.constexpr,
    TEXTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program for some columns of a slab. TRAINED is each width's filters, or 0 if frozen."""
    slab, first_column = tl.program_id(0) % BANK.slabs, tl.program_id(0) // BANK.slabs * COLUMNS
    group, first, tap = find_slab(slab, BANK)
    filters, columns = first + tl.arange(0, BANK.block), first_column + tl.arange(0, COLUMNS)
    shift = tap - pick(group, BANK.lefts)

    # Flat, so that each thread holds several texts of one filter and sums them in registers.
    pairs = tl.arange(0, TEXTS * BANK.block)
    pair_filters = first + pairs % BANK.block
    pair_features = pick(group, BANK.feature_starts) + pair_filters
    pair_texts = tl.where(pair_filters < pick(group, BANK.counts), pairs // BANK.block, batch)

    trained, owns_bias = pick(group, TRAINED), tap + first_column == 0
    if (trained > 0) | owns_bias:
        totals = tl.full((BANK.block, COLUMNS), 0.0, tl.float32)
        bias_totals = tl.full((TEXTS * BANK.block,), 0.0, tl.float32)
        flowing, winners = _winners(
            grad, windows, pair_texts, pair_features, pair_texts < batch, BANK
        )
        for start in range(0, batch, TEXTS):
            texts = start + pair_texts
            live = (flowing != 0) & (pair_filters < trained)
            found = source_rows(ids, texts, winners + shift, live, length, rows)
            # Windows, ids and rows are three loads in a chain; the first is made a step early.
            texts += TEXTS
            upcoming, winners = _winners(grad, windows, texts, pair_features, texts < batch, BANK)
            x = load_rows(table, static_table, found[:, None], columns[None, :], BANK.dim)
            products = flowing[:, None] * x.to(tl.float32)
            totals += tl.sum(tl.reshape(products, (TEXTS, BANK.block, COLUMNS)), 0)
            bias_totals += flowing
            flowing = upcoming
        weight_grad = pick(group, weight_grads)
        offsets, exists = weight_offsets(group, filters, tap, columns, BANK)
        total = narrow(totals, weight_grad.dtype.element_ty)
        tl.store(weight_grad + offsets, total, exists & (filters < trained)[:, None])
        if bias_grad is not None:
            bias_total = tl.sum(tl.reshape(bias_totals, (TEXTS, BANK.block)), 0)
            bias_at = bias_grad + pick(group, BANK.feature_starts) + filters
            owned = filters < tl.where(owns_bias, pick(group, BANK.counts), 0)
            tl.store(bias_at, narrow(bias_total, bias_grad.dtype.element_ty), owned)

    if input_grad is not None:
        offsets, exists = weight_offsets(group, filters, tap, columns, BANK)
        w = tl.load(pick(group, weights) + offsets, exists, other=0.0)
        if scatter != 0:
            copies = tl.broadcast_to(w.to(tl.float32)[None, :, :], (TEXTS, BANK.block, COLUMNS))
            pair_weights = tl.reshape(copies, (TEXTS * BANK.block, COLUMNS))
            for start in range(0, batch, TEXTS):
                texts = start + pair_texts
                flowing, winners = _winners(
                    grad, windows, texts, pair_features, texts < batch, BANK
                )
                positions = winners + shift
                found = source_rows(ids, texts, positions, flowing != 0, length, rows)
                target = _target_rows(found, texts, positions, length, padding_idx, BY_TOKEN)
                place = input_grad + target.to(tl.int64)[:, None] * BANK.dim + columns[None, :]
                wanted = (target >= 0)[:, None] & (columns < BANK.dim)[None, :]
                tl.atomic_add(place, flowing[:, None] * pair_weights, wanted, sem="relaxed")
        else:
            # [column, slab, filter]: TF32 tensor cores want the summed index contiguous.
            depths = slab * BANK.block + tl.arange(0, BANK.block)
            at = columns.to(tl.int64)[None, :] * (BANK.slabs * BANK.block) + depths[:, None]
            rounded = operand(w, TILE.dtype, TILE.tf32)
            tl.store(transposed + at, rounded, (columns < BANK.dim)[None, :])


@triton.jit
def _repeat(values: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """A row for each segment becomes a row for each of its positions."""
    repeated = tl.broadcast_to(values[:, None, :], (TILE.segments, TILE.segment, TILE.filters))
    return tl.reshape(repeated, (TILE.segments * TILE.segment, TILE.filters))


@triton.jit(do_not_specialize=_VARYING)
def _input_grad(
    input_grad: tl.tensor,
    transposed: tl.tensor,
    grad: tl.tensor,
    windows: tl.tensor,
    ids: tl.tensor,
    batch: tl.int32,
    length: tl.int32,
    rows: tl.int32,
    padding_idx: tl.int32,
    BANK: tl.constexpr,
    TILE: tl.constexpr,
    BY_TOKEN: tl.constexpr,
) -> None:
    COLUMN_BLOCKS: tl.constexpr = (BANK.dim + TILE.columns - 1) // TILE.columns
    POSITIONS: tl.constexpr = TILE.segments * TILE.segment
    DEPTH: tl.constexpr = BANK.slabs * BANK.block
    first_segment = tl.program_id(0) // COLUMN_BLOCKS * TILE.segments
    columns = tl.program_id(0) % COLUMN_BLOCKS * TILE.columns + tl.arange(0, TILE.columns)

    lanes = tl.arange(0, POSITIONS)
    segments = first_segment + tl.arange(0, TILE.segments)[:, None]
    owners, firsts = segment_places(segments, batch, TILE.segment)
    # No window wins inside a run of padding, so tiles past every text's last winner are skipped.
    latest = tl.full((TILE.segments, 256), -1, tl.int32)
    for start in range(0, BANK.features, 256):
        scanned = start + tl.arange(0, 256)[None, :]
        _, seen = _winners(grad, windows, owners, scanned, scanned < BANK.features, BANK)
        latest = tl.maximum(latest, seen)
    if tl.max(latest + BANK.widest - firsts) <= 0:
        return

    steps = tl.arange(0, TILE.filters)
    transposed += columns.to(tl.int64)[None, :] * DEPTH + steps[:, None]
    totals = tl.full((POSITIONS, TILE.columns), 0.0, tl.float32)
    for group in tl.static_range(len(BANK.widths)):
        first_slab, end_slab = BANK.slab_starts[group], BANK.slab_starts[group + 1]
        for depth in range(0, (end_slab - first_slab) * BANK.block, TILE.filters):
            block = depth // BANK.block // BANK.widths[group]
            shift = depth // BANK.block % BANK.widths[group] - BANK.lefts[group]
            filters = block * BANK.block + depth % BANK.block + steps[None, :]
            features, real = filters + BANK.feature_starts[group], filters < BANK.counts[group]
            flowing, winners = _winners(grad, windows, owners, features, real, BANK)
            hit = _repeat(winners + shift - firsts, TILE) == lanes[:, None] % TILE.segment
            maps = tl.where(hit, _repeat(operand(flowing, tl.float32, TILE.tf32), TILE), 0.0)
            at = transposed + (first_slab * BANK.block + depth)
            w = tl.load(at, (columns < BANK.dim)[None, :], other=0.0)
            totals = dot(narrow(maps, TILE.dtype), w, totals, TILE.tf32)

    texts, positions = segment_places(first_segment + lanes // TILE.segment, batch, TILE.segment)
    positions += lanes % TILE.segment
    found = source_rows(ids, texts, positions, positions < length, length, rows)
    target = _target_rows(found, texts, positions, length, padding_idx, BY_TOKEN)
    if BY_TOKEN:
        # Most positions of a run of padding win nothing, and would all queue for one row.
        target = tl.where(tl.max((totals != 0).to(tl.int32), 1) > 0, target, -1)
    input_grad += target.to(tl.int64)[:, None] * BANK.dim + columns[None, :]
    wanted = (target >= 0)[:, None] & (columns < BANK.dim)[None, :]
    if BY_TOKEN:
        tl.atomic_add(input_grad, totals, wanted, sem="relaxed")
    else:
        tl.store(input_grad, totals, wanted)


@cache
def _plan(
    shapes: tuple[torch.Size, ...],
    padding: tuple[int, ...],
    dim: int,
    dtype: torch.dtype,
    tf32: bool,
) -> tuple[Bank, tiles.Tile]:
    return make_bank(shapes, padding, dim, tiles.GATHER_FILTERS), tiles.input_grad_tile(dtype, tf32)


def conv_pool_backward(
    weight_grads: Sequence[Tensor | None],
    bias_grad: Tensor | None,
    input_grad: Tensor | None,
    by_token: bool,
    grad: Tensor,
    windows: Tensor,
    ids: Tensor | None,
    table: Tensor,
    static_table: Tensor | None,
    weights: Sequence[Tensor],
    padding: Sequence[int],
    padding_idx: int,
    tf32: bool,
) -> None:
    """Fill the gradients that are given.

    `input_grad` arrives as float32 zeros, with a row for each token or else for each position.
    """
    batch, length = table.shape[:2] if ids is None else ids.shape
    shapes = tuple(weight.shape for weight in weights)
    bank, tile = _plan(shapes, tuple(padding), table.shape[-1], grad.dtype, tf32)
    tensor_cores = tiles.uses_tensor_cores(grad.dtype, tf32)
    deterministic = torch.are_deterministic_algorithms_enabled()
    scatter = not deterministic and (not tensor_cores or length >= tiles.SCATTER_FROM_LENGTH)

    transposed = None if input_grad is None else grad.new_empty(bank.dim, bank.slabs * bank.block)
    trained = tuple(0 if g is None else g.shape[0] for g in weight_grads)
    # A frozen weight stands in for its gradient, which is never written.
    targets = tuple(w if g is None else g for w, g in zip(weights, weight_grads, strict=True))
    shared = (grad, windows, ids, batch, length, table.shape[0], padding_idx)
    launch(
        _filter_grads,
        bank.slabs * cdiv(bank.dim, tiles.GATHER_COLUMNS),
        *(targets, bias_grad, input_grad, transposed, tuple(weights), table, static_table),
        *(*shared, int(scatter), bank, tile, trained, by_token),
        *(tiles.GATHER_TEXTS, tiles.GATHER_COLUMNS),
        num_warps=tiles.GATHER_WARPS,
        maxnreg=register_limit(on_hopper=None),
    )
    if input_grad is not None and (tensor_cores or deterministic):
        # Long texts launch no programs but do compile, so that a later short one does not pause.
        segments = 0 if scatter else batch * cdiv(length, tile.segment)
        programs = cdiv(segments, tile.segments) * cdiv(bank.dim, tile.columns)
        arguments = (input_grad, transposed, *shared, bank, tile, by_token)
        launch_product(_input_grad, programs, tile, *arguments)
