"""A frozen TextCNN, whose windows are sums of tabulated projections.

Tokens outside the table are projected once for each call, by the kernel that filled the table. The
host never learns how many there are: the grid covers the most there could be.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastcnn_kernels.arithmetic import narrow
from fastcnn_kernels.bank import find_slab, make_bank, pick, row_places
from fastcnn_kernels.conv_pool_forward import Packer, add_projections
from fastcnn_kernels.projections import WARPS, pooling_programs, program_windows, window_sums
from fastcnn_kernels.runtime import Kernel, cdiv, product_kernel
from fastcnn_kernels.texts import CHECKED, check_ids, check_lengths
from fastcnn_kernels.tiles import score_tile

_MISSING, _CLAIMED = tl.constexpr(-2), tl.constexpr(-1)  # slots of tokens that have no row yet
_ELEMENTS = tl.constexpr(1024)
_TEXTS, _CLASSES, _FEATURES = tl.constexpr(2), tl.constexpr(16), tl.constexpr(256)


class Served(NamedTuple):
    projections: Tensor
    bias: Tensor
    class_weight: Tensor
    class_bias: Tensor
    tokens: int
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
    places, held = row_places(group, first + tl.arange(0, TILE.filters), tap, BANK)
    projections += rows.to(tl.int64)[:, None] * BANK.row_size + places[None, :]
    wanted = (rows < total)[:, None] & held[None, :]
    tl.store(projections, narrow(sums, projections.dtype.element_ty), wanted)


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
) -> None:
    """Raise the features, which start at zero, to the best of some windows of one text."""
    text, group, filters, windows, has_windows = program_windows(lengths, batch, length, BANK)
    if not has_windows:
        return
    scores = window_sums(
        projections,
        on_demand,
        slots,
        ids,
        text,
        windows,
        group,
        filters,
        length,
        tokens,
        tabulated,
        BANK,
    )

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


class Server:
    """Tabulates and serves networks with weights of these shapes.

    One instance takes one dtype of table, whole tables or partial ones, and lengths or none.
    """

    def __init__(
        self, shapes: Sequence[torch.Size], padding: Sequence[int], dim: int, tf32: bool
    ) -> None:
        tile = score_tile(max(shape[0] for shape in shapes), torch.float32, 1, torch.float32, tf32)
        bank = make_bank(shapes, padding, dim, tile.filters)
        self._bank, self._tile = bank, tile
        self._pack = Packer(bank, tile, torch.float32)
        self._claim = Kernel(_claim)
        self._project = product_kernel(_project, tile, BANK=bank)
        self._pool = Kernel(_pool, BANK=bank, num_warps=WARPS)
        self._classify = Kernel(_classify, FEATURES=bank.features, num_warps=8, **CHECKED)

    def _fill(self, served: Served, projections: Tensor, listed: Tensor, count: Tensor) -> None:
        programs = cdiv(len(listed), self._tile.segments * self._tile.segment) * self._bank.slabs
        self._project(programs, projections, listed, count, served.table, served.packed)

    def tabulate(
        self,
        table: Tensor,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor],
        class_weight: Tensor,
        class_bias: Tensor,
        chosen: Tensor,
        dtype: torch.dtype,
    ) -> Served:
        """Store in `dtype` the projections of the `chosen` tokens."""
        tokens, rows = len(table), len(chosen)
        numbers = torch.arange(rows, device=table.device)
        listed, slots = numbers, None
        if rows < tokens:
            listed = chosen
            slots = table.new_full((tokens + 1,), _MISSING.value, dtype=torch.int32)
            slots[listed], slots[-1] = numbers.int(), 0

        packed = self._pack(numbers.new_empty(0), weights, (None, None, 0, 0, 0))
        projections = table.new_empty(rows, self._bank.row_size, dtype=dtype)
        head = (torch.cat(list(biases)), class_weight, class_bias)
        served = Served(projections, *head, tokens, slots, table, packed)
        self._fill(served, projections, listed, numbers.new_full((1,), rows, dtype=torch.int32))
        return served if rows < tokens else served._replace(table=None, packed=None)

    def logits(self, served: Served, ids: Tensor, lengths: Tensor | None) -> Tensor:
        bank, (batch, length) = self._bank, ids.shape
        projections, tokens, classes = served.projections, served.tokens, served.class_bias.shape[0]
        tabulated, slots, on_demand = projections.shape[0], None, None
        id_programs = cdiv(batch * length, _ELEMENTS.value)
        if served.slots is not None:
            slots = served.slots.clone()
            missing = ids.new_empty(min(batch * length, tokens - tabulated))
            on_demand = projections.new_empty(missing.shape[0], bank.row_size)
            self._claim(id_programs, slots, missing, ids, batch * length, tokens, tabulated)
            self._fill(served, on_demand, missing, slots[-1:])

        features = ids.new_zeros(batch, bank.features, dtype=torch.int32)
        texts = (ids, lengths, batch, length, tokens)
        tensors = (features, projections, on_demand, slots, served.bias)
        self._pool(pooling_programs(batch, length, bank), *tensors, *texts, tabulated)

        result = served.class_bias.new_empty(batch, classes)
        programs = max(cdiv(batch, _TEXTS.value) * cdiv(classes, _CLASSES.value), id_programs)
        self._classify(
            programs, result, features, served.class_weight, served.class_bias, *texts, classes
        )
        return result
