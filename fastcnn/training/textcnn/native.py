"""A TextCNN that trains in csrc/core/train, without torch: AdamW, and Adagrad for the table."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastcnn.networks.architecture import TABLE, Architecture
from fastcnn.runtime.scorer import Floats
from fastcnn.text.lexicon import Ids, extension
from fastcnn.training.learner import State
from fastcnn.training.machine import Machine
from fastcnn.training.recipe import WEIGHT_DECAY, Recipe
from fastcnn.training.textcnn.first_weights import aligned_zeros
from fastcnn.training.textcnn.network import TextCNNNetwork


def can_train(recipe: Recipe, machine: Machine) -> bool:
    backend = os.environ.get("FASTCNN_BACKEND", "").strip().lower()
    is_one_cpu = machine.device == "cpu" and machine.processes == 1
    has_its_steps = recipe.optimizer == "adamw" and not recipe.max_norm
    return is_one_cpu and has_its_steps and backend in ("", "auto", "cpu") and bool(extension())


def _end_to_end(arrays: State) -> tuple[Floats, State]:
    """Copies of the arrays in one vector, and views of them there."""
    vector, start, views = aligned_zeros(sum(array.size for array in arrays.values())), 0, {}
    for name, array in arrays.items():
        views[name] = vector[start : start + array.size].reshape(array.shape)
        views[name][...], start = array, start + array.size
    return vector, views


class NativeTextCNN(TextCNNNetwork):
    # Lets training passes multiply in int16 where that is faster, which is right to four digits.
    may_round = True

    def __init__(
        self,
        recipe: Recipe,
        architecture: Architecture,
        weights: State,
        static_table: Floats | None,
        first_tokens: Ids,
        machine: Machine,
    ) -> None:
        layers = [f"convs.{index}" for index in range(len(recipe.kernel_sizes))]
        names = [f"{layer}.{kind}" for kind in ("weight", "bias") for layer in (*layers, "fc")]
        dense, views = _end_to_end({name: weights[name] for name in names})
        self._recipe, self._parameters = recipe, {TABLE: weights[TABLE], **views}
        self._state: State = {
            "steps": np.zeros(1, np.int64),
            "means": aligned_zeros(len(dense)),
            "squares": aligned_zeros(len(dense)),
            "table_squares": aligned_zeros(len(first_tokens)),
        }
        self._borrowed = static_table, first_tokens  # native code reads them in place
        self._native = extension().TrainedTextCNN(
            threads=machine.workers,
            table=weights[TABLE],
            static_table=static_table,
            first_tokens=first_tokens,
            table_squares=None if recipe.embedding == "frozen" else self._state["table_squares"],
            dense=dense,
            means=self._state["means"],
            squares=self._state["squares"],
            layers=[
                (views[f"{layer}.weight"], views[f"{layer}.bias"], padding)
                for layer, padding in zip(layers, architecture["padding"], strict=True)
            ],
            class_weight=views["fc.weight"],
            class_bias=views["fc.bias"],
        )

    def read(self, ids: Ids) -> None:
        self._native.read(ids)

    def forward(self, seed: int | None) -> Floats:
        if seed is None:
            return self._native.forward(0, 0, False)
        return self._native.forward(self._recipe.dropout, seed, self.may_round)

    def backward(self, logit_gradient: Floats) -> None:
        self._native.backward(logit_gradient)

    def move_against(self, size: float) -> None:
        self._native.move_against(size)

    def step(self, rate_factor: float) -> None:
        recipe, steps = self._recipe, self._state["steps"]
        steps[0] += 1
        table_rate = rate_factor * recipe.embedding_learning_rate
        self._native.step(steps[0], rate_factor * recipe.learning_rate, WEIGHT_DECAY, table_rate)

    def parameters(self) -> State:
        return dict(self._parameters)

    def load_parameters(self, parameters: Mapping[str, NDArray[Any]]) -> None:
        for name, array in parameters.items():
            self._parameters[name][...] = array

    def optimizer_state(self) -> State:
        return self._state

    def load_optimizer_state(self, state: State) -> None:
        for name, array in self._state.items():
            array[...] = state[name]
