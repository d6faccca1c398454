"""What a run tells its user: messages, a progress bar and TensorBoard's logs."""

import contextlib
import sys
import traceback
import warnings
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from fastcnn.datafiles.lines import StrPath
from fastcnn.packages import require


def _depth_in_package() -> int:
    """The `stacklevel` at which the caller's warning names the user's own line."""
    frames = traceback.walk_stack(sys._getframe(1))
    names = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    return 1 + len(list(takewhile(lambda name: name.startswith("fastcnn."), names)))


class Reporter:
    """Of several processes, only the first reports."""

    def __init__(self, verbose: bool, tensorboard: StrPath | None, is_first: bool) -> None:
        self._is_verbose, self._is_first = verbose and is_first, is_first
        self._tensorboard = tensorboard if is_first else None
        self._bar: Any = None
        self._writer: Any = None

    def say(self, message: str) -> None:
        if self._bar is not None:
            self._bar.clear()
        if self._is_verbose:
            print(message, file=sys.stderr)

    def notice(self, message: str) -> None:
        """Say what the user should know even when not asking for progress."""
        if self._is_verbose:
            self.say(message)
        elif self._is_first:
            warnings.warn(message, stacklevel=_depth_in_package())

    def tell_of_cut_texts(self, cut: int, texts: int, max_length: int) -> None:
        if cut:
            self.notice(
                f"{cut:,} of {texts:,} texts are longer than max_length ({max_length:,}), and "
                "their ends are not read"
            )

    @contextlib.contextmanager
    def following(self, first_step: int, steps: int) -> Iterator[None]:
        """Open the bar and the logs, for `count_step` and `record`."""
        with contextlib.ExitStack() as opened:
            if self._tensorboard is not None:
                for package in ("torch", "tensorboard"):
                    require(package, "writing TensorBoard's logs")
                from torch.utils.tensorboard import SummaryWriter

                writer = SummaryWriter(self._tensorboard, purge_step=first_step + 1)
                self._writer = opened.enter_context(writer)
            if self._is_verbose and sys.stderr.isatty():
                bar = require("tqdm", "the progress bar").tqdm
                self._bar = opened.enter_context(bar(total=steps, initial=first_step, leave=False))
            yield

    def count_step(self) -> None:
        if self._bar is not None:
            self._bar.update()

    def record(self, check: dict[str, float]) -> None:
        figures = {name: check[name] for name in check if name.startswith(("train_", "dev_"))}
        smoothing = check.get("label_smoothing")
        if self._writer is not None:
            for name, value in figures.items():
                self._writer.add_scalar(name.replace("_", "/"), value, check["step"])
            if smoothing:  # as a curve of its own, which is shown beside the losses
                self._writer.add_scalar("loss_includes/label_smoothing", smoothing, check["step"])
            self._writer.flush()
        shown = (f"{name.replace('_', ' ')} {value:.4f}" for name, value in figures.items())
        note = " (smoothed loss)" if smoothing else ""
        self.say(f"epoch {check['epoch']:.4g}: {', '.join(shown)}{note}")
