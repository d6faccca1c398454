"""Judging a learner on the rows that it does not train on."""

import math

import numpy as np

from fastcnn.training.learner import Learner
from fastcnn.training.machine import Machine
from fastcnn.training.objective import Objective
from fastcnn.training.splits import Split


class DevSet:
    def __init__(
        self, dev: Split, learner: Learner, objective: Objective, machine: Machine
    ) -> None:
        self._learner, self._objective, self._machine = learner, objective, machine
        self._count, self._own = len(dev), dev.take(machine.share(np.arange(len(dev))))

    def __len__(self) -> int:
        return self._count

    def figures(self) -> dict[str, float]:
        sums, places = np.zeros(4), np.arange(len(self._own))
        for rows, logits in self._learner.batches_of_logits(self._own.texts):
            sums += self._objective.tally(logits, self._own.answers.take(places[rows]))
        loss, exact, right, given_and_true = self._machine.sum(sums).tolist()
        figures = {"dev_loss": loss / self._count, "dev_accuracy": exact / self._count}
        if self._objective.labels.is_multi:
            figures["dev_f1"] = 2 * right / max(given_and_true, 1)
        return figures

    def score(self, figures: dict[str, float]) -> tuple[float, float]:
        """How good the model is, and how far below the best a later one may be and still win."""
        recipe = self._learner.recipe
        if recipe.select == "loss":
            return -figures["dev_loss"], 0
        share = figures.get("dev_f1", figures["dev_accuracy"])
        # A decaying rate improves a model by less than a small dev set can show.
        standard_error = max(math.sqrt(share * (1 - share) / self._count), 1 / self._count)
        return share, standard_error if recipe.schedule == "linear" else 0
