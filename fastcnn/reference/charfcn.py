"""LRN-CharFCN and its two comparison variants in torch.nn layers."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastcnn.ops import checks
from fastcnn.reference.functional import lengthen, relu_pool_lrn

_WIDTHS_AND_POOLS = ((7, 3), (7, 3), (3, 1), (3, 1), (3, 1), (3, 3))  # Zhang, Zhao and LeCun 2015


class LRNCharFCN(nn.Module):
    """A character-level network on ids [B, L], where 0 is blank and 1.. are the alphabet.

    Shorter input is completed with blanks. On longer input the convolutional head gives the
    maximum of its logits over positions. `head="dense"` is LRN-CharCNN, and with `lrn=False` CharCNN.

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

    def reset_parameters(self) -> None:
        """He initialisation. PyTorch's default shrinks the signal at each of the nine layers."""
        for layer in self.modules():
            if isinstance(layer, (nn.Conv1d, nn.Linear)):
                # Of a one-hot input, only one value per position is not zero.
                one_hot = layer is self.convs[0]
                fan_in = layer.weight.shape[2] if one_hot else layer.weight[0].numel()
                gain = 0.01 if layer is self.output else 2.0
                nn.init.normal_(layer.weight, std=(gain / fan_in) ** 0.5)
                nn.init.zeros_(layer.bias)  # type: ignore[arg-type]

    def body_layers(self) -> list[nn.Module]:
        return list(self.convs)[: len(self.pools)]

    def hidden_layers(self) -> list[nn.Module]:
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
            x = relu_pool_lrn(conv(x), pool, *self.lrn_constants)  # type: ignore[arg-type]
        if self.head == "dense":
            x = x.flatten(1)
        for layer in self.hidden_layers():
            x = self.dropout(F.relu(layer(x)))
        return self.output(x) if self.head == "dense" else self.output(x).max(dim=2).values
