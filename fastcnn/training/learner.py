"""What a model family gives the trainer: a network, and the way that it learns from a batch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastcnn.networks.architecture import Architecture, padding_margin
from fastcnn.runtime.model import texts_per_batch
from fastcnn.runtime.scorer import Floats
from fastcnn.text.alphabet import CharEncoder
from fastcnn.text.lexicon import Ids
from fastcnn.text.ragged import Ragged
from fastcnn.text.vocabulary import Vocabulary
from fastcnn.training.objective import Loss
from fastcnn.training.recipe import Recipe

State = dict[str, NDArray[Any]]


class Network(ABC):
    """Weights with their optimizers. A step is `read`, `forward`, `backward` and `step`."""

    @abstractmethod
    def read(self, ids: Ids) -> None:
        """Start a batch of padded ids."""

    @abstractmethod
    def forward(self, seed: int | None) -> Floats:
        """The batch's logits: for training, with dropout drawn from `seed`, or else without."""

    @abstractmethod
    def backward(self, logit_gradient: Floats) -> None:
        """Add the gradients of the last forward pass to the batch's."""

    @abstractmethod
    def step(self, rate_factor: float) -> None:
        """Apply the batch's gradients, at this multiple of the recipe's rates."""

    @abstractmethod
    def parameters(self) -> State:
        """The weights as they are trained. Later steps may change these arrays."""

    @abstractmethod
    def load_parameters(self, parameters: Mapping[str, NDArray[Any]]) -> None:
        """Set all of them, or some."""

    @abstractmethod
    def optimizer_state(self) -> State: ...

    @abstractmethod
    def load_optimizer_state(self, state: State) -> None: ...

    def settle(self) -> None:  # noqa: B027 (most networks have nothing to do)
        """Change now whatever `optimizer_state` would, so that saving it alters no result."""


class Learner(ABC):
    output_layer: str  # the name of the layer that gives the logits
    encoder: Vocabulary | CharEncoder
    network: Network

    def __init__(self, recipe: Recipe, architecture: Architecture) -> None:
        self.recipe, self.architecture = recipe, architecture
        self.margin = padding_margin(architecture)

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> Ragged: ...

    def set_gradients(
        self, texts: Ragged, loss: Loss, random: np.random.Generator
    ) -> tuple[float, Floats]:
        """Leave the network ready for a step on `texts`, and return their loss and logits."""
        self.network.read(texts.padded(self.recipe.max_length, self.margin))
        return self._add_gradients(loss, random)

    def _add_gradients(self, loss: Loss, random: np.random.Generator) -> tuple[float, Floats]:
        logits = self.network.forward(int(random.integers(2**32)))
        value, gradient = loss(logits)
        self.network.backward(gradient)
        return value, logits

    def batches_of_logits(self, texts: Ragged) -> Iterator[tuple[slice, Floats]]:
        most = texts_per_batch(self.architecture["num_classes"])
        for rows, ids in texts.batches(self.recipe.max_length, self.margin, most):
            self.network.read(ids)
            yield rows, self.network.forward(None)

    def all_logits(self, texts: Ragged) -> Floats:
        logits = np.empty((len(texts), self.architecture["num_classes"]), np.float32)
        for rows, batch in self.batches_of_logits(texts):
            logits[rows] = batch
        return logits

    @abstractmethod
    def finish(self) -> State:
        """End the training, and give the weights of the network that `architecture` describes."""
