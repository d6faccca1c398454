"""LRN-CharFCN and its two comparison variants in torch.nn layers."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastcnn.arguments import checks
from fastcnn.reference.functional import lengthen, relu_pool_lrn

_WIDTHS_AND_POOLS = ((7, 3), (7, 3), (3, 1), (3, 1), (3, 1), (3, 3))  # Zhang, Zhao and LeCun 2015


def _centred_normal_(weight: Tensor, gain: float) -> Tensor:
    """He initialisation, with each filter blind to the positive mean that ReLU gives its input."""
    fan_in = weight[0].numel()
    weight.normal_(std=(gain / fan_in) ** 0.5)
    return weight.sub_(weight.mean(tuple(range(1, weight.dim())), True)) if fan_in > 1 else weight


class LRNCharFCN(nn.Module):
    """A character-level network on ids [B, L], where 0 is blank and 1.. are the alphabet.

    Shorter input is completed with blanks. On longer input the convolutional head gives the
    maximum of its logits over positions. `head="dense"` gives LRN-CharCNN, and with `lrn=False`
    as well, CharCNN.

    Args:
        large: 1,024 channels and 2,048 hidden units, in place of 256 and 1,024.
        layers: (channels, kernel width, pool) for each convolution before the head; 1 is no pool.
        hidden: the units in each of the head's two layers.
        length: the characters that one position of the head sees.
        lrn_constants: size, alpha, beta and k, as `torch.nn.LocalResponseNorm` takes them.
    """

    def __init__(
        self,
        num_classes: int,
        alphabet_size: int = 69,
        large: bool = False,
        *,
        lrn: bool = True,
        head: Literal["conv", "dense"] = "conv",
        layers: Sequence[tuple[int, int, int]] | None = None,
        hidden: int | None = None,
        length: int = 1014,
        dropout: float = 0.5,
        lrn_constants: tuple[int, float, float, float] = (9, 1e-3, 0.75, 1.0),
    ) -> None:
        super().__init__()
        if head not in ("conv", "dense"):
            raise ValueError(f'head must be "conv" or "dense", not {head!r}')
        if layers is None:
            layers = [(1024 if large else 256, width, pool) for width, pool in _WIDTHS_AND_POOLS]
        if hidden is None:
            hidden = 2048 if large else 1024
        if not layers or min(num_classes, alphabet_size, hidden, *map(min, layers)) < 1:
            raise ValueError(
                f"sizes must be positive: num_classes={num_classes}, "
                f"alphabet_size={alphabet_size}, hidden={hidden}, layers={layers}"
            )
        self.alphabet_size, self.length, self.head = alphabet_size, length, head
        self.pools = tuple(pool for _, _, pool in layers)
        self.lrn_constants = tuple(lrn_constants) if lrn else (0, *lrn_constants[1:])

        self.convs = nn.ModuleList()
        inputs, positions = alphabet_size, length
        for index, (channels, width, pool) in enumerate(layers):
            self.convs.append(nn.Conv1d(inputs, channels, width))
            inputs, positions = channels, (positions - width + 1) // pool
            if positions < 1:
                raise ValueError(f"length={length} leaves no positions after layers[{index}]")
        self.head_positions = positions
        self.output: nn.Conv1d | nn.Linear
        if head == "conv":
            self.convs.extend([nn.Conv1d(inputs, hidden, positions), nn.Conv1d(hidden, hidden, 1)])
            self.output = nn.Conv1d(hidden, num_classes, 1)
        else:
            self.dense = nn.ModuleList(
                [nn.Linear(inputs * positions, hidden), nn.Linear(hidden, hidden)]
            )
            self.output = nn.Linear(hidden, num_classes)
        self.dropout = nn.Dropout(dropout)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Start as a shallow network that sums sparse n-gram detectors over the text.

        From independent random weights, nine layers stay at chance for hundreds of steps.
        """
        body = self.body_layers()
        head: list[Any] = [*self.hidden_layers(), self.output]
        for layer in (*body, *head):
            _centred_normal_(layer.weight, gain=0.02 if layer is self.output else 2.0)
            layer.bias.zero_()
        # Of a one-hot input, only one value per position is not zero.
        body[0].weight.normal_(std=body[0].weight.shape[2] ** -0.5)
        for conv, threshold in zip(body, (1.0, 0.5), strict=False):
            conv.bias.fill_(-threshold)
        for conv in body[2:]:
            if conv.in_channels == conv.out_channels:
                conv.weight.mul_(0.1).add_(nn.init.dirac_(torch.empty_like(conv.weight)))
        taps = head[0].weight.view(len(head[0].weight), -1, self.head_positions)
        shared = _centred_normal_(torch.empty_like(taps[..., :1]), gain=2.0 / self.head_positions)
        taps.mul_(0.1).add_(shared)

    def body_layers(self) -> list[Any]:
        return list(self.convs)[: len(self.pools)]

    def hidden_layers(self) -> list[Any]:
        return list(self.convs)[len(self.pools) :] if self.head == "conv" else list(self.dense)

    def forward(self, ids: Tensor) -> Tensor:
        ids = checks.integers("ids", ids, 2, self.output.weight.device)
        checks.values(ids, self.alphabet_size + 1)
        if self.head == "dense" and ids.shape[1] > self.length:
            raise ValueError(f"a dense head takes {self.length} characters, not {ids.shape[1]}")
        return self._logits(lengthen(ids.unsqueeze(2), self.length).squeeze(2))

    def _logits(self, ids: Tensor) -> Tensor:
        symbols = torch.arange(1, self.alphabet_size + 1, device=ids.device)
        x = (ids[:, None, :] == symbols[:, None]).to(self.output.weight.dtype)
        for conv, pool in zip(self.body_layers(), self.pools, strict=True):
            x = relu_pool_lrn(conv(x), pool, *self.lrn_constants)
        if self.head == "dense":
            x = x.flatten(1)
        for layer in self.hidden_layers():
            x = self.dropout(F.relu(layer(x)))
        return self.output(x) if self.head == "dense" else self.output(x).max(dim=2).values
