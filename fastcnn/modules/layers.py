"""The fused op on a user's own layers."""

import warnings
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function_unary

from fastcnn.arguments.activations import Activation
from fastcnn.functional import conv_pool_windows
from fastcnn.reference.textcnn import conv_padding, embed_layers, pool_layers
from fastcnn.torch_private import has_hooks, weight_and_bias


def fused_features(
    ids: Tensor,
    embedding: nn.Embedding | None,
    convs: Iterable[nn.Module],
    *,
    lengths: Tensor | None = None,
    static_embedding: nn.Embedding | None = None,
    activation: Activation = "relu",
) -> Tensor:
    """`cat([activation(conv(embedding(ids))).max over positions for conv in convs])`, fused.

    `convs` are Conv1d(D, F, k) or Conv2d(1, F, (k, D)) layers. With `embedding=None`, `ids` is a
    float input [B, L, D]. `lengths` masks the padding, and `static_embedding` is a frozen second
    channel. Layers that the kernels cannot stand in for are called themselves, with a warning.
    """
    if has_torch_function_unary(ids):  # so that `freeze` can serve it from a table
        options: Any = {
            "lengths": lengths,
            "static_embedding": static_embedding,
            "activation": activation,
        }
        return handle_torch_function(fused_features, (ids,), ids, embedding, list(convs), **options)
    return fused_windows(ids, embedding, static_embedding, convs, lengths, activation)[0]


def fused_windows(
    x: Tensor,
    embedding: nn.Embedding | None,
    static_embedding: nn.Embedding | None,
    convs: Iterable[Any],
    lengths: Tensor | None,
    activation: Activation,
) -> tuple[Tensor, Tensor]:
    convs = list(convs)
    if obstacle := find_obstacle([embedding, static_embedding], convs):
        warn_unfused(obstacle)
        return pool_layers(embed_layers(x, embedding, static_embedding), convs, lengths, activation)
    weights, biases, paddings = [], [], []
    for conv in convs:
        weight, bias = weight_and_bias(conv)
        weights.append(weight)
        biases.append(bias)
        paddings.append(conv_padding(conv))
    filters = (weights, biases, lengths, paddings)
    if embedding is None:
        return conv_pool_windows(None, x, *filters, activation=activation)
    static_table = None if static_embedding is None else static_embedding.weight
    options = (embedding.padding_idx, embedding.sparse, static_table, activation)
    return conv_pool_windows(x, embedding.weight, *filters, *options)


def warn_unfused(obstacle: str) -> None:
    message = f"fastcnn is calling the layers one by one, which is slow, because of {obstacle}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def find_obstacle(embeddings: Iterable[Any], convs: Iterable[Any]) -> str | None:
    """Name something that calling these layers would do and reading their weights would not."""
    for embedding in embeddings:
        if embedding is None:
            continue
        if obstacle := call_obstacle(embedding, nn.Embedding):
            return obstacle
        if embedding.max_norm is not None:
            return f"max_norm={embedding.max_norm}"
        if embedding.scale_grad_by_freq:
            return "scale_grad_by_freq=True"
    for conv in convs:
        if not isinstance(conv, (nn.Conv1d, nn.Conv2d)):
            raise TypeError(f"convs must hold Conv1d or Conv2d layers, not {type(conv).__name__}")
        flat = isinstance(conv, nn.Conv1d)
        if obstacle := call_obstacle(conv, nn.Conv1d if flat else nn.Conv2d):
            return obstacle
        if conv.stride[0] != 1:
            return f"stride={conv.stride}"
        if max(conv.dilation) != 1:
            return f"dilation={conv.dilation}"
        if conv.groups != 1:
            return f"groups={conv.groups}"
        if conv.padding_mode != "zeros":
            return f"padding_mode={conv.padding_mode!r}"
        if not flat and conv.padding != "valid" and conv.padding[1] != 0:
            return f"padding={conv.padding!r}"
    return None


def call_obstacle(layer: nn.Module, kind: type[nn.Module]) -> str | None:
    """Name what makes calling `layer` differ from `kind.forward`."""
    if type(layer).forward is not kind.forward or "forward" in layer.__dict__:
        return f"{type(layer).__name__}'s own forward"
    if has_hooks(layer):
        return f"hooks on {type(layer).__name__} (pruning and the old weight_norm add one)"
    return None
