"""What a continued model is fitted to: the new rows, and made-up texts to balance them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastcnn.networks.architecture import PRIOR
from fastcnn.runtime.examples import Examples
from fastcnn.runtime.model import Model
from fastcnn.runtime.scorer import Floats
from fastcnn.text.vocabulary import Vocabulary
from fastcnn.training.continuing.correction import corrected
from fastcnn.training.continuing.replay import made_up_texts, scores_of
from fastcnn.training.objective import Objective
from fastcnn.training.splits import Answers
from fastcnn.training.textcnn.linear import Bags

_MADE_UP_PER_REAL = 3.5  # for a class with no real text; beside real ones they teach more
_LEAST_REPLAY = 0.1  # the weight of all made-up texts, as a share of the new rows'
_OLD_PER_NEW = 1.1  # what the average old class must weigh, as a multiple of the average new one


def _replay_weights(model: Model, is_new: NDArray[np.bool_], counts: Floats, rows: float) -> Floats:
    """For each old class. New ones would otherwise take over those that the new rows lack.

    `counts` are the classes' weights in the new rows, and `rows` is those rows' weight.
    """
    (shares,) = model.labels.probabilities(model.arrays[PRIOR][None, ~is_new])
    shares /= shares.sum()
    each_new = float(counts[is_new].sum()) / max(int(is_new.sum()), 1)
    wanted = _OLD_PER_NEW * len(shares) * each_new * shares
    if model.labels.is_multi:
        # A made-up text may well deserve a new label, so real texts without it are preferred.
        wanted *= max(2 * each_new / rows - 1, 0)
    lacking = np.maximum(wanted - counts[~is_new], 0)
    lacking *= 1 + (_MADE_UP_PER_REAL - 1) * lacking / (wanted + 1e-9)
    return np.maximum(lacking, _LEAST_REPLAY * rows * shares)


def _priors(model: Model, is_new: NDArray[np.bool_], counts: Floats, total: float) -> Floats:
    """A new class gets its share of the `total` weight, and the old ones keep their proportions."""
    logits, is_multi = model.arrays[PRIOR], model.labels.is_multi
    others = total - (counts if is_multi else counts[is_new].sum())
    found = np.log((counts + 0.5) / (np.maximum(others, 0) + 0.5))
    if not is_multi:
        found += np.logaddexp.reduce(logits[~is_new])
    return np.where(is_new, found, logits).astype(np.float32)


def learn(
    model: Model, old: Model, train: Examples, objective: Objective, workers: int, seed: int
) -> Mapping[str, Any]:
    """The arrays of the widened `model`, once it has learned `train`."""
    labels, vocabulary = model.labels, model.encoder
    assert isinstance(vocabulary, Vocabulary)
    texts = vocabulary.encode(train.texts, model.max_length, workers)
    answers = Answers.of(train, labels)
    targets, weights = objective.targets(answers.truth), objective.row_weights(answers)
    is_new = np.array([label not in old.labels.index for label in labels.classes])
    counts = weights @ targets
    by_class = _replay_weights(model, is_new, counts, float(weights.sum()))

    made_up = made_up_texts(old, vocabulary, texts.lengths, seed)
    scores = scores_of(model, texts + made_up)
    recalled = labels.probabilities(np.where(is_new, -np.inf, scores[0][len(texts) :]))
    per_class = len(made_up) // len(by_class)
    weights = np.append(weights, np.repeat(by_class / per_class, per_class))

    loss = objective.loss_on(np.vstack([targets, recalled]), weights)
    bags, may_change = Bags(vocabulary, texts + made_up), targets.any(0) | is_new
    arrays = corrected(model, bags, scores, loss, may_change, is_new)
    return {**arrays, PRIOR: _priors(model, is_new, counts, float(weights.sum()))}
