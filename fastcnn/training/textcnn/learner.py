"""How a TextCNN learns: from texts with tokens hidden, and from vectors moved against it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastcnn.networks.architecture import TABLE, Architecture
from fastcnn.packages import require
from fastcnn.runtime.scorer import Floats
from fastcnn.text.lexicon import PAD
from fastcnn.text.ragged import Ragged
from fastcnn.text.vocabulary import Vocabulary
from fastcnn.training.learner import Learner, State
from fastcnn.training.machine import Machine
from fastcnn.training.objective import Loss
from fastcnn.training.recipe import Recipe
from fastcnn.training.textcnn import native
from fastcnn.training.textcnn.network import TextCNNNetwork


def _network_class(recipe: Recipe, machine: Machine) -> Any:
    if native.can_train(recipe, machine):
        return native.NativeTextCNN
    require("torch", "this training")
    from fastcnn.training.textcnn.on_torch import TorchTextCNN

    return TorchTextCNN


class TextCNNLearner(Learner):
    output_layer = "fc"
    encoder: Vocabulary
    network: TextCNNNetwork

    def __init__(
        self,
        recipe: Recipe,
        architecture: Architecture,
        vocabulary: Vocabulary,
        weights: State,
        machine: Machine,
    ) -> None:
        super().__init__(recipe, architecture)
        self.encoder, self._first_tokens = vocabulary, vocabulary.first_tokens()
        self._workers, self._static = machine.workers, None
        if recipe.embedding == "two-channel":
            self._static = weights[TABLE][: len(vocabulary.tokens)].copy()
        self.network = _network_class(recipe, machine)(
            recipe, architecture, weights, self._static, self._first_tokens, machine
        )

    def encode(self, texts: Sequence[str]) -> Ragged:
        return self.encoder.encode(texts, self.recipe.max_length, self._workers)

    def _partly_hidden(self, texts: Ragged, random: np.random.Generator) -> Ragged:
        """Some pairs are read as their first token, and some tokens are blanked."""
        recipe, draws = self.recipe, random.random(len(texts.ids), np.float32)
        ids = np.where(draws >= 1 - recipe.pair_dropout, self._first_tokens[texts.ids], texts.ids)
        ids[draws < recipe.token_dropout] = PAD
        return Ragged(ids, texts.lengths)

    def set_gradients(
        self, texts: Ragged, loss: Loss, random: np.random.Generator
    ) -> tuple[float, Floats]:
        first_pass = super().set_gradients(self._partly_hidden(texts, random), loss, random)
        if self.recipe.adversarial:
            self.network.move_against(self.recipe.adversarial * len(texts) ** 0.5)
            self._add_gradients(loss, random)
        return first_pass

    def finish(self) -> State:
        """Each row becomes its whole vector."""
        weights, tokens = self.network.parameters(), len(self.encoder.tokens)
        table = weights[TABLE]
        if self._static is not None:
            table[:tokens] += self._static
        table[tokens:] += table[self._first_tokens[tokens:]]
        return weights
