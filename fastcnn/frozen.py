"""Immutable snapshots of a model, for inference."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from fastcnn import reference
from fastcnn.acceleration.forward import FUSED_TWINS, Bound, could_fuse, install
from fastcnn.acceleration.report import Report
from fastcnn.acceleration.tables import TableOptions, Tables, float32_copy
from fastcnn.arguments import checks
from fastcnn.arguments.activations import Activation, activated, is_relu
from fastcnn.arguments.padding import flat_sides
from fastcnn.backends.interface import Tabulated
from fastcnn.backends.records import Network
from fastcnn.modules.layers import call_obstacle, find_obstacle, warn_unfused
from fastcnn.modules.linear_term import TextCNNWithLinearTerm
from fastcnn.modules.textcnn import TextCNN
from fastcnn.reference.textcnn import Inputs, conv_padding, split_inputs
from fastcnn.torch_private import has_hooks

_METHODS = ("forward", "features", "winning_windows", "classify", "_pool")


def freeze(
    model: nn.Module,
    memory_budget: int = 512 << 20,
    table_dtype: torch.dtype = torch.float32,
    token_counts: Tensor | None = None,
) -> "FrozenTable | FrozenWithTerm | FrozenModule | FrozenCopy":
    """Snapshot fastcnn's models, or any that `accelerate` takes, as they compute in `eval()` mode.

    The result is called like the model, from any number of threads, and later changes to the
    model do not reach it. A module of your own is tabulated in its first call.

    Args:
        memory_budget: bytes for a TextCNN's table of projections. Tokens that do not fit are
            projected on demand, with the same result.
        table_dtype: float16 or bfloat16 tabulate twice the rows, at that type's rounding error.
        token_counts: each id's frequency, [vocab_size], to choose the rows by. Without it, low
            ids are taken to be the frequent ones.
    """
    if not isinstance(model, nn.Module) or not could_fuse(model):
        raise TypeError(f"freeze takes a module with convolutions, not {type(model).__name__}")
    is_ours = isinstance(model, (reference.TextCNN, reference.LRNCharFCN))
    for layer in model.modules():
        if replaced := [name for name in _METHODS[: None if is_ours else 1] if _own(layer, name)]:
            # Such a function refers to the original model, so no copy could be a snapshot.
            raise ValueError(
                f"{replaced[0]} is replaced on the instance; override it in a subclass"
            )
    if type(model) is TextCNNWithLinearTerm and not has_hooks(model):
        filters = freeze(model.filters_only(), memory_budget, table_dtype, token_counts)
        return FrozenWithTerm(filters, _inference_copy(model.linear))
    counts = None if token_counts is None else torch.as_tensor(token_counts).clone()
    options = TableOptions(memory_budget, table_dtype, counts)
    if not is_ours:
        snapshot, tables = _inference_copy(model), Tables(options)
        install(snapshot, Report(verbose=False), tables)
        return FrozenModule(snapshot, tables)
    # In training mode, reading a parametrized weight may change it.
    snapshot = _inference_copy(model) if any(map(is_parametrized, model.modules())) else model
    if isinstance(snapshot, reference.TextCNN) and (embedding := snapshot.embedding) is not None:
        weight = embedding.weight
        order = options.order(weight, embedding.padding_idx)
        if obstacle := _obstacle(snapshot):
            warn_unfused(obstacle)
        elif weight.dtype != torch.float64:
            network, head = _network(snapshot), None
            if not is_relu(snapshot.activation):
                head = _Head(copy.deepcopy(snapshot.activation), *network[4:6])
                network = Network(*network[:4], head.weight[:0], head.bias[:0], relu=False)
            if table := options.tabulate(network, order):
                return FrozenTable(table, snapshot.mask_padding, weight.device, weight.dtype, head)
    return FrozenCopy(_inference_copy(model) if snapshot is model else snapshot)


def _own(layer: nn.Module, method: str) -> bool:
    found = vars(layer).get(method)
    return (found.__func__.own if isinstance(found, Bound) else found) is not None


@dataclass(frozen=True, eq=False)
class _Head:
    """What follows the table, where the kernels lack the activation."""

    activation: Activation
    weight: Tensor
    bias: Tensor

    def __call__(self, maxima: Tensor) -> Tensor:
        return torch.addmm(self.bias, activated(maxima, self.activation), self.weight.T)


@dataclass(frozen=True, eq=False)
class FrozenTable:
    """A TextCNN served from its tabulated projections."""

    _table: Tabulated
    _mask_padding: bool
    device: torch.device
    dtype: torch.dtype
    _head: _Head | None = None

    @property
    def tabulated_rows(self) -> int:
        return self._table.rows

    @property
    def nbytes(self) -> int:
        return self._table.nbytes

    def __call__(self, inputs: Inputs) -> Tensor:
        ids, lengths = split_inputs(inputs, self._mask_padding)
        ids = checks.integers("ids", ids, 2, self.device).contiguous()
        if lengths is not None:
            lengths = checks.text_lengths(lengths, len(ids), self.device).contiguous()
        logits = self._table(ids, lengths)
        if self._head is not None:
            logits = self._head(logits)
        return logits if logits.dtype == self.dtype else logits.to(self.dtype)


@dataclass(frozen=True, eq=False)
class FrozenWithTerm:
    """Frozen filters, and a copy of the linear term beside them."""

    _filters: Any
    _linear: nn.Module

    @property
    def tabulated_rows(self) -> int:
        return self._filters.tabulated_rows

    @property
    def nbytes(self) -> int:
        return self._filters.nbytes + sum(weight.nbytes for weight in self._linear.parameters())

    def __call__(self, inputs: Inputs) -> Tensor:
        return self._linear(inputs, self._filters(inputs))


@dataclass(frozen=True, eq=False)
class FrozenCopy:
    """A private copy of a model that has nothing to tabulate."""

    _model: nn.Module
    tabulated_rows = 0

    @property
    def nbytes(self) -> int:
        return sum(parameter.nbytes for parameter in self._model.parameters())

    def __call__(self, inputs: Inputs) -> Tensor:
        with torch.no_grad():
            return self._model(inputs)


@dataclass(frozen=True, eq=False)
class FrozenModule:
    """A private copy of a user's module, whose fused parts are served from tables."""

    _model: nn.Module
    _tables: Tables

    @property
    def tabulated_rows(self) -> int:
        return sum(table.rows for table in self._tables.built)

    @property
    def nbytes(self) -> int:
        parts: Any = (*self._model.parameters(), *self._model.buffers(), *self._tables.built)
        return sum(part.nbytes for part in parts)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return self._model(*args, **kwargs)


def _obstacle(model: reference.TextCNN) -> str | None:
    """Name what the table would leave out of the model's own computation."""
    kind = type(model)
    for method in _METHODS:
        known = [getattr(plain, method) for plain in (TextCNN, reference.TextCNN)]
        if getattr(kind, method) not in known:
            return f"{kind.__name__}'s own {method}"
    return (
        ("hooks on the model" if has_hooks(model) else None)
        or find_obstacle([model.embedding, model.static_embedding], model.convs)
        or call_obstacle(model.dropout, nn.Dropout)
        or call_obstacle(model.fc, nn.Linear)
    )


@torch.no_grad()
def _network(model: Any) -> Network:
    table = float32_copy(model.embedding.weight)
    if model.static_embedding is not None:
        checks.second_table(model.static_embedding.weight, model.embedding.weight)
        table += model.static_embedding.weight
    weights = [conv.weight for conv in model.convs]
    biases = [conv.bias for conv in model.convs]
    checks.filters(model.embedding.weight, weights, biases, model.embedding.weight.dtype)
    if model.fc.weight.shape[1] != sum(map(len, weights)):
        raise ValueError(f"fc takes {model.fc.weight.shape[1]} features, not what the convs give")
    if model.fc.bias is not None and model.fc.bias.shape != model.fc.weight.shape[:1]:
        raise ValueError(
            f"fc has {len(model.fc.weight)} classes but {model.fc.bias.numel()} biases"
        )
    padding = flat_sides([conv_padding(conv) for conv in model.convs], weights)
    layers = [*model.convs, model.fc]
    *own_biases, class_bias = (
        table.new_zeros(len(layer.weight)) if layer.bias is None else float32_copy(layer.bias)
        for layer in layers
    )
    filters = [float32_copy(weight) for weight in weights], own_biases
    return Network(table, *filters, padding, float32_copy(model.fc.weight), class_bias)


def _inference_copy(model: nn.Module) -> nn.Module:
    # Pruning leaves a computed weight on its layer, and deepcopy refuses tensors with a history.
    attributes = [value for layer in model.modules() for value in vars(layer).values()]
    detached = {id(t): t.detach().clone() for t in attributes if isinstance(t, Tensor)}
    snapshot = copy.deepcopy(model, detached).eval().requires_grad_(False)
    snapshot.__class__ = FUSED_TWINS.get(type(model), type(snapshot))
    return snapshot
