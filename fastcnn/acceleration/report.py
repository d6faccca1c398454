"""What `accelerate` says about a model. `torch.save(model)` records this module's name."""

import inspect
import traceback
import warnings
from itertools import takewhile

from torch import nn

from fastcnn.acceleration.plan import Findings


class Report:
    """Tells the user what became of a model and its parts, saying nothing twice."""

    def __init__(self, verbose: bool) -> None:
        self.verbose, self.said = verbose, set[str]()

    def of_call(self, model: nn.Module, findings: Findings, may_warn: bool) -> None:
        fused, unfused = findings.lines(model)
        subject = f"{type(model).__name__} in {'training' if model.training else 'eval'} mode"
        if self.verbose and (fused or unfused):
            lines = [f"fused: {', '.join(fused) or 'nothing'}"]
            lines += [f"as written: {line}" for line in unfused]
            if self._is_new(text := "\n  ".join([f"fastcnn.accelerate: {subject}", *lines])):
                print(text)
        if may_warn and not (fused or findings.interrupted or findings.has_fused_parts):
            reasons = [line for line in unfused if line.startswith("convolution")]
            reason = reasons[0] if reasons else "no convolution leads to a global max"
            self._warn(subject, f" ({reason})")

    def of_setting(self, name: str, obstacle: str) -> None:
        self._warn(f"{name} under {obstacle}", "")

    def _warn(self, subject: str, details: str) -> None:
        if self._is_new(subject):
            message = f"fastcnn.accelerate fused nothing in {subject}, which runs as written"
            warnings.warn(message + details, RuntimeWarning, stacklevel=_depth_of_the_caller())

    def _is_new(self, text: str) -> bool:
        is_new = text not in self.said
        self.said.add(text)
        return is_new


def _depth_of_the_caller() -> int:
    """The first frame that is neither fastcnn's nor PyTorch's, as `stacklevel` counts."""
    frames = traceback.walk_stack(inspect.currentframe())
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames)
    return sum(1 for _ in takewhile({"fastcnn", "torch"}.__contains__, packages))
