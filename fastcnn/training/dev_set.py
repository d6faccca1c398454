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
        objective, sums, places = self._objective, np.zeros(5), np.arange(len(self._own))
        for rows, logits in self._learner.batches_of_logits(self._own.texts):
            answers = self._own.answers.take(places[rows])
            loss, _ = objective.loss_for(answers, 1)(logits)
            sums += objective.tally(loss, logits, answers.truth)
        return objective.figures("dev", self._machine.sum(sums))

    def score(self, figures: dict[str, float]) -> tuple[float, float]:
        """How good the model is, and how far below the best a later one may be and still win."""
        recipe = self._learner.recipe
        if recipe.select == "loss":
            return -figures["dev_loss"], 0
        share = figures.get("dev_f1", figures["dev_accuracy"])
        # A decaying rate improves a model by less than a small dev set can show.
        standard_error = max(math.sqrt(share * (1 - share) / self._count), 1 / self._count)
        return share, standard_error if recipe.schedule == "linear" else 0
