"""The family of character networks, which with plain Adam are far slower to start."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from fastcnn.networks.architecture import TEXTCNN
from fastcnn.networks.build import as_arrays, build_network
from fastcnn.optim import Adam
from fastcnn.runtime.labels import Labels
from fastcnn.text.alphabet import CharEncoder
from fastcnn.text.ragged import Ragged
from fastcnn.text.tokenizer import is_unspaced
from fastcnn.training.learner import Learner, State
from fastcnn.training.machine import Machine
from fastcnn.training.muon import Muon
from fastcnn.training.recipe import Choices, Recipe
from fastcnn.training.reporter import Reporter
from fastcnn.training.torch_network import TorchNetwork, make_optimizer, seeded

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
    muon = Muon(matrices, rate * _BODY, weight_decay=0.02, momentum=0.9)
    return [Adam(groups, betas=(0.9, 0.99)), muon]


def augment(ids: Tensor) -> Tensor:
    """Blank some characters, and shift the texts so that words meet the pools in every phase."""
    kept = torch.rand(ids.shape, device=ids.device) >= _BLANKED
    return F.pad(ids * kept, (int(torch.randint(_MAX_SHIFT + 1, ())), 0))


class _AugmentedNetwork(TorchNetwork):
    def _compute_logits(self) -> Tensor:
        ids = self._ids
        return self.module(augment(ids)[:, : ids.shape[1]] if self.module.training else ids)


class CharacterLearner(Learner):
    output_layer = "output"
    encoder: CharEncoder
    network: _AugmentedNetwork

    def __init__(
        self, recipe: Recipe, encoder: CharEncoder, classes: int, machine: Machine
    ) -> None:
        architecture = {
            "family": recipe.model,
            "alphabet_size": encoder.alphabet_size,
            "num_classes": classes,
            "length": recipe.max_length,
            "dropout": recipe.dropout,
        }
        super().__init__(recipe, architecture)
        with seeded(recipe.seed):
            module = build_network(architecture).to(machine.device)
        if recipe.optimizer == "muon":
            optimizers = make_optimizers(module, recipe.learning_rate)
        else:
            optimizers = [make_optimizer(recipe, module.parameters())]
        self.encoder, self.network = encoder, _AugmentedNetwork(module, optimizers, machine)

    def encode(self, texts: Sequence[str]) -> Ragged:
        return self.encoder.encode_ragged(texts)

    def finish(self) -> State:
        weights = {
            f"{name}.{kind}": getattr(layer, kind)
            for name, layer in self.network.module.named_modules()
            if isinstance(layer, (nn.Conv1d, nn.Linear))
            for kind in ("weight", "bias")
        }
        return as_arrays(weights)


def prepare(
    choices: Choices, texts: list[str], labels: Labels, machine: Machine, reporter: Reporter
) -> tuple[CharacterLearner, Ragged]:
    """The learner, and the ids of `texts`."""
    pinyin: Any = choices["pinyin"] or ("plain" if is_unspaced(texts) else None)
    recipe = choices.recipe(pinyin=pinyin)
    encoder = CharEncoder(length=recipe.max_length, pinyin=pinyin)
    ids = encoder.encode_ragged(texts)
    if 5 * (ids.ids != 0).sum() < sum(min(len(text), recipe.max_length) for text in texts):
        raise ValueError(
            f"{recipe.model} reads Latin letters and Chinese, of which these texts have too few; "
            f"use the model {TEXTCNN}"
        )
    return CharacterLearner(recipe, encoder, len(labels.classes), machine), ids
