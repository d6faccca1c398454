"""Tables of projections for a frozen model, which take the fused op's place."""

import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastcnn import backends
from fastcnn.acceleration.descriptions import Branch, Obstacle, Tokens
from fastcnn.acceleration.effects import memory_of
from fastcnn.acceleration.fusion import Group, Kernels, vectors_of
from fastcnn.acceleration.rules import lookups, views
from fastcnn.acceleration.rules.convolutions import convolution
from fastcnn.arguments.activations import activated, check_activation, is_relu
from fastcnn.arguments.checks import compute_dtype, text_lengths
from fastcnn.backends.interface import Tabulated
from fastcnn.backends.records import Network
from fastcnn.modules.layers import find_obstacle

_TABLE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_MOST_TABLES = 32  # a model that makes new filters in every call must not collect them
_building = threading.Lock()


def float32_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.float32, memory_format=torch.contiguous_format, copy=True)


@dataclass(frozen=True)
class TableOptions:
    """See `freeze`."""

    memory_budget: int
    dtype: torch.dtype
    token_counts: Tensor | None

    def __post_init__(self) -> None:
        if self.dtype not in _TABLE_DTYPES:
            raise ValueError(f"table_dtype must be float32, float16 or bfloat16, not {self.dtype}")
        if self.memory_budget < 0:
            raise ValueError(f"memory_budget must not be negative, but is {self.memory_budget}")

    def order(self, table: Tensor, padding_idx: int | None) -> Tensor:
        """The ids, with those first that are most worth tabulating."""
        rows, device = len(table), table.device
        if self.token_counts is None:
            counts = torch.arange(rows, 0, -1, device=device)
            counts[-2:] = rows + 1  # where the tutorials keep their unknown and padding tokens
        else:
            counts = self.token_counts.to(device, copy=True)
            if counts.shape != (rows,):
                raise ValueError(f"token_counts has the shape {list(counts.shape)}, not [{rows}]")
        if padding_idx is not None:
            counts[padding_idx] = counts.max() + 1
        return counts.argsort(descending=True, stable=True)

    def tabulate(self, network: Network, order: Tensor, spent: int = 0) -> Tabulated | None:
        backend = backends.choose(network.table.device.type, network.table.dtype)
        if backend == backends.REFERENCE:
            return None
        if self.dtype == torch.float16:
            _check_float16_range(network)
        budget = max(int(self.memory_budget) - spent, 0)
        with torch.autocast(network.table.device.type, enabled=False):
            return backends.get(backend).tabulate(network, order, budget, self.dtype)


def _check_float16_range(network: Network) -> None:
    taps = max(w.norm(dim=3 if w.dim() == 4 else 1).max() for w in network.weights)
    if (bound := float(network.table.norm(dim=1).max() * taps)) > torch.finfo(torch.float16).max:
        raise ValueError(f"products of up to {bound:.3g} would overflow float16; use bfloat16")


class _Ingredients(NamedTuple):
    """All that a table depends on."""

    form: object
    tensors: list[Tensor | None]

    @classmethod
    def of(cls, source: Tokens, group: Group) -> "_Ingredients":
        channels, branches = source.text.channels, group.branches
        tensors: list[Tensor | None] = [one.table for channel in channels for one in channel]
        for branch in branches:
            tensors += branch.weight, branch.bias, branch.signs
        layouts = [(one.sides, getattr(one.arrange, "args", None)) for one in branches]
        return cls((group.relu, list(map(len, channels)), layouts), tensors)

    def match(self, other: "_Ingredients") -> bool:
        return self.form == other.form and all(map(_same, self.tensors, other.tensors))

    def kept(self) -> "_Ingredients":
        """With copies of all but the parameters, whose changes `before_writing` hears of."""
        own = [t if t is None or type(t) is nn.Parameter else t.clone() for t in self.tensors]
        return self._replace(tensors=own)


def _same(kept: Tensor | None, found: Tensor | None) -> bool:
    if kept is None or found is None or type(kept) is nn.Parameter:
        return kept is found
    return (kept.dtype, kept.device) == (found.dtype, found.device) and torch.equal(kept, found)


@dataclass
class _Entry:
    ingredients: _Ingredients
    table: Tabulated | None
    spent: int  # of the budget


def _branches(ids: Tensor, embeddings: list[Any], convs: list[Any]) -> list[Branch]:
    """The layers that `fused_features` takes, in the terms of the rules."""
    text, *others = (
        lookups.embedding(F.embedding, ids, layer.weight, layer.padding_idx) for layer in embeddings
    )
    text = lookups.add_texts(torch.add, text, *others) if others else text
    branches: list[Branch] = []
    for conv in convs:
        is_flat = isinstance(conv, nn.Conv1d)
        x = (
            views.view(torch.transpose, text, 1, 2)
            if is_flat
            else views.view(torch.unsqueeze, text, 1)
        )
        options = (conv.weight, conv.bias, 1, conv.padding)
        branches += convolution(F.conv1d if is_flat else F.conv2d, x, *options).branches
    return branches


class Tables(Kernels):
    """Tabulates each group of filters when it is first used."""

    def __init__(self, options: TableOptions) -> None:
        self._options = options
        self._entries: list[_Entry] = []

    @property
    def built(self) -> list[Tabulated]:
        return [entry.table for entry in self._entries if entry.table is not None]

    def features(self, group: Group) -> Tensor:
        source = group.branches[0].source
        if not isinstance(source, Tokens) or source.text.dtype == torch.float64:
            return super().features(group)
        if (table := self._table_for(source, group)) is None:
            return super().features(group)
        features = table(source.ids().long().contiguous(), group.lengths)
        return features.to(compute_dtype(features.device.type, source.text.dtype))

    def of_layers(self, ids: Tensor, embedding: Any, convs: Any, **options: Any) -> Tensor:
        lengths, static = options["lengths"], options["static_embedding"]
        if embedding is None or ids.dim() != 2 or find_obstacle([embedding, static], convs):
            return super().of_layers(ids, embedding, convs, **options)
        try:
            branches = _branches(ids, [embedding] if static is None else [embedding, static], convs)
        except Obstacle:
            branches = []
        if not branches:
            return super().of_layers(ids, embedding, convs, **options)
        check_activation(activation := options["activation"])
        if lengths is not None:
            lengths = text_lengths(lengths, len(ids), ids.device).contiguous()
        return activated(self.features(Group(branches, lengths, is_relu(activation))), activation)

    def before_writing(self, memories: set[int]) -> None:
        for entry in self._entries:
            if any(t is not None and memory_of(t) in memories for t in entry.ingredients.tensors):
                entry.table = None

    def _table_for(self, source: Tokens, group: Group) -> Tabulated | None:
        wanted = _Ingredients.of(source, group)
        if (entry := self._find(wanted)) is None:
            with _building:
                if (entry := self._find(wanted)) is None and len(self._entries) < _MOST_TABLES:
                    entry = self._build(source, group, wanted)
                    self._entries = [*self._entries, entry]
        return None if entry is None else entry.table

    def _find(self, wanted: _Ingredients) -> _Entry | None:
        return next((entry for entry in self._entries if entry.ingredients.match(wanted)), None)

    def _build(self, source: Tokens, group: Group, ingredients: _Ingredients) -> _Entry:
        channels = source.text.channels
        rows = min(len(lookup.table) for channel in channels for lookup in channel)
        table = vectors_of(torch.arange(rows, device=source.text.device), channels).float()
        weights, biases = group.filters()
        own_biases = [
            table.new_zeros(len(weight)) if bias is None else float32_copy(bias)
            for weight, bias in zip(weights, biases, strict=True)
        ]
        padding = [side for branch in group.branches for side in branch.sides]
        no_classifier = (table.new_empty(0, sum(map(len, weights))), table.new_empty(0))
        filters = (list(map(float32_copy, weights)), own_biases, padding)
        network = Network(table, *filters, *no_classifier, group.relu)
        order = self._options.order(table, channels[0][0].padding_idx)
        built = self._options.tabulate(network, order, sum(one.spent for one in self._entries))
        row_bytes = sum(len(w) * w.shape[2] for w in weights) * self._options.dtype.itemsize
        return _Entry(ingredients.kept(), built, 0 if built is None else built.rows * row_bytes)
