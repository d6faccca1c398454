"""The arguments and results of the primitives in `interface`."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

TableGradient = Literal["none", "dense", "sparse"]


class ConvInputs(NamedTuple):
    """What both passes of lookup + convolutions + max read.

    ids: int64 [B, L], where L may be 0. None means that `table` is the input, [B, L, D].
    table: [V, D]. Rows of `static_table`, if given, are added to its rows.
    weights: one per width, each [F, 1, k, D] or [F, D, k], all of one dtype.
    padding: left and right for each width in turn. Window t reads positions t - left onwards,
        and positions outside 0 .. L - 1 are zero vectors.
    """

    ids: Tensor | None
    table: Tensor
    static_table: Tensor | None
    weights: Sequence[Tensor]
    padding: Sequence[int]

    def sizes(self) -> tuple[int, int, int]:
        """The batch size, the length, and the table's rows, of which a float input has none."""
        shape = self.table.shape
        if self.ids is None:
            return shape[0], shape[1], 0
        batch, length = self.ids.shape
        return batch, length, shape[0]

    def contiguous(self) -> "ConvInputs":
        ids, table, static_table, weights, padding = self
        return ConvInputs(
            None if ids is None else ids.contiguous(),
            table.contiguous(),
            None if static_table is None else static_table.contiguous(),
            [weight.contiguous() for weight in weights],
            padding,
        )


class Wanted(NamedTuple):
    """Which gradients a backward pass computes."""

    table: TableGradient
    padding_idx: int  # a row of the table that gets no gradient, or -1
    weights: tuple[bool, ...]  # for each width
    biases: bool


class Gradients(NamedTuple):
    """Each has its parameter's shape and dtype, or is None if it was not wanted.

    A sparse gradient for the table is `table` [n, D] with int64 `rows` [n], which may repeat.
    """

    table: Tensor | None
    rows: Tensor | None
    weights: Sequence[Tensor | None]
    biases: Tensor | None  # [total filters], in the weights' dtype


class LrnOptions(NamedTuple):
    """Local response normalisation of [N, C, S], or of [N, S, C] if `channels_last`.

    pool: if positive (channels-last only), ReLU and a max-pool along S with this window and
        stride come first, and S // pool positions remain. The first maximum wins.
    size: channel c sums the squares of c - size // 2 .. c + (size - 1) // 2. With a pool, 0 leaves
        the normalisation out.
    """

    channels_last: bool
    pool: int
    size: int
    alpha: float
    beta: float
    k: float

    def reach(self, channels: int) -> tuple[int, int]:
        """How many channels a window can hold before and after its own."""
        if not self.size:
            return 0, 0
        return min(self.size // 2, channels - 1), min((self.size - 1) // 2, channels - 1)


class Network(NamedTuple):
    """A whole TextCNN, in float32 copies that the backend may keep. See `ConvInputs`."""

    table: Tensor
    weights: list[Tensor]
    biases: list[Tensor]
    padding: list[int]
    class_weight: Tensor  # [classes, total filters]. With no classes, it gives the features.
    class_bias: Tensor
    relu: bool = True

    @property
    def nbytes(self) -> int:
        parts = (self.table, *self.weights, *self.biases, self.class_weight, self.class_bias)
        return sum(part.nbytes for part in parts)

    def to(self, device: torch.device, dtype: torch.dtype | None = None) -> "Network":
        def moved(*tensors: Tensor) -> list[Tensor]:
            return [tensor.to(device, dtype) for tensor in tensors]

        table, class_weight, class_bias = moved(self.table, self.class_weight, self.class_bias)
        filters = (moved(*self.weights), moved(*self.biases), self.padding)
        return Network(table, *filters, class_weight, class_bias, self.relu)
