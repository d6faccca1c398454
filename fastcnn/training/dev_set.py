"""Judging a learner on the rows that it does not train on."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastcnn.runtime.model import texts_per_batch
from fastcnn.runtime.scorer import Floats
from fastcnn.text.ragged import Ragged
from fastcnn.training.learner import Learner
from fastcnn.training.machine import Machine
from fastcnn.training.objective import Objective, log_softmax
from fastcnn.training.splits import Split

_LOGIT_SCALES = [1.08**power for power in range(-4, 16)]
_FEWEST_TO_SCALE_BY = 30  # rows


class DevSet:
    def __init__(
        self, dev: Split, learner: Learner, objective: Objective, machine: Machine
    ) -> None:
        self._learner, self._objective, self._machine = learner, objective, machine
        self._count, self._own = len(dev), dev.take(machine.share(np.arange(len(dev))))

    def __len__(self) -> int:
        return self._count

    def _sum(self, measure: Callable[[Floats, Ragged], Any], size: int) -> NDArray[np.float64]:
        """The sum over the rows of `measure(logits, truth)`, which has `size` values."""
        learner, sums = self._learner, np.zeros(size)
        most = texts_per_batch(len(self._objective.labels.classes))
        for rows, ids in self._own.texts.batches(learner.recipe.max_length, learner.margin, most):
            sums += measure(learner.logits(ids), self._own.truth.part(rows))
        return self._machine.sum(sums)

    def figures(self) -> dict[str, float]:
        loss, exact, right, given_and_true = self._sum(self._objective.tally, 4).tolist()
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

    def logit_scale(self) -> float:
        """Label smoothing leaves the probabilities timid. Scaling the logits changes no label."""
        is_timid = self._learner.recipe.label_smoothing and not self._objective.labels.is_multi
        if not is_timid or self._count < _FEWEST_TO_SCALE_BY:
            return 1.0

        def losses(logits: Floats, truth: Ragged) -> list[float]:
            # Allowing for one error, or a dev set without any would ask for certainty.
            targets = self._objective.targets(truth, smoothing=1 / self._count)
            return [-(targets * log_softmax(logits * scale)).sum() for scale in _LOGIT_SCALES]

        return _LOGIT_SCALES[self._sum(losses, len(_LOGIT_SCALES)).argmin()]
