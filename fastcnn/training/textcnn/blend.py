"""Adding the linear term to trained filters, in such amounts that the probabilities are right.

The linear models are quick to fit, so they are calibrated by cross-validation, on every row. The
filters have only the dev rows, which may be very few. So their logits are just given the mean and
the spread of the linear ones on the same texts, which takes no labels.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fastcnn.networks.architecture import LINEAR, PRIOR
from fastcnn.runtime.scorer import Floats
from fastcnn.text.vocabulary import Vocabulary
from fastcnn.training.calibration import FEWEST_ROWS, Scored, calibrate
from fastcnn.training.learner import Learner, State
from fastcnn.training.objective import Objective
from fastcnn.training.splits import Split
from fastcnn.training.textcnn.linear import LinearModels
from fastcnn.training.textcnn.pretrained import Pretrained

_FOLDS = 5
# With this many dev rows there is no need to cross-validate, and little to gain by learning them.
_ENOUGH_DEV = 1000
_FEWEST_TO_COMPARE_ON, _TRAINING_ROWS_COMPARED = 10, 500
_MODEL_WEIGHTS = 1.0, 0.5  # of ridge regression and naive Bayes, each at a spread of 1
_UNCALIBRATED_SCALE = 2.0
_SHARE_DEVIATION = 0.1  # how far the best share is expected to be from the recipe's
_EVIDENCE = 2.0  # in log-likelihood, that it takes to change the share
_MOST_SURPRISE = 6.0  # likewise; some tasks are quite beyond a linear model
_LEAST_SHARE_TO_STAND_IN = 0.3


@dataclass(frozen=True)
class Blend:
    weights: State
    linear_share: float
    scored: Scored  # to tune cut-offs on


def _spread(logits: Floats, is_multi: bool) -> float:
    """How much the logits vary from text to text, in ways that change the probabilities."""
    centred = logits - logits.mean(0)
    return max(float((centred if is_multi else centred - centred.mean(1)[:, None]).std()), 1e-4)


class _LinearPart:
    """The calibrated sum of the linear models. `rows` are the training rows, then the dev rows."""

    def __init__(
        self, models: LinearModels, rows: Split, trained: int, learned: int, objective: Objective
    ) -> None:
        """The first `trained` rows are the filters' too, and the first `learned` may be fitted."""
        self._models, self._rows = models, rows
        self._objective, is_multi = objective, objective.labels.is_multi
        train, dev = np.split(np.arange(len(rows)), [trained])
        final = self._fit(train)
        self.on_dev = self._scores(final, dev)
        if learned > trained and len(dev) < _ENOUGH_DEV:
            final = self._fit(np.arange(learned))
        self.sampled = train[:: trained // _TRAINING_ROWS_COMPARED + 1]
        self.on_train = self._scores(final, self.sampled)

        judged, unseen = dev, self.on_dev
        if len(dev) < _ENOUGH_DEV:
            judged, unseen = self._cross_validated(train)
            judged, unseen = np.append(judged, dev), np.concatenate([unseen, self.on_dev], 1)
        # The floors are for texts that have hardly a token in common, or that are all alike.
        spreads = [
            max(_spread(new, is_multi), 0.1 * _spread(old, is_multi), 0.01)
            for new, old in zip(unseen, self.on_train, strict=True)
        ]
        amounts = np.divide(_MODEL_WEIGHTS, spreads, dtype=np.float32) / sum(_MODEL_WEIGHTS)
        answers = rows.answers.take(judged)
        scale, self.bias = _UNCALIBRATED_SCALE, objective.prior_logits
        if len(judged) >= FEWEST_ROWS:
            scored = Scored(np.tensordot(amounts, unseen, 1), answers)
            found = calibrate(scored, objective, objective.prior_logits)
            scale, self.bias = found.scale, found.bias
        self.weight = self._models.saved(np.tensordot(scale * amounts, final, 1))
        self.on_dev, self.on_train, unseen = (
            np.tensordot(scale * amounts, scores, 1) + self.bias
            for scores in (self.on_dev, self.on_train, unseen)
        )
        count = len(judged) - len(dev)
        self.cross_validated = Scored(unseen[:count], answers.take(np.arange(count)))

    def _fit(self, rows: NDArray[np.int64]) -> list[Floats]:
        answers, objective = self._rows.answers.take(rows), self._objective
        targets = objective.targets(answers.truth)
        return self._models.fit(rows, targets, objective.row_weights(answers))

    def _scores(self, models: list[Floats], rows: NDArray[np.int64]) -> Floats:
        return np.stack([self._models.scores(weights, rows) for weights in models])

    def _cross_validated(self, rows: NDArray[np.int64]) -> tuple[NDArray[np.int64], Floats]:
        """Some or all of the rows, and their scores by models that were fitted without them."""
        truth = self._rows.answers.truth
        classes = np.append(truth.ids, np.int32(0))[truth.starts[rows]]
        rows = rows[np.argsort(classes, kind="stable")]  # so that each fold has its share of each
        folds = [rows[start::_FOLDS] for start in range(min(_FOLDS, len(rows)))]
        folds = folds[: -(-_FOLDS * _ENOUGH_DEV // len(folds[0]))]
        scores = [self._scores(self._fit(np.setdiff1d(rows, fold)), fold) for fold in folds]
        return np.concatenate(folds), np.concatenate(scores, 1)


class Mixer:
    """Blends the two parts so as to keep the mean and spread of the linear one on some texts."""

    def __init__(self, linear: Floats, filters: Floats, is_multi: bool) -> None:
        self._linear, self._filters, self._is_multi = linear, filters, is_multi

    def factors(self, share: float) -> tuple[float, float, Floats]:
        """What to multiply the linear logits and the filters' by, and what to add."""
        wanted = _spread(self._linear, self._is_multi)
        own, other = share, (1 - share) * wanted / _spread(self._filters, self._is_multi)
        growth = wanted / _spread(own * self._linear + other * self._filters, self._is_multi)
        own, other = own * growth, other * growth
        return own, other, (1 - own) * self._linear.mean(0) - other * self._filters.mean(0)

    def mix(self, share: float, linear: Floats, filters: Floats) -> Floats:
        own, other, shift = self.factors(share)
        return own * linear + other * filters + shift


def blend(
    learner: Learner,
    train: Split,
    dev: Split,
    objective: Objective,
    pretrained: Pretrained | None,
    *,
    learns_dev: bool,
    tunes_share: bool,
) -> Blend:
    """End the learner's training, and add a linear term to its weights."""
    assert isinstance(learner.encoder, Vocabulary)
    learned, share = len(train) + learns_dev * len(dev), learner.recipe.linear_share
    both = train + dev
    models = LinearModels(learner.encoder, both.texts, pretrained)
    linear = _LinearPart(models, both, len(train), learned, objective)
    on_dev = learner.all_logits(dev.texts)
    compared = linear.on_dev, on_dev
    can_compare = len(np.unique(on_dev, axis=0)) >= _FEWEST_TO_COMPARE_ON  # copies have no spread
    if not can_compare:
        compared = linear.on_train, learner.all_logits(train.texts.take(linear.sampled))
    mixer = Mixer(*compared, objective.labels.is_multi)

    def scored_with(share: float) -> Scored:
        return Scored(mixer.mix(share, linear.on_dev, on_dev), dev.answers)

    def cost(other: float) -> float:
        surprise = min(((other - share) / _SHARE_DEVIATION) ** 2 / 2, _MOST_SURPRISE)
        return calibrate(scored_with(other), objective).loss + surprise

    if tunes_share and can_compare:
        best = min([0.02, *(tenths / 10 for tenths in range(1, 10))], key=cost)
        share = best if cost(best) + _EVIDENCE < cost(share) else share
    scored = scored_with(share)
    if share >= _LEAST_SHARE_TO_STAND_IN or len(dev) < FEWEST_ROWS:
        scored += linear.cross_validated  # the blend is so like its linear part
    scale = calibrate(scored, objective).scale if len(scored) >= FEWEST_ROWS else 1.0

    own, other, shift = mixer.factors(share)
    weights = learner.finish()
    weights["fc.weight"] *= scale * other
    weights["fc.bias"] = scale * (other * weights["fc.bias"] + own * linear.bias + shift)
    weights |= {LINEAR: scale * own * linear.weight, PRIOR: objective.prior_logits}
    return Blend(weights, share, Scored(scale * scored.logits, scored.answers))
