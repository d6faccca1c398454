"""What a backend module supplies.

Arguments arrive checked, contiguous and on one device, and no output is empty. Only what needs a
look at the values (the range of the ids) is left to the backend.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


class Network(NamedTuple):
    """A whole TextCNN, in float32 copies that the backend may keep. See `conv_pool_forward`."""

    table: Tensor
    weights: list[Tensor]
    biases: list[Tensor]
    padding: list[int]
    class_weight: Tensor  # [classes, total filters]
    class_bias: Tensor

    @property
    def nbytes(self) -> int:
        parts = (self.table, *self.weights, *self.biases, self.class_weight, self.class_bias)
        return sum(part.nbytes for part in parts)

    def to(self, device: torch.device, dtype: torch.dtype | None = None) -> "Network":
        def moved(*tensors: Tensor) -> list[Tensor]:
            return [tensor.to(device, dtype) for tensor in tensors]

        table, *head = moved(self.table, self.class_weight, self.class_bias)
        return Network(table, moved(*self.weights), moved(*self.biases), self.padding, *head)

    def logits(self, backend: Any, ids: Tensor, lengths: Tensor | None) -> Tensor:
        """Computed by a backend's forward pass, with no table of projections."""
        if not len(ids):
            return self.class_bias.new_empty(0, len(self.class_bias))
        model = (self.table, None, self.weights, self.biases)
        with torch.autocast(ids.device.type, enabled=False):
            features, _ = backend.conv_pool_forward(
                ids, *model, lengths, self.padding, self.table.dtype
            )
            return torch.addmm(self.class_bias, features, self.class_weight.T)


class Tabulated(Protocol):
    """A frozen network. It can be pickled, and called from several threads."""

    @property
    def rows(self) -> int:
        """How many tokens are tabulated."""

    @property
    def nbytes(self) -> int:
        """All the memory that it holds."""

    def __call__(self, ids: Tensor, lengths: Tensor | None) -> Tensor:
        """Logits in float32, [B, classes]. The batch may be empty."""


class Backend(Protocol):
    def why_not(self, device_type: str, dtype: torch.dtype) -> str | None:
        """The reason, with its remedy, that this backend cannot compute there; None if it can."""

    def conv_pool_forward(
        self,
        ids: Tensor | None,
        table: Tensor,
        static_table: Tensor | None,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor],
        lengths: Tensor | None,
        padding: Sequence[int],
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        """Return the features (`dtype`) and their windows (int32), both [B, total filters].

        ids: int64 [B, L], where L may be 0. None means that `table` is the input, [B, L, D].
        table: [V, D]. Rows of `static_table`, if given, are added to its rows.
        weights: one per width, each [F, 1, k, D] or [F, D, k], all of one dtype.
        biases: one per width, or none at all.
        lengths: int64 [B], taken as at most L. A text of length n has the windows
            0 .. max(n + left + right - k, 0). Window t reads positions t - left onwards, and
            positions outside 0 .. L - 1 are zero vectors.
        padding: left and right for each width in turn.
        dtype: the precision to multiply in, at least. Under autocast the inputs' may differ.

        A feature's window is its first maximum, or -1 where ReLU gave 0. NaN beats everything.
        """

    def conv_pool_backward(
        self,
        grad: Tensor,
        windows: Tensor,
        ids: Tensor | None,
        table: Tensor,
        static_table: Tensor | None,
        weights: Sequence[Tensor],
        padding: Sequence[int],
        padding_idx: int,
        table_grad: str,
        weight_grads: Sequence[bool],
        bias_grads: bool,
    ) -> list[Tensor]:
        """Return, in this order and each in its parameter's shape and dtype, what is asked for.

        table_grad: "none"; "dense"; or "sparse", for two tensors: int64 rows [n], which may
            repeat, and values [n, D]. Row `padding_idx` (-1 for none) gets no gradient.
        weight_grads: which widths' weights get a gradient.
        bias_grads: whether to end with one tensor [total filters], in the weights' dtype.
        """

    def tabulate(
        self, network: Network, order: Tensor, memory_budget: int, dtype: torch.dtype
    ) -> Tabulated | None:
        """Store in `dtype` the projections of as many ids as fit the budget, taken in `order`.

        None means that this backend has no kernel for serving from such a table.
        """

    def lrn_forward(
        self,
        x: Tensor,
        channels_last: bool,
        pool: int,
        size: int,
        alpha: float,
        beta: float,
        k: float,
    ) -> Tensor:
        """Local response normalisation of [N, C, S], or of [N, S, C] if `channels_last`.

        pool: if positive (channels-last only), ReLU and a max-pool along S with this window and
            stride come first, and S // pool positions remain. The first maximum wins.
        size: channel c sums the squares of c - size // 2 .. c + (size - 1) // 2. With a pool,
            0 leaves the normalisation out.
        """

    def lrn_backward(
        self,
        grad: Tensor,
        x: Tensor,
        channels_last: bool,
        pool: int,
        size: int,
        alpha: float,
        beta: float,
        k: float,
    ) -> Tensor:
        """The gradient of `lrn_forward` for `x`."""
