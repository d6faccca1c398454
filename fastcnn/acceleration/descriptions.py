"""What a tensor is known to hold, in the terms of the fused op."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Shape = tuple[int, ...]


class Obstacle(Exception):
    """A step cannot be proved to give its result when fused. The message completes "because"."""


class Site(NamedTuple):
    """A lookup or convolution, as it is recognised from one call to the next."""

    kind: str
    shape: Shape  # of its weight
    parameter: int  # that weight's `id`, or 0 if it is computed anew for each call

    @classmethod
    def of(cls, kind: str, weight: Tensor) -> "Site":
        return cls(kind, weight.shape, id(weight) if type(weight) is nn.Parameter else 0)


class Lookup(NamedTuple):
    table: Tensor
    padding_idx: int | None
    sparse: bool
    trained: bool  # whether the table gets a gradient through this lookup


# Vectors that lie side by side, each of them a sum of lookups.
Channels = tuple[tuple[Lookup, ...], ...]


class Text(NamedTuple):
    """A view of the vectors of some ids.

    `strides` and `offset` refer to the contiguous array [*ids.shape, width], with `margins` zero
    vectors before and after each row of ids. How the real tensor is laid out does not matter.
    """

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    sites: frozenset[Site]
    strides: Shape
    offset: int
    ids: Tensor
    channels: Channels
    width: int
    margins: tuple[int, int]
    memo: dict[Hashable, Any]  # what has been found out about the vectors


class Tokens(NamedTuple):
    """The ids [texts, length] that a convolution reads, as a view of `text.ids`."""

    text: Text
    shape: Shape
    strides: Shape
    offset: int

    @property
    def key(self) -> Hashable:
        """Equal for convolutions that can share a call."""
        return id(self.text.memo), self.shape, self.strides, self.offset

    def ids(self) -> Tensor:
        ids = self.text.ids.clone(memory_format=torch.contiguous_format)  # a script's will change
        if len(self.shape) == 2 and (self.shape, self.strides) == (ids.shape, ids.stride()):
            return ids
        view = ids.as_strided(self.shape, self.strides, self.offset)
        return view if len(self.shape) == 2 else view.flatten(0, -2)


class Vectors(NamedTuple):
    """The floats [texts, length, dim] that a convolution reads, as a rearrangement of `x`."""

    x: Tensor
    split: Shape  # `x.shape`, with a flattened text cut into its vectors
    order: Shape
    shape: Shape

    @property
    def key(self) -> Hashable:
        return id(self.x), self.split, self.order

    def floats(self) -> Tensor:
        x = self.x if self.x.shape == self.split else self.x.reshape(self.split)
        return x.permute(self.order).reshape(self.shape)


class Mask(NamedTuple):
    counts: Tensor  # [texts]: how many windows, from the first on, take part in the max
    may_tie: bool  # whether a masked window could equal the maximum


Step = Callable[[Tensor], Tensor]


class Branch(NamedTuple):
    """One convolution, and what has been done to its scores.

    Together the `steps` do not decrease in the scores times `signs`, so they can be left until
    after the max, and act on [texts, filters].
    """

    source: Tokens | Vectors
    weight: Tensor  # as the user passed it
    arrange: "partial[Tensor] | None"  # makes it [F, D, k] or [F, 1, k, D], if it is not
    bias: Tensor | None
    width: int
    sides: tuple[int, int]
    signs: Tensor | None = None  # [filters], each 1 or -1
    mask: Mask | None = None
    steps: tuple[Step, ...] = ()

    def followed_by(self, step: Step) -> "Branch":
        return self._replace(steps=(*self.steps, step))

    def filters(self) -> Tensor:
        return self.weight if self.arrange is None else self.arrange(self.weight)


class Scores(NamedTuple):
    """The windows' scores under the filters of some branches, in order.

    The dimensions other than `filter_dim` and `window_dim` number the texts, in row-major order.
    Either is None if its size would be 1.
    """

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    sites: frozenset[Site]
    branches: tuple[Branch, ...]
    filter_dim: int | None
    window_dim: int | None

    @property
    def filters(self) -> int:
        return 1 if self.filter_dim is None else self.shape[self.filter_dim]

    @property
    def windows(self) -> int:
        return 1 if self.window_dim is None else self.shape[self.window_dim]


class Pooled(NamedTuple):
    """The maxima of `scores` over the windows or, if that is None, something made from maxima."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    sites: frozenset[Site]
    scores: Scores | None


class Positions(NamedTuple):
    """Where the maxima lie. Only PyTorch's own max gives these."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    sites: frozenset[Site]


Description = Text | Scores | Pooled | Positions
DESCRIPTIONS = (Text, Scores, Pooled, Positions)
