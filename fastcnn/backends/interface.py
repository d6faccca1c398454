"""What a backend module supplies. mypy holds each one to it, in `fastcnn.backends`.

Arguments arrive checked, contiguous and on one device, and no output is empty. Only what needs a
look at the values (the range of the ids) is left to the backend.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from fastcnn.backends.records import ConvInputs, Gradients, LrnOptions, Network, Wanted
from fastcnn.backends.support.adam import AdamTables, RowHistory, StepConstants


class Tabulated(Protocol):
    """A frozen network. It can be pickled, and called from several threads."""

    @property
    def rows(self) -> int:
        """How many tokens are tabulated."""

    @property
    def nbytes(self) -> int:
        """All the memory that it holds."""

    def __call__(self, ids: Tensor, lengths: Tensor | None) -> Tensor:
        """Float32 logits, or the features if there are no classes. The batch may be empty."""


class CharacterKernels(Protocol):
    """The character net's layers on channels-last texts.

    Every tensor is float32 or float64, but a weight may be stored in a half type beside float32.
    `dtype` is the precision that is asked for: with bfloat16, products may be rounded to it.
    """

    def look_up(self, ids: Tensor, table: Tensor) -> Tensor:
        """[B, T, F]: each window's sum of `table[tap, id]`, where `table` is [k, symbols, F]."""

    def look_up_gradient(self, grad: Tensor, ids: Tensor, symbols: int) -> Tensor:
        """The gradient of `look_up` for its table."""

    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """Conv1d from [B, L, C] to [B, T, F]."""

    def input_gradient(self, grad: Tensor, x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """The gradient of `convolve` for `x`."""

    def weight_gradient(
        self, grad: Tensor, x: Tensor, weight: Tensor, dtype: torch.dtype
    ) -> Tensor:
        """The gradient of `convolve` for `weight`."""


class Backend(Protocol):
    @property
    def characters(self) -> CharacterKernels | None:
        """None where PyTorch's own convolutions serve."""

    def why_not(self, device_type: str, dtype: torch.dtype) -> str | None:
        """The reason, with its remedy, that this backend cannot compute there; None if it can."""

    def conv_pool_forward(
        self,
        inputs: ConvInputs,
        biases: Sequence[Tensor],
        lengths: Tensor | None,
        dtype: torch.dtype,
        relu: bool,
    ) -> tuple[Tensor, Tensor]:
        """Return the features (`dtype`) and their windows (int32), both [B, total filters].

        biases: one per width, or none at all.
        lengths: int64 [B], taken as at most L. A text of length n has the windows
            0 .. max(n + left + right - k, 0).
        dtype: the precision to multiply in, at least. Under autocast the inputs' may differ.
        relu: if False, a feature is the highest score, whatever its sign.

        A feature's window is its first maximum, or -1 where ReLU gave 0. NaN beats everything.
        """

    def conv_pool_backward(
        self, inputs: ConvInputs, grad: Tensor, windows: Tensor, wanted: Wanted
    ) -> Gradients:
        """`windows` may come from the forward pass of any backend."""

    def tabulate(
        self, network: Network, order: Tensor, memory_budget: int, dtype: torch.dtype
    ) -> Tabulated | None:
        """Store in `dtype` the projections of as many ids as fit the budget, taken in `order`.

        None means that this backend has no kernel for serving from such a table.
        """

    def lrn_forward(self, x: Tensor, options: LrnOptions) -> Tensor:
        """See `LrnOptions`."""

    def lrn_backward(self, grad: Tensor, x: Tensor, options: LrnOptions) -> Tensor:
        """The gradient of `lrn_forward` for `x`."""

    def adam_rows(
        self,
        tables: AdamTables,
        rows: Tensor,
        values: Tensor,
        history: RowHistory,
        step: StepConstants,
    ) -> None:
        """See `support.adam.adam_rows`, which defines it."""


def network_logits(
    backend: Backend, network: Network, ids: Tensor, lengths: Tensor | None
) -> Tensor:
    """What a `Tabulated` network gives, from a backend's forward pass and with no table."""
    classes, filters = network.class_weight.shape
    if not len(ids):
        return network.class_bias.new_empty(0, classes or filters)
    inputs = ConvInputs(ids, network.table, None, network.weights, network.padding)
    with torch.autocast(ids.device.type, enabled=False):
        features, _ = backend.conv_pool_forward(
            inputs, network.biases, lengths, network.table.dtype, network.relu
        )
        if not classes:
            return features
        return torch.addmm(network.class_bias, features, network.class_weight.T)
