"""How the character networks learn: with plain Adam they are far slower to start."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from fastcnn.optim import Adam
from fastcnn.text.ragged import Ragged
from fastcnn.training.learner import Learner, Loss

# Rates, as multiples of the head's.
_BODY, _PER_POSITION = 80, 0.03
_BLANKED, _MAX_SHIFT = 0.05, 9


class _AsMatrix(nn.Module):
    """Stores a convolution's weight in two dimensions, which is all that Muon takes."""

    def right_inverse(self, weight: Tensor) -> Tensor:
        self.shape = weight.shape
        return weight.flatten(1)

    def forward(self, matrix: Tensor) -> Tensor:
        return matrix.view(self.shape)


class _SharedPlusOwn(nn.Module):
    """Stores the head's first weight as a part for all positions plus a part for each.

    What a word means is then learned once, rather than again at each of the 34 positions.
    """

    def __init__(self, positions: int) -> None:
        super().__init__()
        self.positions = positions

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        self.shape = weight.shape
        taps = weight.view(len(weight), -1, self.positions)
        shared = taps.mean(dim=2, keepdim=True)
        return shared, taps - shared

    def forward(self, shared: Tensor, own: Tensor) -> Tensor:
        return (shared + own).view(self.shape)


def make_optimizers(model: Any, rate: float) -> list[torch.optim.Optimizer]:
    """Muon for the inner convolutions and Adam for the rest. Reparametrizes the model's weights."""
    first, *inner = model.body_layers()
    head, second = model.hidden_layers()
    for conv in inner:
        register_parametrization(conv, "weight", _AsMatrix())
    register_parametrization(head, "weight", _SharedPlusOwn(model.head_positions))
    shared, own = head.parametrizations.weight.parameters()
    biases = [param for name, param in model.named_parameters() if name.endswith("bias")]
    groups = [
        {"params": [first.weight], "lr": rate * _BODY},
        {"params": [own], "lr": rate * _PER_POSITION},
        {"params": [shared, second.weight, model.output.weight, *biases], "lr": rate},
    ]
    matrices = [conv.parametrizations.weight.original for conv in inner]
    muon = torch.optim.Muon(matrices, rate * _BODY, weight_decay=0.02, momentum=0.9)
    return [Adam(groups, betas=(0.9, 0.99)), muon]


def augment(ids: Tensor) -> Tensor:
    """Blank some characters, and shift the texts so that words meet the pools in every phase."""
    kept = torch.rand(ids.shape, device=ids.device) >= _BLANKED
    return F.pad(ids * kept, (int(torch.randint(_MAX_SHIFT + 1, ())), 0))


class CharacterLearner(Learner):
    def _new_optimizers(self) -> list[torch.optim.Optimizer]:
        if self.recipe.optimizer != "muon":
            return super()._new_optimizers()
        return make_optimizers(self.network, self.recipe.learning_rate)

    def backward(self, texts: Ragged, loss_of: Loss, random: np.random.Generator) -> Tensor:
        ids = torch.from_numpy(texts.padded(self.recipe.max_length, self.margin))
        loss = loss_of(self.logits(augment(ids)[:, : self.recipe.max_length]))
        loss.backward()
        return loss.detach()

    def weights(self) -> dict[str, Tensor]:
        return {
            f"{name}.{kind}": getattr(layer, kind).detach()
            for name, layer in self.network.named_modules()
            if isinstance(layer, (nn.Conv1d, nn.Linear))
            for kind in ("weight", "bias")
        }
