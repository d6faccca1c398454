"""The gradients of the weights and biases. A program has some columns of one slab.

With its slab's weights at hand it also starts the input's gradient: it either scatters them to
the winners' rows, or transposes them for a product.
"""

import triton
import triton.language as tl

from fastcnn_kernels.arithmetic import narrow
from fastcnn_kernels.bank import find_slab, pick, row_places, weight_offsets
from fastcnn_kernels.texts import load_rows, source_rows
from fastcnn_kernels.winners import VARYING, read_winners, target_rows


@triton.jit
def _own_part(BANK: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """This program's width (as an index), first filter, tap and first column."""
    group, first, tap = find_slab(tl.program_id(0) % BANK.slabs, BANK)
    return group, first, tap, tl.program_id(0) // BANK.slabs * COLUMNS


@triton.jit
def _store_grads(
    weight_grads: tl.tuple,
    bias_grad: tl.tensor,
    totals: tl.tensor,
    bias_totals: tl.tensor,
    BANK: tl.constexpr,
    TRAINED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """TRAINED is each width's filters, or 0 if frozen. A slab's first program stores the bias."""
    group, first, tap, first_column = _own_part(BANK, COLUMNS)
    filters, columns = first + tl.arange(0, BANK.block), first_column + tl.arange(0, COLUMNS)
    weight_grad = pick(group, weight_grads)
    offsets, exists = weight_offsets(group, filters, tap, columns, BANK)
    exists &= (filters < pick(group, TRAINED))[:, None]
    tl.store(weight_grad + offsets, narrow(totals, weight_grad.dtype.element_ty), exists)
    if bias_grad is not None:
        owned = filters < tl.where(tap + first_column == 0, pick(group, BANK.counts), 0)
        bias_grad += pick(group, BANK.feature_starts) + filters
        tl.store(bias_grad, narrow(bias_totals, bias_grad.dtype.element_ty), owned)


@triton.jit
def _own_weights(weights: tl.tuple, BANK: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    group, first, tap, first_column = _own_part(BANK, COLUMNS)
    filters, columns = first + tl.arange(0, BANK.block), first_column + tl.arange(0, COLUMNS)
    offsets, exists = weight_offsets(group, filters, tap, columns, BANK)
    return tl.load(pick(group, weights) + offsets, exists, other=0.0).to(tl.float32)


@triton.jit
def _transpose(
    transposed: tl.tensor, weights: tl.tuple, BANK: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Write the weights as [column, place in a row of projections]."""
    group, first, tap, first_column = _own_part(BANK, COLUMNS)
    places, held = row_places(group, first + tl.arange(0, BANK.block), tap, BANK)
    columns = first_column + tl.arange(0, COLUMNS)
    values = narrow(_own_weights(weights, BANK, COLUMNS), transposed.dtype.element_ty)
    transposed += columns.to(tl.int64)[None, :] * BANK.row_size + places[:, None]
    tl.store(transposed, values, held[:, None] & (columns < BANK.dim)[None, :])


@triton.jit(do_not_specialize=VARYING)
def gather_filter_grads(
    weight_grads: tl.tuple,
    bias_grad: tl.tensor,
    scattered: tl.tensor,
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
    BANK: tl.constexpr,
    TRAINED: tl.constexpr,
    COLUMNS: tl.constexpr,
    TEXTS: tl.constexpr,
    BY_TOKEN: tl.constexpr,
) -> None:
    """Sum each filter's winning rows over the batch, in a fixed order."""
    PAIRS: tl.constexpr = TEXTS * BANK.block
    group, first, tap, first_column = _own_part(BANK, COLUMNS)
    columns, shift = first_column + tl.arange(0, COLUMNS), tap - pick(group, BANK.lefts)
    pairs = tl.arange(0, PAIRS)
    pair_filters = first + pairs % BANK.block
    pair_features = pick(group, BANK.feature_starts) + pair_filters
    pair_texts = tl.where(pair_filters < pick(group, BANK.counts), pairs // BANK.block, batch)

    if transposed is not None:
        _transpose(transposed, weights, BANK, COLUMNS)
    if scattered is not None:
        own = _own_weights(weights, BANK, COLUMNS)[None, :, :]
        copies = tl.reshape(tl.broadcast_to(own, (TEXTS, BANK.block, COLUMNS)), (PAIRS, COLUMNS))

    trained = pick(group, TRAINED)
    if scattered is not None or (trained > 0) | (tap + first_column == 0):
        # A thread holds every 32nd pair. Those of one filter it sums at once, to save registers.
        KEPT: tl.constexpr = max(BANK.block, 32)
        totals = tl.full((KEPT, COLUMNS), 0.0, tl.float32)
        bias_totals = tl.full((PAIRS,), 0.0, tl.float32)
        flowing, winners = read_winners(
            grad, windows, pair_texts, pair_features, pair_texts < batch, BANK
        )
        for start in range(0, batch, TEXTS):
            texts, positions = start + pair_texts, winners + shift
            found = source_rows(ids, texts, positions, flowing != 0, length, rows)
            # Windows, ids and rows are three loads in a chain; the first is made a step early.
            later = texts + TEXTS
            upcoming, winners = read_winners(
                grad, windows, later, pair_features, later < batch, BANK
            )
            read = tl.where(pair_filters < trained, found, -1)
            x = load_rows(table, static_table, read[:, None], columns[None, :], BANK.dim)
            if scattered is not None:
                target = target_rows(found, texts, positions, length, padding_idx, BY_TOKEN)
                place = scattered + target.to(tl.int64)[:, None] * BANK.dim + columns[None, :]
                wanted = (target >= 0)[:, None] & (columns < BANK.dim)[None, :]
                tl.atomic_add(place, flowing[:, None] * copies, wanted, sem="relaxed")
            products = flowing[:, None] * x.to(tl.float32)
            totals += tl.sum(tl.reshape(products, (PAIRS // KEPT, KEPT, COLUMNS)), 0)
            bias_totals += flowing
            flowing = upcoming
        sums = tl.sum(tl.reshape(totals, (KEPT // BANK.block, BANK.block, COLUMNS)), 0)
        bias_sums = tl.sum(tl.reshape(bias_totals, (TEXTS, BANK.block)), 0)
        _store_grads(weight_grads, bias_grad, sums, bias_sums, BANK, TRAINED, COLUMNS)


@triton.jit(do_not_specialize=["bias_sums"])
def unpack_filter_grads(
    weight_grads: tl.tuple,
    bias_grad: tl.tensor,
    transposed: tl.tensor,
    weights: tl.tuple,
    sums: tl.tensor,
    bias_sums: tl.tensor,
    BANK: tl.constexpr,
    TRAINED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Copy the gradients out of a product's result, [place in a row of projections, column]."""
    group, first, tap, first_column = _own_part(BANK, COLUMNS)
    places, held = row_places(group, first + tl.arange(0, BANK.block), tap, BANK)
    columns = first_column + tl.arange(0, COLUMNS)
    totals = load_rows(sums, None, tl.where(held, places, -1)[:, None], columns[None, :], BANK.dim)
    bias_totals = tl.load(bias_sums + places, held)
    _store_grads(weight_grads, bias_grad, totals, bias_totals, BANK, TRAINED, COLUMNS)
    if transposed is not None:
        _transpose(transposed, weights, BANK, COLUMNS)
