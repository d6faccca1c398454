"""Telling that a run ended while it was still clearly improving, and what to change.

The loss on a fixed sample of rows is measured two thirds of the way through a run, and at its end.
Time is counted as the sum of the learning rates so far, since a rate that decays flattens every
curve, finished or not. A curve that is still straight makes a third of its whole fall in that last
third, and one that has levelled off next to none. docs/presets.md has the measurements.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastcnn.networks.architecture import TEXTCNN
from fastcnn.runtime.scorer import Floats
from fastcnn.training.learner import Learner, State
from fastcnn.training.objective import Objective
from fastcnn.training.presets import CHARACTER_MODEL
from fastcnn.training.recipe import Recipe
from fastcnn.training.splits import Split

_LAST_PART = 1 / 3
_MOST_ROWS = {"dev": 500, "training": 250}
_FEWEST_DEV_ROWS = 30
_GROUPS = 25  # of rows, whose differences give a fall's standard error
# The share of the loss's whole fall that is too much for the last part, and what is added to it.
_TOO_MUCH = 0.08
_FOR_LINEAR_SCHEDULE = 0.05  # a rate that sinks to 0 improves even a finished model
_FOR_LINEAR_TERM = 0.07  # which makes up for much that the filters have not learned
_FOR_TRAINING_ROWS = 0.06
_AMPLE_EPOCHS, _AMPLE_STEPS = 3, 300
_NEAR_A_GUESS = 0.9  # of the loss of always answering with the classes' shares


@dataclass(frozen=True)
class _Fall:
    """The mean loss of each group of rows: of a guess, and before and after a run's last part."""

    guess: NDArray[np.float64]
    before: NDArray[np.float64]
    after: NDArray[np.float64]

    def exceeds(self, share: float, standard_errors: float = 3) -> bool:
        falls, whole = self.before - self.after, self.guess - self.after
        error = falls.std() / max(len(falls) - 1, 1) ** 0.5
        return bool(falls.mean() > max(share * whole.mean(), standard_errors * error))

    @property
    def has_hardly_begun(self) -> bool:
        """A network can take many steps to leave its first weights, and falls slowly until then."""
        return bool(self.after.mean() > _NEAR_A_GUESS * self.guess.mean()) and self.exceeds(0, 1)


class EarlierLosses:
    """Measures at the steps that the end of a run will be compared with.

    `first_end` is the first step at which the run may stop, and `rate_factor` its schedule.
    """

    def __init__(
        self,
        learner: Learner,
        objective: Objective,
        train: Split,
        dev: Split,
        rate_factor: Callable[[int], float],
        first_end: int,
        total_steps: int,
    ) -> None:
        self._learner, self._objective, self._total_steps = learner, objective, total_steps
        self._rows: dict[str, Split] = {}
        for role, split in {"training": train, "dev": dev}.items():
            if role == "training" or len(split) >= _FEWEST_DEV_ROWS:
                order = np.random.default_rng(0).permutation(len(split))
                self._rows[role] = split.take(order[: _MOST_ROWS[role]])
        self._steps = np.unique(np.append(0, np.geomspace(1, total_steps, 500).round())).astype(int)
        rates = [rate_factor(step) for step in self._steps[:-1].tolist()]
        self._times = np.append(0, np.cumsum(rates * np.diff(self._steps)))
        self._marks = [self._start_of_last_part(total_steps)]
        while self._marks[-1] > self._start_of_last_part(first_end):
            self._marks.append(self._start_of_last_part(self._marks[-1]))
        self.measured: State = {}  # by role and step; a checkpoint keeps it

    def _time(self, step: int) -> float:
        return float(np.interp(step, self._steps, self._times))

    def _start_of_last_part(self, end: int) -> int:
        return int(self._steps[self._times <= (1 - _LAST_PART) * self._time(end)][-1])

    def _losses(self, rows: Split, logits: Floats) -> NDArray[np.float64]:
        groups = np.array_split(np.arange(len(rows)), min(_GROUPS, len(rows)))
        loss_for, answers = self._objective.loss_for, rows.answers
        return np.array([loss_for(answers.take(g), 1 / len(g))(logits[g])[0] for g in groups])

    def _losses_now(self, rows: Split) -> NDArray[np.float64]:
        return self._losses(rows, self._learner.all_logits(rows.texts))

    def before_step(self, step: int) -> None:
        if step in self._marks:
            for role, rows in self._rows.items():
                self.measured[f"{role} {step}"] = self._losses_now(rows)

    def warning(self, end: int, steps_per_epoch: int) -> str | None:
        """What to tell of a run that has stopped after `end` steps, if it should have gone on."""
        recipe = self._learner.recipe
        start = next(mark for mark in self._marks if mark <= self._start_of_last_part(end))
        falls = {}
        for role, rows in self._rows.items():
            if (before := self.measured.get(f"{role} {start}")) is None:
                return None
            guess = self._losses(rows, np.tile(self._objective.prior_logits, (len(rows), 1)))
            falls[role] = _Fall(guess, before, self._losses_now(rows))
        # After an early stop, the nearest measurement may be further back than a third.
        stretch = (1 - self._time(start) / self._time(end)) / _LAST_PART
        is_ample = _is_ample(recipe, end, steps_per_epoch)
        if _is_improving(falls, stretch, recipe, is_ample):
            state, role = "while still clearly improving", "dev" if "dev" in falls else "training"
        elif not is_ample and falls["training"].has_hardly_begun:
            state, role = "when it had hardly begun", "training"
        else:
            return None
        return (
            f"Training ended {state}: the loss on {len(self._rows[role]):,} {role} rows fell from "
            f"{falls[role].before.mean():.4f} to {falls[role].after.mean():.4f} in the last "
            f"{end - start:,} of {end:,} steps. "
            f"Raise {', or '.join(_remedies(recipe, end < self._total_steps))}"
        )


def _is_improving(falls: dict[str, _Fall], stretch: float, recipe: Recipe, is_ample: bool) -> bool:
    share = _TOO_MUCH + _FOR_LINEAR_SCHEDULE * (recipe.schedule == "linear")
    share += _FOR_LINEAR_TERM * (recipe.linear_share > 0)
    training = falls["training"]
    is_likely = not is_ample and training.exceeds(stretch * (share + _FOR_TRAINING_ROWS))
    if "dev" not in falls:
        return is_likely
    # Few dev rows cannot be sure alone, but can bear the training rows out.
    errors = 1 if is_likely else 3
    return training.exceeds(stretch * share) and falls["dev"].exceeds(stretch * share, errors)


def _is_ample(recipe: Recipe, steps: int, steps_per_epoch: int) -> bool:
    """Whether a gain on the training rows is by now more likely their being learned by heart."""
    is_long = steps >= max(_AMPLE_STEPS, _AMPLE_EPOCHS * steps_per_epoch)
    return is_long and recipe.model == TEXTCNN and not _low_rates(recipe)


def _low_rates(recipe: Recipe) -> dict[str, float]:
    """The usual values of those rates that are well below them."""
    by_optimizer: dict[str, Any] = {"adadelta": 1.0, "muon": CHARACTER_MODEL["learning_rate"]}
    usual = {"learning_rate": by_optimizer.get(recipe.optimizer, Recipe.learning_rate)}
    is_pretrained = recipe.encoder or recipe.vectors  # such vectors are meant to move little
    if recipe.optimizer == "adamw" and recipe.model == TEXTCNN and not is_pretrained:
        usual["embedding_learning_rate"] = Recipe.embedding_learning_rate
    return {name: rate for name, rate in usual.items() if getattr(recipe, name) < rate / 2}


def _remedies(recipe: Recipe, stopped_early: bool) -> list[str]:
    """The settings to raise, the most promising first."""
    if stopped_early:
        limit = "patience"
    else:  # more epochs add little once the rate has decayed
        limit = "epoch_decay" if min(recipe.epoch_decay, 1) ** recipe.epochs < 0.25 else "epochs"
    rates = (
        f"{name} from {getattr(recipe, name):g} to about {usual:g}"
        for name, usual in _low_rates(recipe).items()
    )
    return [*rates, f"{limit} from {getattr(recipe, limit):g}"]
