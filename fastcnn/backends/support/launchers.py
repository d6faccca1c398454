"""What a GPU backend supplies to `gpu.Primitives`: classes that launch its kernels.

Each is made for tensors like the given ones, and serves them at any batch size and length.
`tokens` is the table's rows, or 0 where there is a row for each position instead.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from fastcnn.backends.records import ConvInputs


class ForwardLauncher(Protocol):
    features: int  # all widths' filters together

    def __init__(self, inputs: ConvInputs, dtype: torch.dtype, tf32: bool) -> None: ...

    def route(self, batch: int, length: int, tokens: int, /) -> str:
        """Name the cheapest way to the result."""

    def __call__(
        self,
        route: str,
        features: Tensor,
        windows: Tensor,
        inputs: ConvInputs,
        biases: Sequence[Tensor],
        lengths: Tensor | None,
        relu: bool,
    ) -> None:
        """Fill `features` and `windows`."""


class BackwardLauncher(Protocol):
    def __init__(
        self,
        inputs: ConvInputs,
        dtype: torch.dtype,
        tf32: bool,
        *,
        trained: Sequence[bool],
        input_grad: bool,
        into_table: bool,
        ordered: bool,
    ) -> None:
        """
        trained: which widths' weights get a gradient.
        input_grad: whether the table or float input gets one.
        into_table: that gradient may be added to the table's own rows, in float32.
        ordered: every sum must be taken in a fixed order.
        """

    def route(self, batch: int, length: int, tokens: int, /) -> str:
        """Name the cheapest way to the result."""

    def __call__(
        self,
        route: str,
        weight_grads: Sequence[Tensor | None],
        bias_grad: Tensor | None,
        inputs: ConvInputs,
        grad: Tensor,
        windows: Tensor,
        padding_idx: int,
    ) -> tuple[Tensor | None, bool]:
        """Fill the filters' gradients that are given.

        Returns the input's gradient, and whether it has a row for each token rather than position.
        """


class LrnLauncher(Protocol):
    def __init__(
        self,
        x: Tensor,
        channels_last: bool,
        pool: int,
        normalise: bool,
        before: int,
        after: int,
        beta: float,
    ) -> None:
        """A window reaches `before` and `after` so many channels."""

    def __call__(
        self, result: Tensor, grad: Tensor | None, x: Tensor, alpha: float, beta: float, k: float
    ) -> None:
        """Fill `result` with the output or, given `grad`, with the gradient for `x`.

        `alpha` multiplies a window's sum of squares, not their mean.
        """
