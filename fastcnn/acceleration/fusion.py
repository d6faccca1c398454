"""Computes maxima from their descriptions, with one call for all branches that read one text."""

import math
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcnn.acceleration.descriptions import (
    Branch,
    Channels,
    Lookup,
    Pooled,
    Scores,
    Shape,
    Tokens,
)
from fastcnn.functional import conv_pool_windows
from fastcnn.modules.layers import fused_features


class Group(NamedTuple):
    """The branches of one call. `relu` says that the op takes the first step of each."""

    branches: Sequence[Branch]
    lengths: Tensor | None
    relu: bool

    def filters(self) -> tuple[list[Tensor], list[Tensor | None]]:
        """The weights and biases, negated where the lowest score is the one that counts."""
        weights, biases = [], []
        for branch in self.branches:
            weight, bias, signs = branch.filters(), branch.bias, branch.signs
            if signs is not None:
                signs = signs.to(weight.dtype)
                weight = weight * signs.view(-1, *[1] * (weight.dim() - 1))
                bias = None if bias is None else bias * signs
            weights.append(weight)
            biases.append(bias)
        return weights, biases


class Kernels:
    """The fused op. A frozen model puts its tables in this place."""

    def features(self, group: Group) -> Tensor:
        """[texts, total filters]"""
        source = group.branches[0].source
        sides = [branch.sides for branch in group.branches]
        filters = (*group.filters(), group.lengths, sides)
        pool = partial(conv_pool_windows, activation="relu" if group.relu else None)
        if not isinstance(source, Tokens):
            return pool(None, source.floats(), *filters)[0]
        (lookup, *added), *others = source.text.channels
        if added or others:
            _, table, ids = distinct_vectors(source)
            return pool(ids, table, *filters)[0]
        options = (lookup.padding_idx, lookup.sparse)
        # nn.Embedding copies its rows, so its table may change before the backward pass.
        return pool(source.ids(), _table(lookup), *filters, *options, keeps_rows=True)[0]

    def of_layers(self, *args: Any, **kwargs: Any) -> Tensor:
        """What the model's own call of `fused_features` gives."""
        return fused_features(*args, **kwargs)

    def before_writing(self, memories: set[int]) -> None:
        """Is told of the model's edits in place, by `effects.memory_of`."""


def _table(lookup: Lookup) -> Tensor:
    table = lookup.table
    return table.detach() if table.requires_grad and not lookup.trained else table


def vectors_of(ids: Tensor, channels: Channels) -> Tensor:
    sums = []
    for channel in channels:
        first, *rest = (
            F.embedding(ids, _table(one), one.padding_idx, sparse=one.sparse) for one in channel
        )
        sums.append(sum(rest, first))
    return torch.cat(sums, -1) if len(sums) > 1 else sums[0]


def distinct_vectors(source: Tokens) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct ids, a table of their vectors, and the texts as rows of that table."""
    memo, key = source.text.memo, ("distinct", source.key)
    if key not in memo:
        memo[key] = source.ids().unique(return_inverse=True)
    ids, rows = memo[key]
    return ids, vectors_of(ids, source.text.channels), rows


def maxima(wanted: Iterable[Pooled], kernels: Kernels, are_joined: bool) -> list[Tensor]:
    """Each as a new tensor. If they `are_joined`, a loss that reaches one reaches all."""
    by_source: dict[Hashable, dict[int, Branch]] = {}
    pairs = [(pooled.scores, pooled.shape) for pooled in wanted if pooled.scores is not None]
    for scores, _ in pairs:
        for branch in scores.branches:
            key = (branch.source.key, branch.weight.dtype, branch.mask is None)
            by_source.setdefault(key, {})[id(branch)] = branch
    found: dict[int, Tensor] = {}
    for branches in by_source.values():
        for group in _groups(list(branches.values())):
            parts = _features_by_branch(group, kernels, are_joined)
            for branch, y in zip(group.branches, parts, strict=True):
                y = y if branch.signs is None else y * branch.signs.to(y.dtype)
                for step in branch.steps[group.relu :]:
                    y = step(y)
                found[id(branch)] = y
    return [
        _arranged([found[id(branch)] for branch in scores.branches], scores, shape)
        for scores, shape in pairs
    ]


def _features_by_branch(group: Group, kernels: Kernels, are_joined: bool) -> Sequence[Tensor]:
    """The op gives zeros to filters that the loss does not reach, where PyTorch gives no gradient.

    An optimizer would decay those filters and move them by momentum, so the zeros are dropped.
    """
    counts = [branch.weight.shape[0] for branch in group.branches]
    if len(counts) == 1:
        return [kernels.features(group)]
    if are_joined or not torch.is_grad_enabled():
        return kernels.features(group).split_with_sizes(counts, 1)
    is_reached = [True] * len(counts)

    def note(gradients: Any) -> None:
        is_reached[:] = (gradient is not None for gradient in gradients)

    def drop_zeros(index: int, gradients: Any, _: Any) -> Any:
        is_spurious = not is_reached[index] and gradients[0] is not None and not gradients[0].any()
        return (None,) if is_spurious else None

    def gated(index: int, tensor: Any) -> Any:
        if tensor is not None and tensor.requires_grad:
            tensor = tensor.view_as(tensor)
            tensor.grad_fn.register_hook(partial(drop_zeros, index))
        return tensor

    branches = [
        branch._replace(weight=gated(index, branch.weight), bias=gated(index, branch.bias))
        for index, branch in enumerate(group.branches)
    ]
    parts = kernels.features(group._replace(branches=branches)).split_with_sizes(counts, 1)
    if parts[0].grad_fn is not None:
        parts[0].grad_fn.register_prehook(note)
    return parts


def _groups(branches: list[Branch]) -> list[Group]:
    relu = all(one.steps[:1] == (torch.relu,) and one.signs is None for one in branches)
    counts = [branch.mask.counts for branch in branches if branch.mask is not None]
    if not counts:
        return [Group(branches, None, relu)]
    # A text of length n has n + extra windows, and at least one.
    extras = counts[0].new_tensor([[sum(one.sides) - one.width + 1] for one in branches])
    wanted = torch.stack(counts).clamp(min=1)
    lengths = (wanted - extras).clamp(min=0)
    shared = lengths.amin(0)
    if torch.equal((shared + extras).clamp(min=1), (lengths + extras).clamp(min=1)):
        return [Group(branches, shared, relu)]
    return [Group([one], own, relu) for one, own in zip(branches, lengths, strict=True)]


def _arranged(parts: list[Tensor], scores: Scores, shape: Shape) -> Tensor:
    y = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
    if (at := scores.filter_dim) is not None and (between := math.prod(scores.shape[at + 1 :])) > 1:
        between //= scores.windows if (scores.window_dim or 0) > at else 1
        if between > 1:  # some of the texts' dimensions follow the filters'
            y = y.reshape(-1, between, scores.filters).mT
    # A copy, as PyTorch's max gives: it may be edited in place, or viewed in any shape.
    return y.reshape(shape).clone(memory_format=torch.contiguous_format)
