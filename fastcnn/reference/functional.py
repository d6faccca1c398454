"""`fastcnn.functional` in PyTorch's own operators."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcnn.arguments import checks
from fastcnn.arguments.activations import Activation, activated, check_activation, is_relu
from fastcnn.arguments.padding import Padding, flat_sides
from fastcnn.torch_private import constant_when_compiled


@constant_when_compiled
def _is_exporting() -> bool:
    """Run rather than traced, since torch 2.10's compiler takes that call to be always true."""
    return torch.compiler.is_exporting()


def lengthen(x: Tensor, length: int) -> Tensor:
    """Append zero vectors to [B, L, D] until it has `length` positions."""
    if torch.jit.is_tracing():  # sizes are tensors here
        missing = torch.as_tensor(length - x.shape[1]).clamp(min=0)
        return F.pad(x, (0, 0, 0, missing))  # type: ignore[arg-type]
    if _is_exporting():
        from torch.fx.experimental.symbolic_shapes import statically_known_true  # loads SymPy

        # torch 2.16 cannot drop a needless max from the strides. `>`, as it takes 1 for at least 2.
        if statically_known_true(x.shape[1] > length):
            return x
        longer: Any = torch.sym_max(x.shape[1], length)  # so that it can prove the new bounds
        return F.pad(x, (0, 0, 0, longer - x.shape[1]))
    # A branch, so that torch.compile sees a constant length for every input that is not longer.
    return x if x.shape[1] > length else F.pad(x, (0, 0, 0, length - x.shape[1]))


def best_windows(
    scores: Tensor, lengths: Tensor | None, reach: int, relu: bool
) -> tuple[Tensor, Tensor]:
    """Pool [B, F, T]. With `lengths`, a text's last window is `length + reach`, or its first."""
    scores = F.relu(scores) if relu else scores
    if lengths is not None:
        last = (lengths + reach).clamp(min=0)[:, None, None]
        hidden = torch.arange(scores.shape[2], device=last.device) > last
        scores = scores.masked_fill(hidden, -torch.inf)
    features, windows = scores.max(dim=2)
    return features, (windows.masked_fill(features <= 0, -1) if relu else windows).int()


def conv1d_operands(x: Tensor, weight: Tensor, left: int, right: int) -> tuple[Tensor, Tensor]:
    """[B, L, D] and a weight of either layout, as `conv1d` takes them."""
    padded = lengthen(F.pad(x, (0, 0, left, right)), weight.shape[2])
    return padded.transpose(1, 2), weight if weight.dim() == 3 else weight[:, 0].transpose(1, 2)


def pool_with_sides(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None,
    lengths: Tensor | None,
    sides: Sequence[int],
    relu: bool,
) -> tuple[Tensor, Tensor]:
    """The features and each one's window, given each weight's padding left and right in turn."""
    pooled = []
    for index, weight in enumerate(weights):
        left, right = sides[2 * index], sides[2 * index + 1]
        bias = None if biases is None else biases[index]
        scores = F.conv1d(*conv1d_operands(x, weight, left, right), bias)
        pooled.append(best_windows(scores, lengths, left + right - weight.shape[2], relu))
    return torch.cat([p[0] for p in pooled], 1), torch.cat([p[1] for p in pooled], 1)


def embed(
    ids: Tensor, table: Tensor, static_table: Tensor | None, padding_idx: int | None, sparse: bool
) -> Tensor:
    x = F.embedding(ids, table, padding_idx, sparse=sparse)
    return x if static_table is None else x + F.embedding(ids, static_table)


def conv_pool(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None = None,
    *,
    lengths: Tensor | None = None,
    padding: Padding = 0,
    activation: Activation = "relu",
) -> Tensor:
    check_activation(activation)
    texts, lengths, leading = checks.flat_batch(x, lengths, 2)
    options = (lengths, flat_sides(padding, weights), is_relu(activation))
    features, _ = pool_with_sides(texts, weights, biases, *options)
    return activated(features, activation).unflatten(0, leading)


def embed_conv_pool(
    ids: Tensor,
    table: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None = None,
    *,
    lengths: Tensor | None = None,
    padding: Padding = 0,
    padding_idx: int | None = None,
    sparse: bool = False,
    static_table: Tensor | None = None,
    activation: Activation = "relu",
) -> Tensor:
    x = embed(ids, table, static_table, padding_idx, sparse)
    return conv_pool(x, weights, biases, lengths=lengths, padding=padding, activation=activation)


def local_response_norm(
    x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    # Squares overflow float16, and PyTorch pools no half types on the CPU above rank 3.
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return F.local_response_norm(wide, size, alpha, beta, k).to(x.dtype)


def relu_pool_lrn(
    x: Tensor, pool: int, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    x = F.relu(x)
    if pool > 1:
        x = F.max_pool2d(x.unsqueeze(2), (1, pool)).squeeze(2)  # max_pool1d fixes a traced length
    return local_response_norm(x, size, alpha, beta, k) if size else x
