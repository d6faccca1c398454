"""The loss and its gradient, for one label to a text or for several."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastcnn.runtime.labels import Labels
from fastcnn.runtime.scorer import Floats
from fastcnn.text.ragged import Ragged
from fastcnn.training.splits import Answers

# From the logits of some texts to their loss, and its gradient with respect to those logits.
Loss = Callable[[Floats], tuple[float, Floats]]


def log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def check_class_weight(class_weight: Any, labels: Labels) -> None:
    for label in class_weight if isinstance(class_weight, Mapping) else ():
        if label not in labels.index:
            raise ValueError(f"class_weight names {label!r}, which is not a label")


class Objective:
    def __init__(self, labels: Labels, train: Answers, smoothing: float, class_weight: Any) -> None:
        self.labels, self._smoothing, rows = labels, smoothing, train.weights.sum()
        each = np.repeat(train.weights, train.truth.lengths)
        counts = np.bincount(train.truth.ids, each, minlength=len(labels.classes))
        weights = np.ones(len(counts))
        if class_weight == "balanced" and labels.is_multi:
            weights = (rows - counts).clip(1) / counts.clip(1)
        elif class_weight == "balanced":
            weights = rows / (len(counts) * counts.clip(1))
        elif isinstance(class_weight, Mapping):
            check_class_weight(class_weight, labels)
            for label, weight in class_weight.items():
                weights[labels.index[label]] = weight
            if not weights.any():
                raise ValueError("class_weight is 0 for every class")
        self._class_weights = weights.astype(np.float32)
        # The logits that are best where a text says nothing.
        present = counts * weights + 0.5
        others = (rows - counts).clip(0) + 0.5 if labels.is_multi else present.sum()
        self.prior_logits = np.log(present / others).astype(np.float32)

    def targets(self, truth: Ragged, smoothing: float = 0.0) -> Floats:
        """[texts, classes] of 0 and 1, with the share `smoothing` spread over all the classes."""
        classes = len(self._class_weights)
        matrix = np.full((len(truth), classes), smoothing / classes, np.float32)
        matrix[np.repeat(np.arange(len(truth)), truth.lengths), truth.ids] += 1 - smoothing
        return matrix

    def row_weights(self, answers: Answers) -> Floats:
        """With one label to a text, these include the classes' weights."""
        if self.labels.is_multi:
            return answers.weights
        # Whole rows are weighted, since weights on the columns would tilt the smoothing too.
        return answers.weights * self._class_weights[answers.truth.ids]

    def loss_for(self, answers: Answers, scale: float, smoothing: float | None = None) -> Loss:
        """`scale` times the sum over these texts, by default with the recipe's smoothing."""
        targets = self.targets(answers.truth, self._smoothing if smoothing is None else smoothing)
        return self.loss_on(targets, scale * self.row_weights(answers))

    def loss_on(self, targets: Floats, row_weights: Floats) -> Loss:
        """`targets` are probabilities, [texts, classes]."""
        weights = row_weights[:, None]

        def binary_cross_entropy(logits: Floats) -> tuple[float, Floats]:
            present, absent = weights * targets * self._class_weights, weights * (1 - targets)
            surprise = np.maximum(-logits, 0) + np.log1p(np.exp(-np.abs(logits)))  # -log(sigmoid)
            loss = (present + absent) * surprise + absent * logits
            return float(loss.sum()), (present + absent) * np.exp(-surprise) - present

        def cross_entropy(logits: Floats) -> tuple[float, Floats]:
            logs = log_softmax(logits)
            gradient: Any = weights * (np.exp(logs) - targets)
            return -float((weights * targets * logs).sum()), gradient

        return binary_cross_entropy if self.labels.is_multi else cross_entropy

    def tally(self, loss: float, logits: Floats, truth: Ragged) -> NDArray[np.float64]:
        """Sums for `figures`: texts, their `loss`, those wholly right, and micro F1's two parts."""
        if self.labels.is_multi:
            chosen, true = self.labels.chosen(logits), self.targets(truth) > 0
            counts = (chosen == true).all(1).sum(), (chosen & true).sum(), chosen.sum() + true.sum()
        else:
            right = np.count_nonzero(logits.argmax(1) == truth.ids)
            counts = right, right, np.int64(2 * len(logits))
        return np.array([len(logits), loss, *counts])

    def figures(self, role: str, tally: NDArray[np.float64]) -> dict[str, float]:
        """For the history, under names that start with `role`."""
        texts, loss, exact, right, given_and_true = tally.tolist()
        figures = {f"{role}_loss": loss / texts, f"{role}_accuracy": exact / texts}
        if self.labels.is_multi:
            figures[f"{role}_f1"] = 2 * right / max(given_and_true, 1)
        return figures
