"""The smallest change to a model's last layer and linear term that suits some texts."""

import numpy as np
from numpy.typing import NDArray
from scipy import optimize

from fastcnn.networks.architecture import LINEAR
from fastcnn.runtime.model import Model
from fastcnn.runtime.scorer import Floats
from fastcnn.training.learner import State
from fastcnn.training.objective import Loss
from fastcnn.training.textcnn.linear import Bags, rarity

# How far the weights of an old class and of a new one are expected to move.
_OLD_DEVIATION, _NEW_DEVIATION = 2.5, 8.0
_FEATURE_NORM = 0.7  # of the filters' features, where that of the tokens is 1
_STEPS = 40


def corrected(
    model: Model,
    bags: Bags,
    scores: tuple[Floats, Floats],
    loss_of: Loss,
    may_change: NDArray[np.bool_],
    is_new: NDArray[np.bool_],
) -> State:
    """The model's arrays after logistic regression on top of its `scores`: logits and features.

    The masks are by class. Only a new class gets a new bias, since the old ones' shares of the new
    rows need not be their shares in the world.
    """
    logits, features = scores
    holders = np.bincount(bags.counts.indices, minlength=bags.counts.shape[1])
    ids, classes = np.flatnonzero(holders), np.flatnonzero(may_change)
    emphasis = rarity(holders[ids], len(logits))
    tokens = bags.counts[:, ids].multiply(emphasis).multiply(bags.scales[:, None]).tocsr()
    token_scale = np.sqrt(len(logits) / (np.square(tokens.data).sum() + 1e-6))
    centred = features - (mean := features.mean(0))
    feature_scale = _FEATURE_NORM * np.sqrt(len(logits) / (np.square(centred).sum() + 1e-6))
    # A change is [ids + features + 1, classes], in units that make its expected size 1.
    scales = np.repeat([token_scale, feature_scale, 1], [len(ids), len(mean), 1])
    units = np.outer(scales, np.where(is_new[classes], _NEW_DEVIATION, _OLD_DEVIATION))
    units[-1] *= is_new[classes]

    def parts(change: NDArray[np.float64]) -> list[Floats]:
        return np.split((change.reshape(units.shape) * units).astype(np.float32), [len(ids), -1])

    def loss_and_gradient(change: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        (of_tokens, of_features, bias), changed = parts(change), logits.copy()
        changed[:, classes] += tokens @ of_tokens + centred @ of_features + bias
        loss, gradient = loss_of(changed)
        gradient = gradient[:, classes]
        slopes = np.vstack([tokens.T @ gradient, centred.T @ gradient, gradient.sum(0)]) * units
        return loss + float(change @ change) / 2, slopes.ravel() + change

    options = {"maxiter": _STEPS, "maxcor": 5}
    best = optimize.minimize(
        loss_and_gradient, np.zeros(units.size), jac=True, method="L-BFGS-B", options=options
    )
    of_tokens, of_features, (bias,) = parts(best.x)
    own = np.zeros_like(model.arrays[LINEAR])
    own[np.ix_(ids, classes)] = of_tokens * emphasis[:, None]
    arrays = {name: model.arrays[name].copy() for name in ("fc.weight", "fc.bias")}
    arrays["fc.weight"][classes] += of_features.T
    arrays["fc.bias"][classes] += bias - mean @ of_features
    return {**model.arrays, **arrays, LINEAR: model.arrays[LINEAR] + bags.saved(own)}
