"""The training loop: shuffling, the schedule, dev checks, early stopping and checkpoints."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy
from tqdm import tqdm

from fastcnn.runtime.model import texts_per_batch
from fastcnn.text.ragged import Ragged
from fastcnn.training.checkpoint import holds_checkpoint, read_checkpoint, write_checkpoint
from fastcnn.training.learner import Learner
from fastcnn.training.objective import Objective
from fastcnn.training.session import Session

_WARM_UP = 0.05  # of the steps
_LOGIT_SCALES = [1.08**power for power in range(-4, 16)]
_MIN_DEV = 30  # rows, to choose a scale by
_CHECKPOINT_SHARE = 0.05  # of the run's time, at most, goes on writing checkpoints


@dataclass(frozen=True)
class Split:
    texts: Ragged
    truth: Ragged


@dataclass
class _Progress:
    step: int = 0
    history: list[dict[str, float]] = field(default_factory=list)
    best_score: float = -math.inf
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    best_step: int = 0
    checks_since_best: int = 0


def seed_torch(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


class Trainer:
    """Randomness is a function of the seed and the step, so a resumed run repeats the first."""

    def __init__(
        self, learner: Learner, objective: Objective, train: Split, dev: Split, session: Session
    ) -> None:
        self.learner, self.objective, self.session = learner, objective, session
        self.train, self.dev, self.recipe = train, dev, learner.recipe
        self.steps_per_epoch = -(-len(train.texts) // self.recipe.batch_size)
        self.total_steps = self.steps_per_epoch * self.recipe.epochs
        self._rates = [group["lr"] for group in self._groups()]
        self._order = (-1, np.empty(0, np.int64))
        self._progress = _Progress()
        self._next_checkpoint = 0.0

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.learner.optimizers for group in optimizer.param_groups]

    def batch_rows(self, step: int) -> NDArray[np.int64]:
        epoch, batch = divmod(step, self.steps_per_epoch)
        if self._order[0] != epoch:
            random = np.random.default_rng([self.recipe.seed, 0, epoch])
            self._order = epoch, random.permutation(len(self.train.texts))
        return self._order[1][batch * self.recipe.batch_size :][: self.recipe.batch_size]

    def rate_factor(self, step: int) -> float:
        factor = self.recipe.epoch_decay ** (step // self.steps_per_epoch)
        if self.recipe.schedule == "linear":
            rising = (step + 1) / (_WARM_UP * self.total_steps)
            factor *= min(1, rising, (1 - step / self.total_steps) / (1 - _WARM_UP))
        return factor

    def run(self, fingerprint: str) -> list[dict[str, float]]:
        """Train, leave the best weights in the learner, and return each check's figures."""
        recipe, session = self.recipe, self.session
        if session.checkpoint:
            holds_checkpoint(session.checkpoint)  # raises for a file that is someone else's
        if session.resume:
            self._resume(fingerprint)
        progress = self._progress
        # On small data an epoch is a handful of steps, too few to judge progress by.
        interval = recipe.check_every or self.steps_per_epoch * -(-recipe.epochs // 20)
        silent = None if session.log and session.cluster.rank == 0 else True
        bar = tqdm(total=self.total_steps, initial=progress.step, leave=False, disable=silent)
        with bar, self._tensorboard() as record:
            while progress.step < self.total_steps:
                if recipe.patience and progress.checks_since_best >= recipe.patience:
                    session.say(f"Stopping early: no gain in {recipe.patience} checks")
                    break
                stop = min(progress.step + interval, self.total_steps)
                check = {"step": stop, "epoch": stop / self.steps_per_epoch}
                check["train_loss"] = self._train_until(stop, bar)
                check |= self._check_dev()
                progress.history.append(check)
                self._save_checkpoint(fingerprint)
                record(check)
                shown = (f"{k.replace('_', ' ')} {v:.4f}" for k, v in check.items() if "_" in k)
                bar.clear()
                session.say(f"epoch {check['epoch']:.4g}: {', '.join(shown)}")
        if progress.best_weights and progress.best_step != progress.step:
            self.learner.network.load_state_dict(progress.best_weights)
            session.say(f"Keeping epoch {progress.best_step / self.steps_per_epoch:.4g}, the best")
        self._calibrate()
        return progress.history

    def _train_until(self, stop: int, bar: tqdm) -> float:
        learner, cluster, progress = self.learner, self.session.cluster, self._progress
        random = np.random.default_rng([self.recipe.seed, 1, progress.step, cluster.rank])
        seed_torch(int(random.integers(2**63)), learner.device)
        learner.network.train()
        total, seen = torch.zeros((), device=learner.device), 0
        for step in range(progress.step, stop):
            rows = self.batch_rows(step)
            mine = rows[cluster.rank :: cluster.size]
            targets = self.objective.targets(self.train.truth.take(mine))
            loss_of = functools.partial(self._mean_loss, targets=targets, rows=len(rows))
            total += learner.backward(self.train.texts.take(mine), loss_of, random) * len(rows)
            seen += len(rows)
            cluster.sum_gradients(learner.network.parameters())
            for group, rate in zip(self._groups(), self._rates, strict=True):
                group["lr"] = rate * self.rate_factor(step)
            learner.step()
            bar.update()
        progress.step = stop
        loss = cluster.sum(total).item() / seen
        if not math.isfinite(loss):
            raise ValueError(f"training diverged (the loss is {loss}); lower the learning rate")
        return loss

    def _mean_loss(self, logits: Tensor, targets: Tensor, rows: int) -> Tensor:
        return self.objective.loss(logits, targets) / rows

    @torch.no_grad()
    def _sum_over_dev(self, measure: Callable[[Tensor, Tensor], Tensor], size: int) -> Tensor:
        """The sum of `measure(logits, targets)`, which has `size` values, over the dev rows."""
        learner, cluster = self.learner, self.session.cluster
        learner.network.eval()
        mine = np.arange(cluster.rank, len(self.dev.texts), cluster.size)
        texts, truth = self.dev.texts.take(mine), self.dev.truth.take(mine)
        sums = torch.zeros(size, device=learner.device)
        most_rows = texts_per_batch(len(self.objective.labels.classes))
        for rows, ids in texts.batches(self.recipe.max_length, learner.margin, most_rows):
            logits = learner.logits(torch.from_numpy(ids))
            sums += measure(logits, self.objective.targets(truth.part(rows)))
        return cluster.sum(sums)

    @torch.no_grad()
    def _calibrate(self) -> None:
        """Label smoothing leaves the probabilities timid. Scaling the logits changes no label."""
        count = len(self.dev.texts)
        if not self.recipe.label_smoothing or self.objective.labels.is_multi or count < _MIN_DEV:
            return

        def losses(logits: Tensor, targets: Tensor) -> Tensor:
            # Allowing for one error, or a dev set without any would ask for certainty.
            loss = functools.partial(cross_entropy, reduction="sum", label_smoothing=1 / count)
            return torch.stack([loss(logits * scale, targets) for scale in _LOGIT_SCALES])

        scale = _LOGIT_SCALES[int(self._sum_over_dev(losses, len(_LOGIT_SCALES)).argmin())]
        for parameter in self.learner.output_layer.parameters():
            parameter *= scale

    def _check_dev(self) -> dict[str, float]:
        progress = self._progress
        if not (count := len(self.dev.texts)):
            return {}
        loss, exact, right, given_and_true = self._sum_over_dev(self.objective.tally, 4).tolist()
        figures = {"dev_loss": loss / count, "dev_accuracy": exact / count}
        f1 = 2 * right / max(given_and_true, 1)  # the accuracy, where a text has one label
        if self.objective.labels.is_multi:
            figures["dev_f1"] = f1
        score = -loss if self.recipe.select == "loss" else f1
        # A decaying rate improves a model by less than a small dev set can show, so there a
        # later model wins unless it is worse by over a standard error.
        decays = self.recipe.select == "accuracy" and self.recipe.schedule == "linear"
        noise = max(math.sqrt(f1 * (1 - f1) / count), 1 / count) if decays else 0
        progress.checks_since_best += 1
        if score + noise >= progress.best_score:
            progress.best_score, progress.best_step = max(score, progress.best_score), progress.step
            weights = self.learner.network.state_dict()
            progress.best_weights = {name: tensor.clone() for name, tensor in weights.items()}
            progress.checks_since_best = 0
        return figures

    @contextlib.contextmanager
    def _tensorboard(self) -> Iterator[Callable[[dict[str, float]], None]]:
        if self.session.tensorboard is None or self.session.cluster.rank:
            yield lambda check: None
            return
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise ImportError("logs need tensorboard: pip install 'fastcnn[tensorboard]'") from None

        def record(check: dict[str, float]) -> None:
            for name, value in check.items():
                if "_" in name:
                    writer.add_scalar(name.replace("_", "/"), value, check["step"])
            writer.flush()

        with SummaryWriter(self.session.tensorboard, purge_step=self._progress.step + 1) as writer:
            yield record

    def _save_checkpoint(self, fingerprint: str) -> None:
        # Exporting an optimizer's state settles its idle rows, which changes their rounding. So
        # it is done at every check, written or not, for every run to take the same course.
        optimizers = [optimizer.state_dict() for optimizer in self.learner.optimizers]
        path, progress, start = self.session.checkpoint, self._progress, time.monotonic()
        if path is None or self.session.cluster.rank or progress.step == self.total_steps:
            return
        if start < self._next_checkpoint:
            return
        state: dict[str, Any] = {"fingerprint": fingerprint, "optimizers": optimizers}
        state["progress"] = vars(progress)
        if progress.best_step != progress.step:
            state["weights"] = self.learner.network.state_dict()
        write_checkpoint(path, state)
        self._next_checkpoint = start + (time.monotonic() - start) / _CHECKPOINT_SHARE

    def _resume(self, fingerprint: str) -> None:
        path, cluster = self.session.checkpoint, self.session.cluster
        found = cluster.rank == 0 and path is not None and path.exists()
        state = cluster.from_first(read_checkpoint(path) if found and path else None)
        if state is None:
            self.session.say("There is no checkpoint, so training starts from the beginning")
            return
        if state.get("fingerprint") != fingerprint:
            raise ValueError(f"{path} is from other data or settings, so it cannot be resumed")
        self._progress = dataclasses.replace(self._progress, **state["progress"])
        self.learner.network.load_state_dict(state.get("weights", self._progress.best_weights))
        for optimizer, saved in zip(self.learner.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        self.session.say(f"Resuming at step {self._progress.step:,} of {self.total_steps:,}")
