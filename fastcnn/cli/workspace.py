"""The folder that a training run writes to: one run's at a time, and nothing in it is lost."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fastcnn.runtime import storage
from fastcnn.runtime.model import Model
from fastcnn.runtime.writing import locked, remove_partial_files
from fastcnn.training import checkpoint

_LOCK = ".fastcnn-training.lock"


class Workspace:
    def __init__(self, folder: Path, overwrite: bool, resume: bool) -> None:
        self.folder, self.checkpoint = folder, folder / checkpoint.FILE_NAME
        self._overwrite, self._resume, self._may_replace = overwrite, resume, overwrite

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Fails now, rather than after the training. A folder made in vain is removed again."""
        storage.holds_model(self.folder)
        made = [path for path in (self.folder, *self.folder.parents) if not path.exists()]
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with contextlib.ExitStack() as stack:
                try:
                    stack.enter_context(locked(self.folder / _LOCK, wait=False))
                except BlockingIOError:
                    raise ValueError(f"another run is training into {self.folder}") from None
                except OSError as error:
                    raise OSError(error.errno, error.strerror, str(self.folder)) from None
                self._check_contents()
                yield
        finally:
            for path in made:
                with contextlib.suppress(OSError):
                    path.rmdir()  # only if it is empty

    def _check_contents(self) -> None:
        is_interrupted = checkpoint.holds_checkpoint(self.checkpoint)
        if is_interrupted and not (self._resume or self._overwrite):
            raise ValueError(
                f"{self.folder} holds an interrupted run; pass --resume to continue it, "
                "or --overwrite to start again"
            )
        if storage.holds_model(self.folder):
            self._may_replace = self._overwrite or is_interrupted
            if not self._may_replace:
                raise ValueError(
                    f"{self.folder} already holds a model; pass --overwrite to replace it"
                )
        remove_partial_files(self.folder, checkpoint.FILE_NAME)

    def save(self, model: Model) -> None:
        try:
            storage.save(model, self.folder, self._may_replace)
        except storage.Occupied as error:  # by something written during the training
            spare = tempfile.mkdtemp(prefix="model-", dir=self.folder)
            storage.save(model, spare)
            raise ValueError(f"{error}; the new model is in {spare} instead") from None
        with contextlib.suppress(ValueError):  # someone else's file has taken its place
            if checkpoint.holds_checkpoint(self.checkpoint):
                self.checkpoint.unlink()
