"""From a trained learner to a model's weights and labels: linear term, calibration, cut-offs."""

from dataclasses import replace

import numpy as np

from fastcnn.runtime.labels import Labels
from fastcnn.training.calibration import FEWEST_ROWS, Scored, calibrate, tune_cutoffs
from fastcnn.training.learner import Learner, State
from fastcnn.training.objective import Objective
from fastcnn.training.reporter import Reporter
from fastcnn.training.splits import Split

_MOST_LOGITS = 1 << 22  # of dev rows, to calibrate on


def manageable(dev: Split, classes: int) -> Split:
    return dev.take(np.arange(0, len(dev), len(dev) * classes // _MOST_LOGITS + 1))


def rescaled(learner: Learner, dev: Split, objective: Objective) -> tuple[State, Scored]:
    """End the training. Smoothing leaves probabilities timid, and a scale changes no label."""
    logits, scale = learner.all_logits(dev.texts), 1.0
    is_timid = learner.recipe.label_smoothing and not objective.labels.is_multi
    if is_timid and len(dev) >= FEWEST_ROWS:
        scale = calibrate(Scored(logits, dev.answers), objective).scale
    weights = learner.finish()
    for kind in ("weight", "bias"):
        weights[f"{learner.output_layer}.{kind}"] *= scale
    return weights, Scored(scale * logits, dev.answers)


def with_cutoffs(scored: Scored, objective: Objective, reporter: Reporter) -> Labels:
    cutoffs = tune_cutoffs(scored, objective)
    tell = reporter.say if any(cutoffs) else reporter.notice
    tell(
        f"Moved the cut-offs of {np.count_nonzero(cutoffs):,} of {len(cutoffs):,} labels, "
        f"judging by {len(scored):,} rows"
    )
    return replace(objective.labels, cutoffs=cutoffs)
