"""The training loop: shuffling, the schedule, dev checks, early stopping and checkpoints."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from fastcnn.training.checkpoint import Checkpoint
from fastcnn.training.dev_set import DevSet
from fastcnn.training.learner import Learner, State
from fastcnn.training.machine import Machine
from fastcnn.training.objective import Objective
from fastcnn.training.reporter import Reporter
from fastcnn.training.splits import Split
from fastcnn.training.unfinished import EarlierLosses

_WARM_UP = 0.05  # of the steps
_MOST_CHECKS = 20  # by default


@dataclass
class Progress:
    step: int = 0
    history: list[dict[str, float]] = field(default_factory=list)
    best_score: float = -math.inf
    best_step: int = 0
    checks_since_best: int = 0


class Trainer:
    """Randomness is a function of the seed and the step, so a resumed run repeats the first."""

    def __init__(
        self,
        learner: Learner,
        objective: Objective,
        train: Split,
        dev: Split,
        machine: Machine,
        reporter: Reporter,
        checkpoint: Checkpoint | None,
    ) -> None:
        self._learner, self._objective, self._recipe = learner, objective, learner.recipe
        self._train, self._dev = train, DevSet(dev, learner, objective, machine)
        self._machine, self._reporter, self._checkpoint = machine, reporter, checkpoint
        recipe = learner.recipe
        self._steps_per_epoch = -(-len(train) // recipe.batch_size)
        self._total_steps = self._steps_per_epoch * recipe.epochs
        # On small data an epoch is a handful of steps, too few to judge progress by.
        epochs_apart = -(-recipe.epochs // _MOST_CHECKS)
        self._interval = recipe.check_every or self._steps_per_epoch * epochs_apart
        first_end = self._total_steps
        if recipe.patience and len(dev):
            first_end = min(first_end, (recipe.patience + 1) * self._interval)
        self._earlier = EarlierLosses(
            learner, objective, train, dev, self.rate_factor, first_end, self._total_steps
        )
        self._order = (-1, np.empty(0, np.int64))  # an epoch, and its rows
        self._best_parameters: State = {}
        self.progress = Progress()

    def batch_rows(self, step: int) -> NDArray[np.int64]:
        epoch, batch = divmod(step, self._steps_per_epoch)
        if self._order[0] != epoch:
            random = np.random.default_rng([self._recipe.seed, 0, epoch])
            self._order = epoch, random.permutation(len(self._train))
        return self._order[1][batch * self._recipe.batch_size :][: self._recipe.batch_size]

    def rate_factor(self, step: int) -> float:
        factor = self._recipe.epoch_decay ** (step // self._steps_per_epoch)
        if self._recipe.schedule == "linear":
            rising = (step + 1) / (_WARM_UP * self._total_steps)
            factor *= min(1, rising, (1 - step / self._total_steps) / (1 - _WARM_UP))
        return factor

    def run(self) -> None:
        """Train, and leave the learner with the weights that did best on the dev rows."""
        recipe, progress, reporter = self._recipe, self.progress, self._reporter
        with (
            reporter.following(progress.step, self._total_steps),
            np.errstate(over="ignore", invalid="ignore"),  # a run that diverges is told so, once
        ):
            while progress.step < self._total_steps:
                if recipe.patience and progress.checks_since_best >= recipe.patience:
                    reporter.say(f"Stopping early: no gain in {recipe.patience} checks")
                    break
                stop = min(progress.step + self._interval, self._total_steps)
                check = {"step": stop, "epoch": stop / self._steps_per_epoch}
                check |= self._train_until(stop)
                check |= self._check_dev()
                if recipe.label_smoothing:
                    check["label_smoothing"] = recipe.label_smoothing
                progress.history.append(check)
                self._save()
                reporter.record(check)
        if warning := self._earlier.warning(progress.step, self._steps_per_epoch):
            reporter.notice(warning)
        self._keep_best()

    def _train_until(self, stop: int) -> dict[str, float]:
        """Returns the figures of these steps' batches, as they were met: with dropout."""
        learner, machine, progress = self._learner, self._machine, self.progress
        random = np.random.default_rng([self._recipe.seed, 1, progress.step, machine.rank])
        sums = np.zeros(5)
        for step in range(progress.step, stop):
            self._earlier.before_step(step)
            rows = self.batch_rows(step)
            batch = self._train.take(machine.share(rows))
            loss = self._objective.loss_for(batch.answers, 1 / len(rows))
            value, logits = learner.set_gradients(batch.texts, loss, random)
            sums += self._objective.tally(value * len(rows), logits, batch.answers.truth)
            learner.network.step(self.rate_factor(step))
            self._reporter.count_step()
        progress.step = stop
        figures = self._objective.figures("train", machine.sum(sums))
        if not math.isfinite(mean := figures["train_loss"]):
            raise ValueError(f"training diverged (the loss is {mean}); lower the learning rate")
        return figures

    def _check_dev(self) -> dict[str, float]:
        if not len(self._dev):
            return {}
        progress, figures = self.progress, self._dev.figures()
        score, allowance = self._dev.score(figures)
        progress.checks_since_best += 1
        if score + allowance >= progress.best_score:
            progress.best_score, progress.best_step = max(score, progress.best_score), progress.step
            progress.checks_since_best = 0
            self._best_parameters = {}  # first, so that there are never two copies
            if progress.step < self._total_steps:
                parameters = self._learner.network.parameters()
                self._best_parameters = {name: array.copy() for name, array in parameters.items()}
        return figures

    def _keep_best(self) -> None:
        learner, progress = self._learner, self.progress
        if self._best_parameters and progress.best_step != progress.step:
            learner.network.load_parameters(self._best_parameters)
            epoch = progress.best_step / self._steps_per_epoch
            self._reporter.say(f"Keeping epoch {epoch:.4g}, the best")

    def _save(self) -> None:
        network, progress, checkpoint = self._learner.network, self.progress, self._checkpoint
        network.settle()
        is_wanted = self._machine.rank == 0 and progress.step < self._total_steps
        if checkpoint and is_wanted and checkpoint.is_due:
            groups = {"best": self._best_parameters, "optimizers": network.optimizer_state()}
            groups["earlier losses"] = self._earlier.measured
            if progress.best_step != progress.step:
                groups["latest"] = network.parameters()
            checkpoint.write(vars(progress), groups)

    def resume(self) -> None:
        """Continue from the checkpoint, if one has been written."""
        assert self._checkpoint
        network, machine = self._learner.network, self._machine
        saved = machine.from_first(self._checkpoint.read() if machine.rank == 0 else None)
        if saved is None:
            self._reporter.say("There is no checkpoint, so training starts from the beginning")
            return
        progress, groups = saved
        self.progress, self._best_parameters = Progress(**progress), groups.get("best", {})
        self._earlier.measured = groups.get("earlier losses", {})
        network.load_parameters(groups.get("latest", self._best_parameters))
        network.load_optimizer_state(groups["optimizers"])
        self._reporter.say(f"Resuming at step {self.progress.step:,} of {self._total_steps:,}")
