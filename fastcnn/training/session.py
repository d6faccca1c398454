"""The circumstances of a training run."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from fastcnn.training.cluster import Cluster


@dataclass(frozen=True)
class Session:
    """Where and how visibly a run happens. None of it is part of the recipe."""

    device: torch.device = field(default=torch.device("cpu"))
    cluster: Cluster = field(default_factory=Cluster)
    workers: int = 1
    log: Callable[[str], None] | None = None
    tensorboard: Path | None = None
    checkpoint: Path | None = None
    resume: bool = False

    def say(self, message: str) -> None:
        if self.log and self.cluster.rank == 0:
            self.log(message)

    def notice(self, message: str) -> None:
        """Say what the user should know even when not asking for progress."""
        if self.log:
            self.say(message)
        elif self.cluster.rank == 0:
            warnings.warn(message, stacklevel=5)  # the caller of Classifier.fit
