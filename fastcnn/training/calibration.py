"""Turning scores into probabilities and decisions, on rows that were not trained on."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import optimize

from fastcnn.runtime.scorer import Floats
from fastcnn.training.objective import Objective
from fastcnn.training.splits import Answers

FEWEST_ROWS = 30  # to calibrate on
_SCALES = 0.2, 30.0  # the least and the most
_BIAS_DEVIATION = 0.5  # how far from the prior a bias is expected to be
_CUTOFFS = np.linspace(-8, 4, 121, dtype=np.float32)
_FEWEST_TO_TUNE = 5  # rows of a class
_BLUR = 0.3  # in logits; it keeps a cut-off from resting on the luck of one row


@dataclass(frozen=True)
class Scored:
    """Logits that a model gave to rows that it had not learned from."""

    logits: Floats
    answers: Answers

    def __len__(self) -> int:
        return len(self.logits)

    def __add__(self, other: "Scored") -> "Scored":
        return Scored(np.concatenate([self.logits, other.logits]), self.answers + other.answers)


@dataclass(frozen=True)
class Calibration:
    """`scale * logits + bias` has this `loss`, summed over the rows."""

    scale: float
    bias: Floats
    loss: float


def calibrate(scored: Scored, objective: Objective, prior: Floats | None = None) -> Calibration:
    """The best scale. With a `prior`, also the best bias near it."""
    # Allowing for one error, or rows without any would ask for certainty.
    loss_of = objective.loss_for(scored.answers, 1, smoothing=1 / len(scored))

    def loss_and_gradient(point: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        scaled, shift = np.exp(point[0]) * scored.logits.astype(np.float64), point[1:]
        loss, gradient = loss_of(scaled if prior is None else scaled + prior + shift)
        pull = shift / _BIAS_DEVIATION**2
        slopes = np.append((gradient * scaled).sum(), gradient.sum(0)[: len(shift)] + pull)
        return loss + float(pull @ shift) / 2, slopes

    start = np.zeros(1 if prior is None else 1 + len(prior))
    bounds = [np.log(_SCALES), *[(None, None)] * (len(start) - 1)]
    best = optimize.minimize(
        loss_and_gradient, start, jac=True, bounds=bounds, method="L-BFGS-B", tol=1e-6
    )
    bias = np.zeros(scored.logits.shape[1]) if prior is None else prior + best.x[1:]
    return Calibration(float(np.exp(best.x[0])), bias.astype(np.float32), float(best.fun))


def tune_cutoffs(scored: Scored, objective: Objective) -> list[float]:
    """`Labels.cutoffs` that give each label, or else each rare class, its best F1."""
    is_true, margins = objective.targets(scored.answers.truth) > 0, scored.logits
    counts, weights = is_true.sum(0), scored.answers.weights
    is_tuned = counts >= _FEWEST_TO_TUNE
    if not objective.labels.is_multi:
        second, first = np.split(np.partition(margins, -2)[:, -2:], 2, axis=1)
        margins = margins - np.where(margins == first, second, first)  # over the best other class
        is_tuned &= counts < 0.75 * counts.mean()
    cutoffs = [0.0] * len(counts)
    for index in np.flatnonzero(is_tuned):
        chosen = (1 + np.tanh((margins[:, index] - _CUTOFFS[:, None]) / (2 * _BLUR))) / 2
        true = weights * is_true[:, index]
        f1 = 2 * (chosen @ true) / (chosen @ weights + true.sum())
        near_best = _CUTOFFS[f1 >= f1.max() - 0.002]
        cutoffs[index] = round(float(near_best[np.abs(near_best).argmin()]), 1)
    return cutoffs
