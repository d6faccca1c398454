"""The state of an unfinished run, as one safetensors file."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from fastcnn.runtime.writing import write_atomically
from fastcnn.training.learner import State

FILE_NAME = "checkpoint.safetensors"
_TIME_SHARE = 0.05  # of the run's time, at most, goes on writing checkpoints


def holds_checkpoint(path: Path) -> bool:
    """Whether writing there would replace a run's state. Raises if it would replace other data."""
    if not path.exists() or not path.stat().st_size:
        return False
    with open(path, "rb") as stream:
        start = stream.read(200)
    if not (b'"__metadata__":{"state"' in start and b"fingerprint" in start):
        raise ValueError(f"{path} is not fastcnn's, and training would replace it")
    return True


class Checkpoint:
    """Keeps a run's progress, which is JSON, and named groups of arrays.

    `fingerprint` stands for the run's data and settings, so that no other run resumes from it.
    """

    def __init__(self, path: Path, fingerprint: str) -> None:
        self._path, self._fingerprint, self._next_time = path, fingerprint, 0.0
        self._was_there = holds_checkpoint(path)

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_time

    def write(self, progress: dict[str, Any], groups: Mapping[str, State]) -> None:
        start = time.monotonic()
        arrays = {
            f"{group}/{name}": np.ascontiguousarray(array)
            for group, state in groups.items()
            for name, array in state.items()
        }
        metadata = {"state": json.dumps({"fingerprint": self._fingerprint, "progress": progress})}
        self._path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self._path, safetensors.numpy.save(arrays, metadata))
        self._next_time = start + (time.monotonic() - start) / _TIME_SHARE

    def read(self) -> tuple[dict[str, Any], dict[str, State]] | None:
        """What `write` was given, or None if there is no file."""
        if not self._was_there:
            return None
        groups: dict[str, State] = {}
        try:
            with safetensors.safe_open(self._path, "np") as file:
                state = json.loads(file.metadata()["state"])
                if state.get("fingerprint") == self._fingerprint:
                    for key in file.keys():  # noqa: SIM118 (not a dict)
                        group, name = key.split("/")
                        groups.setdefault(group, {})[name] = file.get_tensor(key)
                    return state["progress"], groups
        except (safetensors.SafetensorError, ValueError, KeyError) as error:
            raise ValueError(
                f"{self._path} is damaged ({error}); delete it to start again"
            ) from None
        raise ValueError(
            f"{self._path} is from other data or settings, or from another release of fastcnn, "
            "so it cannot be resumed"
        )
