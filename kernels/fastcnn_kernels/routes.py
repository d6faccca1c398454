"""The choice among ways to the same result, by counting their work. It does not need Triton.

Work is counted in TF32 multiply-adds. The prices come from an H100's rated throughputs, and no GPU
has timed them. bench/test_gpu.py times each choice against the others.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

DIRECT = "direct"  # forward: multiply the rows of each window
DISTINCT = "distinct"  # forward: project each token of the batch once, if they prove to be few
SCATTER = "scatter"  # backward: add each winner's weights to the rows that it read
BY_POSITION = "by position"  # backward: one product, with a row for each position
BY_TOKEN = "by token"  # backward: one product, with a row for each token of the table
PROJECTED = "projected"  # backward: both gradients are products with a row for each token
ONE_HOT = "one-hot"  # the character net's first layer, as a convolution of one-hot vectors
GATHERED = "gathered"  # that layer as a sum of one column of weights for each tap

SCRATCH_BYTES = 256 << 20  # the most that a route may hold in rows of projections

_MEMORY = 300  # moving one float32 to or from memory
_CACHED = 128  # loading one from the L2 cache
_ATOMIC = 192  # adding to one atomically
_KEY = 50  # taking the maximum over one score of a product
_DISTINCT_SHARE = 0.25  # of a batch's positions, whose tokens are new: typical of real text
_POOLING_TEXTS = 16  # summing the windows of fewer texts than this takes no less time
_LAUNCH = 2.5e9  # ten microseconds of the host, which everyday batches wait for
_LIBRARY_CALL = 3 * _LAUNCH


def multiply_add(itemsize: int, tf32: bool) -> float:
    """The price of one, for operands of this size."""
    return 0.5 if itemsize == 2 else 1 if tf32 else 8


class Work(NamedTuple):
    """The routes that a call can take, with their prices for one tap of one filter."""

    dim: int
    taps: int  # of all filters together
    itemsize: int  # of the type to multiply in
    tf32: bool

    def _can_project(self, tokens: int) -> bool:
        return 0 < tokens * self.taps * 4 <= SCRATCH_BYTES

    def _table_product(self, tokens: int) -> float:
        """The price of a float32 product with a row for each token."""
        return tokens * (self.dim * multiply_add(4, self.tf32) + _MEMORY)

    def _row_prices(self) -> tuple[float, float, float]:
        """Multiplying a position's row; projecting and storing a token's; summing a position's."""
        product, share = self.dim * multiply_add(self.itemsize, self.tf32), self.itemsize / 4
        return product + _KEY, product + share * _MEMORY / 2, share * _CACHED

    def rows_worth_projecting(self, batch: int, length: int, tokens: int) -> int:
        """With more distinct tokens than this, a batch is better multiplied window by window."""
        direct, projected, summed = self._row_prices()
        even = int(batch * length * max(direct - summed, 0) / projected)
        return min(even, tokens, SCRATCH_BYTES // (self.taps * self.itemsize))

    def forward(self, batch: int, length: int, tokens: int) -> dict[str, float]:
        """`tokens` is the table's rows, or 0 for a float input."""
        direct, projected, summed = self._row_prices()
        positions = batch * length
        prices = {DIRECT: positions * direct}
        if tokens:
            distinct = min(positions * _DISTINCT_SHARE, tokens)
            # One program sums all the windows of a text, so a few long texts leave the GPU idle.
            busy = max(batch, _POOLING_TEXTS) * length
            clearing = (tokens * _MEMORY + _LAUNCH / 4) / self.taps
            prices[DISTINCT] = distinct * projected + busy * summed + clearing
        return prices

    def backward(
        self, batch: int, length: int, tokens: int, filters: bool, inputs: bool, ordered: bool
    ) -> dict[str, float]:
        """For the gradients of the `filters`, the `inputs` or both. `ordered` rules atomics out.

        `tokens` is the table's rows, or 0 where the inputs' gradient has a row for each position.
        """
        dim, taps, itemsize, tf32 = self
        launch, library = _LAUNCH / taps, _LIBRARY_CALL / taps
        # Dropout and the L1 cache spare about half of the winners' rows.
        gather = batch * dim * _CACHED / 2 if filters else 0
        prices = {}
        if not (ordered and inputs):
            prices[SCATTER] = gather + (batch * dim * _ATOMIC if inputs else 0)
        if inputs:
            row = dim * multiply_add(itemsize, tf32) + 2 * _MEMORY * itemsize / 4
            launches = 1 if not tokens else 13 if ordered else 3  # ordered sums need a sort
            prices[BY_POSITION] = gather + batch * length * row + launches * launch + library
        if self._can_project(tokens):
            spreading = tokens * _MEMORY + launch
            product = self._table_product(tokens) + library
            if inputs:
                prices[BY_TOKEN] = gather + spreading + product
            if filters:
                prices[PROJECTED] = spreading + (2 if inputs else 1) * product + 5 * launch
        return prices


def cheapest(prices: dict[str, float]) -> str:
    return min(prices, key=prices.__getitem__)


def chooser(prices_for: Callable[..., dict[str, float]]) -> Callable[..., str]:
    """A function from a batch's sizes to its cheapest route, which remembers recent answers."""
    return lru_cache(maxsize=1024)(lambda *sizes: cheapest(prices_for(*sizes)))


def first_layer(symbols: int, itemsize: int, tf32: bool) -> dict[str, float]:
    """The character net's, for one tap of one filter at one position."""
    return {ONE_HOT: symbols * multiply_add(itemsize, tf32), GATHERED: _MEMORY}
