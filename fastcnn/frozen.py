"""Immutable snapshots of a model, for inference."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from fastcnn import backends, reference
from fastcnn.arguments import checks
from fastcnn.arguments.padding import flat_sides
from fastcnn.backends.interface import Tabulated
from fastcnn.backends.records import Network
from fastcnn.modules.charfcn import LRNCharFCN
from fastcnn.modules.layers import call_obstacle, find_obstacle, warn_unfused
from fastcnn.modules.textcnn import TextCNN
from fastcnn.reference.textcnn import Inputs, conv_padding, split_inputs

_METHODS = ("forward", "features", "winning_windows", "classify", "_pool")
_TABLE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def freeze(
    model: nn.Module,
    memory_budget: int = 512 << 20,
    table_dtype: torch.dtype = torch.float32,
    token_counts: Tensor | None = None,
) -> "FrozenTable | FrozenCopy":
    """Snapshot a TextCNN or LRNCharFCN as it computes in `eval()` mode.

    The result is called like the model, from any number of threads, and later changes to the
    model do not reach it.

    Args:
        memory_budget: bytes for a TextCNN's table of projections. Tokens that do not fit are
            projected on demand, with the same result.
        table_dtype: float16 or bfloat16 tabulate twice the rows, at that type's rounding error.
        token_counts: each id's frequency, [vocab_size], to choose the rows by. Without it, low
            ids are taken to be the frequent ones.
    """
    if not isinstance(model, (reference.TextCNN, reference.LRNCharFCN)):
        raise TypeError(f"freeze takes a fastcnn TextCNN or LRNCharFCN, not {type(model).__name__}")
    for layer in model.modules():
        if replaced := [name for name in _METHODS if name in vars(layer)]:
            # Such a function refers to the original model, so no copy could be a snapshot.
            raise ValueError(
                f"{replaced[0]} is replaced on the instance; override it in a subclass"
            )
    if table_dtype not in _TABLE_DTYPES:
        raise ValueError(f"table_dtype must be float32, float16 or bfloat16, not {table_dtype}")
    if memory_budget < 0:
        raise ValueError(f"memory_budget must not be negative, but is {memory_budget}")
    # In training mode, reading a parametrized weight may change it.
    snapshot = _inference_copy(model) if any(map(is_parametrized, model.modules())) else model
    if isinstance(snapshot, reference.TextCNN) and (embedding := snapshot.embedding) is not None:
        weight = embedding.weight
        backend = backends.choose(weight.device.type, weight.dtype)
        counts = _priorities(embedding, token_counts)
        if obstacle := _obstacle(snapshot):
            warn_unfused(obstacle)
        elif backend != backends.REFERENCE and weight.dtype != torch.float64:
            network, tabulate = _network(snapshot), backends.get(backend).tabulate
            if table_dtype == torch.float16:
                _check_float16_range(network)
            order = counts.argsort(descending=True, stable=True)
            if table := tabulate(network, order, int(memory_budget), table_dtype):
                return FrozenTable(table, snapshot.mask_padding, weight.device, weight.dtype)
    return FrozenCopy(_inference_copy(model) if snapshot is model else snapshot)


@dataclass(frozen=True, eq=False)
class FrozenTable:
    """A TextCNN served from its tabulated projections."""

    _table: Tabulated
    _mask_padding: bool
    device: torch.device
    dtype: torch.dtype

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
        return logits if logits.dtype == self.dtype else logits.to(self.dtype)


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


def _obstacle(model: reference.TextCNN) -> str | None:
    """Name what the table would leave out of the model's own computation."""
    kind = type(model)
    for method in _METHODS:
        known = [getattr(plain, method) for plain in (TextCNN, reference.TextCNN)]
        if getattr(kind, method) not in known:
            return f"{kind.__name__}'s own {method}"
    return (
        call_obstacle(model, reference.TextCNN)
        or find_obstacle([model.embedding, model.static_embedding], model.convs)
        or call_obstacle(model.dropout, nn.Dropout)
        or call_obstacle(model.fc, nn.Linear)
    )


def _priorities(embedding: nn.Embedding, token_counts: Tensor | None) -> Tensor:
    rows, device = len(embedding.weight), embedding.weight.device
    if token_counts is None:
        counts = torch.arange(rows, 0, -1, device=device)
        counts[-2:] = rows + 1  # where the tutorials keep their unknown and padding tokens
    else:
        counts = torch.as_tensor(token_counts).to(device, copy=True)
        if counts.shape != (rows,):
            raise ValueError(f"token_counts has the shape {list(counts.shape)}, not [{rows}]")
    if embedding.padding_idx is not None:
        counts[embedding.padding_idx] = counts.max() + 1
    return counts


@torch.no_grad()
def _network(model: Any) -> Network:
    def own(tensor: Tensor) -> Tensor:
        return tensor.detach().to(torch.float32, memory_format=torch.contiguous_format, copy=True)

    table = own(model.embedding.weight)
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
        table.new_zeros(len(layer.weight)) if layer.bias is None else own(layer.bias)
        for layer in layers
    )
    filters = [own(weight) for weight in weights], own_biases
    return Network(table, *filters, padding, own(model.fc.weight), class_bias)


def _check_float16_range(network: Network) -> None:
    taps = max(w.norm(dim=3 if w.dim() == 4 else 1).max() for w in network.weights)
    if (bound := float(network.table.norm(dim=1).max() * taps)) > torch.finfo(torch.float16).max:
        raise ValueError(f"products of up to {bound:.3g} would overflow float16; use bfloat16")


def _inference_copy(model: nn.Module) -> nn.Module:
    # Pruning leaves a computed weight on its layer, and deepcopy refuses tensors with a history.
    attributes = [value for layer in model.modules() for value in vars(layer).values()]
    detached = {id(t): t.detach().clone() for t in attributes if isinstance(t, Tensor)}
    snapshot = copy.deepcopy(model, detached).eval().requires_grad_(False)
    fused = {reference.TextCNN: TextCNN, reference.LRNCharFCN: LRNCharFCN}
    snapshot.__class__ = fused.get(type(model), type(snapshot))
    return snapshot
