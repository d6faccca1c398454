"""The device that a model trains or predicts on."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


class UnusableDevice(ValueError):
    """The device that was asked for is not there, or does not work."""


def choose_device(name: str | None) -> "torch.device":
    """`name`, or this process's GPU if there is one."""
    import torch

    if name is None:
        if not torch.cuda.is_available():
            return torch.device("cpu")
        name = "cuda"
    try:
        device = torch.device(name)
        if device.type == "cuda" and device.index is None and "LOCAL_RANK" in os.environ:
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise UnusableDevice(f"device {name!r} cannot be used: {reason}") from None
    return device
