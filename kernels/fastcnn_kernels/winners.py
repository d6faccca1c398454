"""The gradients of the winning windows: reading them, and spreading them into rows.

Spread out as rows of projections (see `bank`), they turn the backward pass into plain products.
"""

# Triton builds tuples with `+`: it has no starred expressions, and no lists that grow.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from fastcnn_kernels.arithmetic import narrow
from fastcnn_kernels.bank import find_place, pick
from fastcnn_kernels.texts import source_rows

# Arguments that differ from call to call, and that no kernel is compiled for.
VARYING = ["grad", "windows", "ids", "batch", "length", "rows", "padding_idx"]


@triton.jit
def read_winners(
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
def target_rows(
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


@triton.jit(do_not_specialize=[*VARYING, "first_text", "texts_each", "first_row", "row_count"])
def spread_winners(
    spread: tl.tensor,
    bias_sums: tl.tensor,
    grad: tl.tensor,
    windows: tl.tensor,
    ids: tl.tensor,
    batch: tl.int32,
    length: tl.int32,
    rows: tl.int32,
    padding_idx: tl.int32,
    first_text: tl.int32,
    texts_each: tl.int32,
    first_row: tl.int32,
    row_count: tl.int32,
    BANK: tl.constexpr,
    BY_TOKEN: tl.constexpr,
    PLACES: tl.constexpr,
    TEXTS: tl.constexpr,
) -> None:
    """Add each winner's gradient, for each tap, to the row of the token or position that it read.

    `spread` starts as zeros, and holds `row_count` rows from `first_row`. `bias_sums` is one more
    row, which gets every winner. A thread has one place in the row and takes its texts in order,
    so the sums are repeatable if `texts_each`, a multiple of TEXTS, covers the batch.
    """
    BLOCKS: tl.constexpr = (BANK.row_size + PLACES - 1) // PLACES
    places = tl.program_id(0) % BLOCKS * PLACES + tl.arange(0, PLACES)
    group, tap, filters = find_place(places, BANK)
    shift = tap - pick(group, BANK.lefts)
    real = (places < BANK.row_size) & (filters < pick(group, BANK.counts))
    features = pick(group, BANK.feature_starts) + filters

    total = tl.full((PLACES,), 0.0, tl.float32)
    first = tl.where(real, first_text + tl.program_id(0) // BLOCKS * texts_each, batch)
    for start in range(0, texts_each, TEXTS):
        # All of a step's loads come before its writes, so that they are in flight together.
        values, targets = (), ()
        for i in tl.static_range(TEXTS):
            text = first + start + i
            flowing, winners = read_winners(grad, windows, text, features, text < batch, BANK)
            found = source_rows(ids, text, winners + shift, flowing != 0, length, rows)
            target = target_rows(found, text, winners + shift, length, padding_idx, BY_TOKEN)
            values += (flowing,)
            targets += (target - first_row,)
        for i in tl.static_range(TEXTS):
            at = spread + targets[i].to(tl.int64) * BANK.row_size + places
            wanted = (targets[i] >= 0) & (targets[i] < row_count)
            if BY_TOKEN:
                tl.atomic_add(at, values[i], wanted, sem="relaxed")
            else:
                tl.store(at, narrow(values[i], spread.dtype.element_ty), wanted)
            total += values[i]
    if bias_sums is not None:
        tl.atomic_add(bias_sums + places, total, real, sem="relaxed")
