"""The gradients of lookup + convolutions + ReLU + max, from the winning windows alone.

| Route | The filters' gradient | The input's gradient |
|---|---|---|
| scatter | Gathered | Each winner's weights are added atomically |
| by position | Gathered | The winners, spread by position, times the weights |
| by token | Gathered | The winners, summed by token, times the weights |
| projected | Those sums times the table | The same |
"""

from collections.abc import Sequence
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastcnn_kernels import library, routes, tiles
from fastcnn_kernels.bank import make_bank
from fastcnn_kernels.filter_grads import gather_filter_grads, unpack_filter_grads
from fastcnn_kernels.runtime import Kernel, cdiv, register_limit
from fastcnn_kernels.texts import Inputs, load_rows
from fastcnn_kernels.winners import spread_winners

# The arguments that describe the winners: their gradients and windows, the ids, the batch size,
# the length, the table's rows and the padding row.
Winners = tuple[Tensor, Tensor, Tensor | None, int, int, int, int]

_SPREAD_PLACES, _SPREAD_TEXTS = 128, 16  # one place for each thread of four warps
_ADDED_ROWS, _ADDED_COLUMNS = 16, 64


@triton.jit(do_not_specialize=["ids", "positions", "rows"])
def _add_rows(
    table_grad: tl.tensor,
    values: tl.tensor,
    ids: tl.tensor,
    positions: tl.int32,
    rows: tl.int32,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`index_add_` without the zeros. A run of padding has many, which would queue for one row."""
    at = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    found = tl.load(ids + at, at < positions, other=-1)
    own = tl.where((found >= 0) & (found < rows), at, -1)
    for start in range(0, DIM, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        added = load_rows(values, None, own, columns, DIM).to(tl.float32)
        moves = tl.max((added != 0).to(tl.int32), 1, keep_dims=True) > 0
        wanted = moves & (columns < DIM)
        tl.atomic_add(table_grad + found * DIM + columns, added, wanted, sem="relaxed")


class Backward:
    """The backward pass for tensors like these, at any batch size, length and number of rows.

    Args:
        trained: which widths' weights get a gradient.
        input_grad: whether the table or float input gets one.
        into_table: that gradient may be added to the table's own rows, in float32.
        ordered: every sum must be taken in a fixed order.
    """

    def __init__(
        self,
        inputs: Inputs,
        dtype: torch.dtype,
        tf32: bool,
        *,
        trained: Sequence[bool],
        input_grad: bool,
        into_table: bool,
        ordered: bool,
    ) -> None:
        _, table, _, weights, padding = inputs
        shapes, dim = [weight.shape for weight in weights], table.shape[-1]
        bank = make_bank(shapes, padding, dim, tiles.gather_filters(shapes, dim))
        self._bank, self._dtype, self._tf32 = bank, dtype, tf32
        self._input_grad, self._into_table, self._ordered = input_grad, into_table, ordered
        work = routes.Work(dim, bank.row_size, dtype.itemsize, tf32)
        self.route = routes.chooser(
            partial(work.backward, filters=any(trained), inputs=input_grad, ordered=ordered)
        )
        self._programs = bank.slabs * cdiv(dim, tiles.GATHER_COLUMNS)

        counts = tuple(shape[0] * asked for shape, asked in zip(shapes, trained, strict=True))
        slab = {"BANK": bank, "TRAINED": counts, "COLUMNS": tiles.GATHER_COLUMNS}
        gather = {"TEXTS": tiles.GATHER_PAIRS // bank.block, "BY_TOKEN": into_table, **slab}
        gather |= {"num_warps": tiles.GATHER_WARPS, "maxnreg": register_limit(on_hopper=None)}
        spread = {"BANK": bank, "PLACES": _SPREAD_PLACES, "TEXTS": _SPREAD_TEXTS}
        # A kernel for each route, since each passes other tensors.
        self._gather = {
            route: Kernel(gather_filter_grads, **gather)
            for route in (routes.SCATTER, routes.BY_POSITION, routes.BY_TOKEN)
        }
        self._spread = {
            route: Kernel(spread_winners, BY_TOKEN=route != routes.BY_POSITION, **spread)
            for route in (routes.BY_POSITION, routes.BY_TOKEN, routes.PROJECTED)
        }
        self._unpack = Kernel(unpack_filter_grads, **slab)
        self._add_rows = Kernel(_add_rows, DIM=dim, ROWS=_ADDED_ROWS, COLUMNS=_ADDED_COLUMNS)

    def __call__(
        self,
        route: str,
        weight_grads: Sequence[Tensor | None],
        bias_grad: Tensor | None,
        inputs: Inputs,
        grad: Tensor,
        windows: Tensor,
        padding_idx: int,
    ) -> tuple[Tensor | None, bool]:
        """Fill the filters' gradients that are given.

        Returns the input's gradient, and whether it has a row for each token rather than position.
        """
        ids, table, static_table, weights, _ = inputs
        bank, shape, weights = self._bank, table.shape, tuple(weights)
        batch, length = shape[:2] if ids is None else ids.shape
        winners = (grad, windows, ids, batch, length, shape[0], padding_idx)
        # A frozen weight stands in for its gradient, which is never written.
        targets = tuple([w if g is None else g for w, g in zip(weights, weight_grads, strict=True)])

        scattered = transposed = None
        if self._input_grad and route == routes.SCATTER:
            rows = shape[0] if self._into_table else batch * length
            scattered = table.new_zeros(rows, bank.dim, dtype=torch.float32)
        elif self._input_grad:
            dtype = self._dtype if route == routes.BY_POSITION else torch.float32
            transposed = table.new_empty(bank.dim, bank.row_size, dtype=dtype)

        if route == routes.PROJECTED:
            # The padding row is read like any other, so the filters' gradient needs its winners.
            spread = table.new_zeros(shape[0] + 1, bank.row_size, dtype=torch.float32)
            spread, bias_sums = spread[:-1], spread[-1]
            self._sum_by_token(route, spread, bias_sums, (*winners[:-1], -1))
            # Zero times an unused row must be zero, whatever that row holds.
            assert ids is not None
            unused = ids.new_ones(shape[0], 1, dtype=torch.bool).index_fill_(
                0, ids.flatten(), False
            )
            vectors = library.float32_vectors(table, static_table).masked_fill(unused, 0)
            sums = library.column_products(spread, vectors, self._tf32)
            self._unpack(self._programs, targets, bias_grad, transposed, weights, sums, bias_sums)
            if padding_idx >= 0:
                spread[padding_idx].zero_()
        else:
            tensors = (targets, bias_grad, scattered, transposed, weights, table, static_table)
            self._gather[route](self._programs, *tensors, *winners)

        if transposed is None:
            return scattered, self._into_table
        if route == routes.BY_POSITION:
            return self._by_position(transposed, winners), self._into_table
        if route == routes.BY_TOKEN:
            spread = transposed.new_zeros(shape[0], bank.row_size)
            self._sum_by_token(route, spread, None, winners)
        return library.row_products(spread, transposed, self._tf32), True

    def _sum_by_token(
        self, route: str, spread: Tensor, bias_sums: Tensor | None, winners: Winners
    ) -> None:
        _, _, _, batch, _, rows, _ = winners
        steps, blocks = cdiv(batch, _SPREAD_TEXTS), cdiv(self._bank.row_size, _SPREAD_PLACES)
        programs, each = (blocks, steps) if self._ordered else (blocks * steps, 1)
        self._spread[route](programs, spread, bias_sums, *winners, 0, each * _SPREAD_TEXTS, 0, rows)

    def _by_position(self, transposed: Tensor, winners: Winners) -> Tensor:
        _, _, ids, batch, length, rows, _ = winners
        bank, positions = self._bank, batch * length
        most = max(routes.SCRATCH_BYTES // (bank.row_size * transposed.itemsize), 1)
        parts = []
        for first in range(0, positions, most):
            count = min(most, positions - first)
            spread = transposed.new_zeros(count, bank.row_size)
            first_text = first // length
            texts = cdiv(first + count, length) - first_text
            programs = cdiv(texts, _SPREAD_TEXTS) * cdiv(bank.row_size, _SPREAD_PLACES)
            part = (first_text, _SPREAD_TEXTS, first, count)
            self._spread[routes.BY_POSITION](programs, spread, None, *winners, *part)
            parts.append(library.row_products(spread, transposed, self._tf32))
        parts = parts or [transposed.new_empty(0, bank.dim)]
        values = parts[0] if len(parts) == 1 else torch.cat(parts)
        if not self._into_table:
            return values
        table_grad = values.new_zeros(rows, bank.dim, dtype=torch.float32)
        self._add_rows(cdiv(positions, _ADDED_ROWS), table_grad, values, ids, positions, rows)
        return table_grad
