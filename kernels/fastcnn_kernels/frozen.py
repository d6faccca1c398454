"""A frozen TextCNN, whose windows are sums of tabulated projections.

Tokens outside the table are projected once for each call, by the kernel that filled the table. The
host never learns how many there are: the grid covers the most there could be.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastcnn_kernels.arithmetic import narrow
from fastcnn_kernels.bank import Bank, find_slab, group_of, per_width, pick, starts
from fastcnn_kernels.conv_pool_forward import add_projections, plan, prepare
from fastcnn_kernels.runtime import cdiv, launch, launch_product
from fastcnn_kernels.texts import CHECKED, check_ids, check_lengths, last_windows, source_rows
from fastcnn_kernels.tiles import Tile

_MISSING, _CLAIMED = tl.constexpr(-2), tl.constexpr(-1)  # slots of tokens that have no row yet
_ELEMENTS = tl.constexpr(1024)
_WINDOWS = tl.constexpr(32)
_TEXTS, _CLASSES, _FEATURES = tl.constexpr(2), tl.constexpr(16), tl.constexpr(256)


@dataclass(frozen=True, eq=False)
class Row:
    """A token's projections, [width, tap, filter], with each tap's filters padded to 16 bytes."""

    pitches: tl.constexpr
    starts: tl.constexpr
    size: int


class Served(NamedTuple):
    projections: Tensor
    bias: Tensor
    class_weight: Tensor
    class_bias: Tensor
    tokens: int
    model: tuple[tuple[torch.Size, ...], tuple[int, ...], int, bool]  # the arguments of `_plan`
    # Only if some tokens are not tabulated:
    slots: Tensor | None  # each token's row, and then a zero from which to count the others
    table: Tensor | None
    packed: Tensor | None


@triton.jit(do_not_specialize=["ids", "count", "tokens", "tabulated"])
def _claim(
    slots: tl.tensor,
    missing: tl.tensor,
    ids: tl.tensor,
    count: tl.int64,
    tokens: tl.int32,
    tabulated: tl.int32,
) -> None:
    """List once each token that has no row, and number the list on from the table's rows."""
    at = tl.program_id(0).to(tl.int64) * _ELEMENTS + tl.arange(0, _ELEMENTS)
    found = tl.load(ids + at, at < count, other=-1)
    absent = tl.load(slots + found, (found >= 0) & (found < tokens), other=0) == _MISSING
    claim = tl.full((_ELEMENTS,), _CLAIMED, tl.int32)
    first = absent & (tl.atomic_max(slots + found, claim, absent, sem="relaxed") == _MISSING)
    ones = first.to(tl.int32)
    places = tl.atomic_add(slots + tokens, tl.sum(ones), sem="relaxed") + tl.cumsum(ones, 0) - 1
    tl.store(missing + places, found, first)
    tl.atomic_max(slots + found, tabulated + places, first, sem="relaxed")


@triton.jit(do_not_specialize=["count"])
def _project(
    projections: tl.tensor,
    listed: tl.tensor,
    count: tl.tensor,
    table: tl.tensor,
    packed: tl.tensor,
    BANK: tl.constexpr,
    TILE: tl.constexpr,
    ROW: tl.constexpr,
) -> None:
    """A row of projections for each of the first `count[0]` listed tokens."""
    TOKENS: tl.constexpr = TILE.segments * TILE.segment
    slab, first_row = tl.program_id(0) % BANK.slabs, tl.program_id(0) // BANK.slabs * TOKENS
    total = tl.load(count)
    if first_row >= total:
        return
    rows = first_row + tl.arange(0, TOKENS)
    found = tl.load(listed + rows, rows < total, other=-1)
    sums = tl.full((TOKENS, TILE.filters), 0.0, tl.float32)
    sums = add_projections(sums, table, None, found, packed, slab, BANK.dim, TILE)

    group, first, tap = find_slab(slab, BANK)
    filters, pitch = first + tl.arange(0, TILE.filters), pick(group, ROW.pitches)
    projections += rows.to(tl.int64)[:, None] * ROW.size + pick(group, ROW.starts) + tap * pitch
    wanted = (rows < total)[:, None] & (filters < pitch)[None, :]
    tl.store(projections + filters[None, :], narrow(sums, projections.dtype.element_ty), wanted)


@triton.jit(do_not_specialize=["ids", "lengths", "batch", "length", "tokens", "tabulated"])
def _pool(
    features: tl.tensor,
    projections: tl.tensor,
    on_demand: tl.tensor,
    slots: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    lengths: tl.tensor,
    batch: tl.int32,
    length: tl.int32,
    tokens: tl.int32,
    tabulated: tl.int32,
    BANK: tl.constexpr,
    ROW: tl.constexpr,
) -> None:
    """Raise the features, which start at zero, to the best of some windows of one text."""
    block, piece = tl.program_id(0) % BANK.blocks, tl.program_id(0) // BANK.blocks
    text, first_window = piece % batch, piece // batch * _WINDOWS
    group = group_of(block, BANK.block_starts)
    last = last_windows(lengths, text, length, pick(group, BANK.reaches))
    if first_window > last:
        return
    windows = tl.minimum(first_window + tl.arange(0, _WINDOWS), last)  # repeats change no maximum
    filters = (block - pick(group, BANK.block_starts)) * BANK.block + tl.arange(0, BANK.block)
    pitch = pick(group, ROW.pitches)
    scores = tl.full((_WINDOWS, BANK.block), 0.0, tl.float32)
    firsts = windows - pick(group, BANK.lefts)
    ends = firsts + pick(group, BANK.widths)
    for tap in tl.range(BANK.widest, loop_unroll_factor=min(BANK.widest, 5)):
        rows = source_rows(ids, text, firsts + tap, firsts + tap < ends, length, tokens)
        if slots is not None:
            rows = tl.load(slots + rows, rows >= 0, other=-1)
        rows, stored = rows[:, None], (filters < pitch)[None, :]
        columns = pick(group, ROW.starts) + tap * pitch + filters
        at = rows.to(tl.int64) * ROW.size + columns[None, :]
        values = tl.load(projections + at, stored & (rows >= 0) & (rows < tabulated), other=0.0)
        if slots is not None:
            at -= tabulated.to(tl.int64) * ROW.size
            values = tl.load(on_demand + at, stored & (rows >= tabulated), other=values)
        scores += values.to(tl.float32)

    real, own = filters < pick(group, BANK.counts), pick(group, BANK.feature_starts) + filters
    scores += tl.load(bias + own, real, other=0.0)[None, :]
    # Positive floats order as their bits do, negative ones fall below zero, and this NaN is on top.
    best = tl.max(tl.where(scores == scores, scores.to(tl.int32, bitcast=True), 0x7FFFFFFF), 0)
    features += text.to(tl.int64) * BANK.features + own
    tl.atomic_max(features, best, real & (best > 0), sem="relaxed")


@triton.jit(do_not_specialize=["ids", "lengths", "batch", "length", "tokens", "classes"])
def _classify(
    logits: tl.tensor,
    features: tl.tensor,
    class_weight: tl.tensor,
    class_bias: tl.tensor,
    ids: tl.tensor,
    lengths: tl.tensor,
    batch: tl.int32,
    length: tl.int32,
    tokens: tl.int32,
    classes: tl.int32,
    FEATURES: tl.constexpr,
) -> None:
    """The linear layer, and the checks of the input."""
    program, count = tl.program_id(0).to(tl.int64), batch.to(tl.int64) * length
    checked = program * _ELEMENTS + tl.arange(0, _ELEMENTS)
    check_ids(ids, checked, count, tokens)
    if lengths is not None:
        check_lengths(lengths, checked, batch)

    class_blocks = (classes + _CLASSES - 1) // _CLASSES
    texts = program // class_blocks * _TEXTS + tl.arange(0, _TEXTS)
    labels = program % class_blocks * _CLASSES + tl.arange(0, _CLASSES)
    if program // class_blocks * _TEXTS < batch:
        sums = tl.full((_TEXTS, _CLASSES, _FEATURES), 0.0, tl.float32)
        for start in range(0, FEATURES, _FEATURES):
            columns = start + tl.arange(0, _FEATURES)
            at, label = columns[None, None, :], labels[None, :, None]
            text = texts[:, None, None]
            x = tl.load(features + text * FEATURES + at, (text < batch) & (at < FEATURES), other=0)
            real = (label < classes) & (at < FEATURES)
            w = tl.load(class_weight + label * FEATURES + at, real, other=0.0)
            sums += x.to(tl.float32, bitcast=True) * w
        result = tl.sum(sums, 2) + tl.load(class_bias + labels, labels < classes)[None, :]
        wanted = (texts < batch)[:, None] & (labels < classes)[None, :]
        tl.store(logits + texts[:, None] * classes + labels[None, :], result, wanted)


@cache
def _plan(
    shapes: tuple[torch.Size, ...], padding: tuple[int, ...], dim: int, tf32: bool
) -> tuple[Bank, Tile, Row]:
    bank, tile = plan(shapes, padding, dim, 4, 1, torch.float32, tf32)
    pitches = [cdiv(shape[0], 8) * 8 for shape in shapes]
    sizes = [pitch * shape[2] for pitch, shape in zip(pitches, shapes, strict=True)]
    return bank, tile, Row(per_width(pitches), starts(sizes), sum(sizes))


def _fill(served: Served, projections: Tensor, listed: Tensor, count: Tensor) -> None:
    bank, tile, row = _plan(*served.model)
    programs = cdiv(len(listed), tile.segments * tile.segment) * bank.slabs
    arguments = (projections, listed, count, served.table, served.packed, bank, tile, row)
    launch_product(_project, programs, tile, *arguments)


def tabulate(
    table: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    padding: Sequence[int],
    class_weight: Tensor,
    class_bias: Tensor,
    order: Tensor,
    memory_budget: int,
    dtype: torch.dtype,
    tf32: bool,
) -> Served:
    """Store in `dtype` the projections of as many tokens as fit the budget, taken in `order`."""
    tokens, dim = table.shape
    model = (tuple(weight.shape for weight in weights), tuple(padding), dim, tf32)
    bank, tile, row = _plan(*model)
    rows = min(memory_budget // (row.size * dtype.itemsize), tokens)
    numbers = torch.arange(rows, device=table.device)
    listed, slots = numbers, None
    if rows < tokens:
        listed = order[:rows]
        slots = table.new_full((tokens + 1,), _MISSING.value, dtype=torch.int32)
        slots[listed], slots[-1] = numbers.int(), 0

    no_keys, no_texts = order.new_empty(0), (None, None, 0, 0, 0)
    packed = prepare(no_keys, weights, no_texts, bank, tile, table.dtype)
    projections = table.new_empty(rows, row.size, dtype=dtype)
    head = (torch.cat(list(biases)), class_weight, class_bias)
    served = Served(projections, *head, tokens, model, slots, table, packed)
    _fill(served, projections, listed, order.new_full((1,), rows, dtype=torch.int32))
    return served if rows < tokens else served._replace(table=None, packed=None)


def logits(served: Served, ids: Tensor, lengths: Tensor | None) -> Tensor:
    batch, length = ids.shape
    projections, tokens, classes = served.projections, served.tokens, served.class_bias.shape[0]
    bank, _, row = _plan(*served.model)
    tabulated, slots, on_demand = projections.shape[0], None, None
    if served.slots is not None:
        slots = served.slots.clone()
        missing = ids.new_empty(min(batch * length, tokens - tabulated))
        on_demand = projections.new_empty(missing.shape[0], row.size)
        programs = cdiv(batch * length, _ELEMENTS.value)
        launch(_claim, programs, slots, missing, ids, batch * length, tokens, tabulated)
        _fill(served, on_demand, missing, slots[-1:])

    features = ids.new_zeros(batch, bank.features, dtype=torch.int32)
    texts = (ids, lengths, batch, length, tokens)
    programs = batch * (max(length + bank.reach, 0) // _WINDOWS.value + 1) * bank.blocks
    tensors = (features, projections, on_demand, slots, served.bias)
    launch(_pool, programs, *tensors, *texts, tabulated, bank, row, num_warps=8)

    result = served.class_bias.new_empty(batch, classes)
    programs = cdiv(batch, _TEXTS.value) * cdiv(classes, _CLASSES.value)
    programs = max(programs, cdiv(batch * length, _ELEMENTS.value))
    arguments = (result, features, served.class_weight, served.class_bias, *texts)
    launch(_classify, programs, *arguments, classes, bank.features, num_warps=8, **CHECKED)
    return result
