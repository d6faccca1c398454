"""A frozen TextCNN, whose windows are sums of tabulated projections.

Tokens outside the table are projected once for each call, by the kernel that filled the table. The
host never learns how many there are: the scratch memory holds the most there could be.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastcnn_kernels import tiles
from fastcnn_kernels.bank import make_bank, pick
from fastcnn_kernels.keys import as_ranks, as_scores
from fastcnn_kernels.pooling import distinct_windows, program_filters, step_windows, window_sums
from fastcnn_kernels.products import project, projection_tiles
from fastcnn_kernels.runtime import Kernel, cdiv, pool_kernel, product_kernel
from fastcnn_kernels.staging import Stager, claimed_rows, new_slots
from fastcnn_kernels.texts import CHECKED, check_ids, check_lengths

_ELEMENTS = tl.constexpr(1024)
_TEXTS, _CLASSES, _FEATURES = tl.constexpr(2), tl.constexpr(16), tl.constexpr(256)


class Served(NamedTuple):
    projections: Tensor
    bias: Tensor
    class_weight: Tensor
    class_bias: Tensor
    tokens: int
    # Only if some tokens are not tabulated:
    slots: Tensor | None  # each token's row; see `staging`
    table: Tensor | None
    packed: Tensor | None


@triton.jit(do_not_specialize=["rows"])
def _project(
    projections: tl.tensor,
    staged: tl.tensor,
    packed: tl.tensor,
    slots: tl.tensor,
    rows: tl.int32,
    BANK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Project `rows` rows or, given `slots` for so many tokens, those that were claimed."""
    if slots is not None:
        rows = claimed_rows(slots, rows)
    project(projections, staged, packed, rows, BANK, TILE)


@triton.jit(
    do_not_specialize=["ids", "lengths", "batch", "length", "tokens", "tabulated", "pieces"]
)
def _pool_pieces(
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
    pieces: tl.int32,
    BANK: tl.constexpr,
    POOL: tl.constexpr,
) -> None:
    """The features [text, piece, filter], as ranks. Its pieces share a text's windows."""
    index, group, filters = program_filters(batch * pieces, BANK)
    text = index // pieces
    count, gap_after, skipped = distinct_windows(ids, lengths, text, group, length, BANK)
    best = tl.full((POOL.windows, BANK.block), -float("inf"), tl.float32)
    for first in range(index % pieces * POOL.windows, count, pieces * POOL.windows):
        windows = step_windows(first, count, gap_after, skipped, POOL)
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
            POOL,
        )
        best = tl.maximum(best, scores, propagate_nan=tl.PropagateNan.ALL)

    real, own = filters < pick(group, BANK.counts), pick(group, BANK.feature_starts) + filters
    # The bias is left out where there was no window, since it may be infinite.
    best += tl.where(index % pieces * POOL.windows < count, tl.load(bias + own, real), 0.0)[None, :]
    at = features + index.to(tl.int64) * BANK.features + own
    tl.store(at, tl.max(as_ranks(best), 0), real)


@triton.jit
def _join_pieces(
    features: tl.tensor,
    texts: tl.tensor,
    columns: tl.tensor,
    batch: tl.tensor,
    pieces: tl.tensor,
    FEATURES: tl.constexpr,
    RELU: tl.constexpr,
) -> tl.tensor:
    wanted = (texts < batch) & (columns < FEATURES)
    best = tl.full(wanted.shape, 0 if RELU else -(2**31), tl.int32)
    for piece in range(pieces):
        at = features + (texts * pieces + piece) * FEATURES + columns
        best = tl.maximum(best, tl.load(at, wanted, other=0))
    return as_scores(best)


@triton.jit(do_not_specialize=["ids", "lengths", "batch", "length", "tokens", "pieces", "classes"])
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
    pieces: tl.int32,
    classes: tl.int32,
    FEATURES: tl.constexpr,
    RELU: tl.constexpr,
) -> None:
    """ReLU, the linear layer, and the checks of the input. With no layer it stores the features."""
    program, count = tl.program_id(0).to(tl.int64), batch.to(tl.int64) * length
    checked = program * _ELEMENTS + tl.arange(0, _ELEMENTS)
    check_ids(ids, checked, count, tokens)
    if lengths is not None:
        check_lengths(lengths, checked, batch)

    class_blocks = tl.maximum((classes + _CLASSES - 1) // _CLASSES, 1)
    texts = program // class_blocks * _TEXTS + tl.arange(0, _TEXTS)
    labels = program % class_blocks * _CLASSES + tl.arange(0, _CLASSES)
    if class_weight is None:
        for start in range(0, FEATURES, _FEATURES):
            text, at = texts[:, None], start + tl.arange(0, _FEATURES)[None, :]
            x = _join_pieces(features, text, at, batch, pieces, FEATURES, RELU)
            tl.store(logits + text * FEATURES + at, x, (text < batch) & (at < FEATURES))
    elif program // class_blocks * _TEXTS < batch:
        sums = tl.full((_TEXTS, _CLASSES, _FEATURES), 0.0, tl.float32)
        for start in range(0, FEATURES, _FEATURES):
            columns = start + tl.arange(0, _FEATURES)
            at, label = columns[None, None, :], labels[None, :, None]
            x = _join_pieces(features, texts[:, None, None], at, batch, pieces, FEATURES, RELU)
            real = (label < classes) & (at < FEATURES)
            w = tl.load(class_weight + label * FEATURES + at, real, other=0.0)
            sums += x * w
        result = tl.sum(sums, 2) + tl.load(class_bias + labels, labels < classes)[None, :]
        wanted = (texts < batch)[:, None] & (labels < classes)[None, :]
        tl.store(logits + texts[:, None] * classes + labels[None, :], result, wanted)


class Server:
    """Tabulates and serves networks with weights of these shapes.

    One instance takes one dtype of table, whole tables or partial ones, lengths or none, and a
    classifier or none. A classifier with no classes means none: the result is then the features.
    """

    def __init__(
        self,
        shapes: Sequence[torch.Size],
        padding: Sequence[int],
        dim: int,
        tf32: bool,
        dtype: torch.dtype,
        relu: bool,
    ) -> None:
        tile, pool = tiles.product_tile(shapes, dim, torch.float32, tf32), tiles.pool_tile(shapes)
        bank = make_bank(shapes, padding, dim, pool.filters)
        self._bank, self._tile, self._pool_tile, self._dtype = bank, tile, pool, dtype
        # Filling the table and serving a call pass other tensors, so each has its own kernels.
        self._stage_table, self._stage_missing = (Stager(bank, tile, torch.float32) for _ in "ab")
        self._project_table = product_kernel(_project, tile, BANK=bank)
        self._project_missing = product_kernel(_project, tile, BANK=bank)
        self._pool = pool_kernel(_pool_pieces, pool, BANK=bank)
        self._classify = Kernel(
            _classify, FEATURES=bank.features, RELU=relu, num_warps=8, **CHECKED
        )

    def _programs(self, rows: int) -> int:
        return min(projection_tiles(rows, self._bank, self._tile), self._tile.programs)

    def tabulate(
        self,
        table: Tensor,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor],
        class_weight: Tensor,
        class_bias: Tensor,
        chosen: Tensor,
    ) -> Served:
        """Store the projections of the `chosen` tokens."""
        tokens, rows = len(table), len(chosen)
        numbers = torch.arange(rows, device=table.device)
        listed, slots = numbers, None
        if rows < tokens:
            listed, slots = chosen, new_slots(chosen, tokens)
            slots[listed] = numbers.int()

        texts = (listed, None, 1, rows, tokens)
        staged, packed = self._stage_table(table, texts, rows, weights=weights)
        projections = table.new_empty(rows, self._bank.row_size, dtype=self._dtype)
        self._project_table(self._programs(rows), projections, staged, packed, None, rows)
        head = (torch.cat(list(biases)), class_weight, class_bias)
        served = Served(projections, *head, tokens, slots, table, packed)
        return served if rows < tokens else served._replace(table=None, packed=None)

    def logits(self, served: Served, ids: Tensor, lengths: Tensor | None) -> Tensor:
        bank, (batch, length) = self._bank, ids.shape
        projections, tokens, classes = served.projections, served.tokens, served.class_bias.shape[0]
        texts = (ids, lengths, batch, length, tokens)
        tabulated, slots, on_demand = projections.shape[0], None, None
        if served.slots is not None and served.table is not None:
            slots, most = served.slots.clone(), min(batch * length, tokens - tabulated)
            staged, _ = self._stage_missing(
                served.table, texts, most, slots=slots, first_slot=tabulated
            )
            on_demand = projections.new_empty(most, bank.row_size)
            tensors = (on_demand, staged, served.packed, slots)
            self._project_missing(self._programs(most), *tensors, tokens)

        pieces = tiles.pieces(batch * bank.blocks, length, self._pool_tile)
        features = ids.new_empty(batch * pieces * bank.features, dtype=torch.int32)
        sources = (projections, on_demand, slots, served.bias)
        self._pool(batch * pieces * bank.blocks, features, *sources, *texts, tabulated, pieces)

        result = served.class_bias.new_empty(batch, classes or bank.features)
        programs = cdiv(batch, _TEXTS.value) * cdiv(classes or 1, _CLASSES.value)
        programs = max(programs, cdiv(batch * length, _ELEMENTS.value))
        head = (served.class_weight, served.class_bias) if classes else (None, None)
        self._classify(programs, result, features, *head, *texts, pieces, classes)
        return result
