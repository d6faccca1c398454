"""Lookup + convolutions + ReLU + max over positions, in three kernels: stage, multiply and pool.

On the direct route each position is staged, and each window multiplied. On the distinct route each
token of the batch is staged once. If they prove to be few, they are projected, and a window is a
sum of projections; if not, each window is multiplied after all. The kernels decide that
themselves, so the host never waits. No result depends on the order of the atomics.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastcnn_kernels import routes, tiles
from fastcnn_kernels.arithmetic import narrow
from fastcnn_kernels.bank import make_bank, pick
from fastcnn_kernels.keys import best_keys, read_keys
from fastcnn_kernels.pooling import distinct_windows, program_filters, step_windows, window_sums
from fastcnn_kernels.products import project, projection_tiles, score, score_tiles
from fastcnn_kernels.runtime import pool_kernel, product_kernel
from fastcnn_kernels.staging import Stager, claimed_rows, new_slots
from fastcnn_kernels.texts import Inputs

_VARYING = ["ids", "lengths", "batch", "length", "tokens", "capacity"]


@triton.jit(do_not_specialize=[*_VARYING, "tiles"])
def _multiply(
    keys: tl.tensor,
    projections: tl.tensor,
    staged: tl.tensor,
    packed: tl.tensor,
    slots: tl.tensor,
    ids: tl.tensor,
    lengths: tl.tensor,
    batch: tl.int32,
    length: tl.int32,
    tokens: tl.int32,
    capacity: tl.int32,
    tiles: tl.int32,
    BANK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Fill `projections` if they have the `capacity` for the staged rows, or else `keys`."""
    if slots is not None:
        count = claimed_rows(slots, tokens)
        if count <= capacity:
            project(projections, staged, packed, count, BANK, TILE)
            return
    score(keys, staged, packed, slots, ids, lengths, batch, length, tokens, tiles, BANK, TILE)


@triton.jit
def _pooled_keys(
    projections: tl.tensor,
    slots: tl.tensor,
    ids: tl.tensor,
    lengths: tl.tensor,
    text: tl.tensor,
    group: tl.tensor,
    filters: tl.tensor,
    length: tl.tensor,
    tokens: tl.tensor,
    BANK: tl.constexpr,
    POOL: tl.constexpr,
) -> tl.tensor:
    count, gap_after, skipped = distinct_windows(ids, lengths, text, group, length, BANK)
    best = tl.full((POOL.windows, BANK.block), -float("inf"), tl.float32)
    winners = tl.full((POOL.windows, BANK.block), 0, tl.int32)
    for first in range(0, count, POOL.windows):
        windows = step_windows(first, count, gap_after, skipped, POOL)
        scores = window_sums(
            projections,
            None,
            slots,
            ids,
            text,
            windows,
            group,
            filters,
            length,
            tokens,
            0,
            BANK,
            POOL,
        )
        wins = ~(scores <= best) & (best == best)  # the first NaN beats everything
        best, winners = tl.where(wins, scores, best), tl.where(wins, windows, winners)
    return best_keys(best, winners, 0)


@triton.jit(do_not_specialize=[*_VARYING, "relu"])
def _pool(
    features: tl.tensor,
    windows: tl.tensor,
    keys: tl.tensor,
    projections: tl.tensor,
    slots: tl.tensor,
    biases: tl.tuple,
    ids: tl.tensor,
    lengths: tl.tensor,
    batch: tl.int32,
    length: tl.int32,
    tokens: tl.int32,
    capacity: tl.int32,
    relu: tl.int32,
    BANK: tl.constexpr,
    POOL: tl.constexpr,
) -> None:
    """One text's best windows for a block of filters, then the bias and ReLU."""
    text, group, filters = program_filters(batch, BANK)
    real = filters < pick(group, BANK.counts)
    at = text.to(tl.int64) * BANK.features + pick(group, BANK.feature_starts) + filters
    if slots is None or claimed_rows(slots, tokens) > capacity:
        best = tl.load(keys + at, real, other=0)
    else:
        best = _pooled_keys(
            projections, slots, ids, lengths, text, group, filters, length, tokens, BANK, POOL
        )
    scores, winners = read_keys(best)
    if biases is not None:
        scores += tl.load(pick(group, biases) + filters, real, other=0.0).to(tl.float32)
    dead = (scores <= 0) & (relu != 0)
    tl.store(features + at, narrow(tl.where(dead, 0.0, scores), features.dtype.element_ty), real)
    tl.store(windows + at, tl.where(dead, -1, winners), real)


class Forward:
    """The forward pass for tensors like these, at any batch size, length and number of rows."""

    def __init__(self, inputs: Inputs, dtype: torch.dtype, tf32: bool) -> None:
        _, table, _, weights, padding = inputs
        shapes, dim = [weight.shape for weight in weights], table.shape[-1]
        tile, pool = tiles.product_tile(shapes, dim, dtype, tf32), tiles.pool_tile(shapes)
        bank = make_bank(shapes, padding, dim, tile.filters)
        pool_bank = make_bank(shapes, padding, dim, pool.filters)
        self._bank, self._tile, self._pool_blocks = bank, tile, pool_bank.blocks
        self.features = bank.features
        work = routes.Work(dim, bank.row_size, dtype.itemsize, tf32)
        self.route = routes.chooser(work.forward)
        self._capacity = lru_cache(maxsize=1024)(work.rows_worth_projecting)
        # Kernels for each route, since each passes other tensors.
        self._kernels = {
            route: (
                Stager(bank, tile, dtype),
                product_kernel(_multiply, tile, BANK=bank),
                pool_kernel(_pool, pool, BANK=pool_bank),
            )
            for route in (routes.DIRECT, routes.DISTINCT)
        }

    def __call__(
        self,
        route: str,
        features: Tensor,
        windows: Tensor,
        inputs: Inputs,
        biases: Sequence[Tensor],
        lengths: Tensor | None,
        relu: bool,
    ) -> None:
        """Fill `features` and `windows`."""
        ids, table, static_table, weights, _ = inputs
        bank, tile, shape = self._bank, self._tile, table.shape
        stage, multiply, pool = self._kernels[route]
        batch, length = shape[:2] if ids is None else ids.shape
        texts, rows = (ids, lengths, batch, length, shape[0]), batch * length
        keys = torch.empty_like(windows, dtype=torch.int64)
        slots, projections, capacity = None, None, 0
        if route == routes.DISTINCT:
            capacity, rows = self._capacity(batch, length, shape[0]), min(rows, shape[0])
            slots = new_slots(keys, shape[0])
            projections = features.new_empty(capacity * bank.row_size)
        staged, packed = stage(
            table, texts, rows, static_table=static_table, weights=weights, keys=keys, slots=slots
        )

        scored = score_tiles(batch, length, bank, tile)
        programs = max(scored, min(projection_tiles(capacity, bank, tile), tile.programs))
        multiply(programs, keys, projections, staged, packed, slots, *texts, capacity, scored)
        tensors = (features, windows, keys, projections, slots, tuple(biases) or None)
        pool(batch * self._pool_blocks, *tensors, *texts, capacity, int(relu))
