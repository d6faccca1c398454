"""The choice of backend."""

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, cast

import torch

from fastcnn.backends.interface import Backend
from fastcnn.torch_private import constant_when_compiled, under_forward_ad, under_torch_func

if TYPE_CHECKING:  # has mypy hold each module to the contract
    from fastcnn.backends import cpu, cuda, guarded, plain, triton

    _CHECKED: list[Backend] = [cpu, cuda, guarded, plain, triton]

REFERENCE = "reference"
GPU_BACKENDS = ("triton", "cuda")  # in order of preference
GUARDED = "guarded"  # each of them in turn, for as long as it works
_DEVICE_OF = {"cpu": "cpu", **dict.fromkeys(GPU_BACKENDS, "cuda")}
_NAMES = (*_DEVICE_OF, REFERENCE, "auto")


class _Request(threading.local):
    def __init__(self) -> None:
        self.name = os.environ.get("FASTCNN_BACKEND", "").strip().lower() or "auto"


_request = _Request()


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Make this thread's calls run on "cpu", "triton", "cuda" or "reference", or else raise."""
    _check_name(name, "")
    previous, _request.name = _request.name, name
    try:
        yield
    finally:
        _request.name = previous


def _check_name(name: str, origin: str) -> None:
    if name not in _NAMES:
        raise ValueError(f"unknown backend {name!r}{origin}: choose from {', '.join(_NAMES)}")


@cache
def get(name: str) -> Backend:
    return cast(Backend, import_module(f"fastcnn.backends.{name}"))


def choose(device_type: str, dtype: torch.dtype) -> str:
    """Name the backend for a call."""
    return _choose(_request.name, device_type, dtype)


def wanted() -> bool:
    """False where only PyTorch's own operators will do, whatever the tensors."""
    return _request.name != REFERENCE and not torch.jit.is_tracing()


def takes(device_type: str) -> bool:
    """Whether the backend asked for, if any, is one for such tensors."""
    return _DEVICE_OF.get(_request.name, device_type) == device_type


@constant_when_compiled
def _choose(requested: str, device_type: str, dtype: torch.dtype) -> str:
    # An exported graph has to run where fastcnn is not installed.
    if requested == REFERENCE or torch.compiler.is_exporting() or torch.jit.is_tracing():
        return REFERENCE
    if under_torch_func() or under_forward_ad():
        _warn_once("fastcnn is running the slow PyTorch reference under torch.func or forward AD")
        return REFERENCE
    if requested == "auto":
        return _best(device_type, dtype)
    _check_name(requested, " in FASTCNN_BACKEND")
    if reason := get(requested).why_not(device_type, dtype):
        raise RuntimeError(f"the {requested} backend cannot run: {reason}")
    return requested


@cache
def _best(device_type: str, dtype: torch.dtype) -> str:
    if device_type == "meta":
        return REFERENCE
    reasons = []
    for name in (name for name, device in _DEVICE_OF.items() if device == device_type):
        reason = get(name).why_not(device_type, dtype)
        if reason is None:
            break
        reasons.append(f"{name}: {reason}")
    else:
        name = REFERENCE
        reasons = reasons or [f"there are no kernels for {device_type} tensors"]
    if reasons:
        warn_of_fallback(name, "; ".join(reasons))
    return GUARDED if name in GPU_BACKENDS else name


def warn_of_fallback(name: str, reasons: str) -> None:
    used = "the slow PyTorch reference" if name == REFERENCE else f"its {name} backend"
    _warn_once(f"fastcnn is running {used} ({reasons})")


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def describe() -> dict[str, str]:
    """Say for each backend that it is available, or why it is not."""
    from fastcnn.backends import cpu

    status = {}
    for name, device_type in _DEVICE_OF.items():
        reason = get(name).why_not(device_type, torch.float32)
        detail = f" ({cpu.level}, {torch.get_num_threads()} threads)" if name == "cpu" else ""
        status[name] = f"unavailable: {reason}" if reason else f"available{detail}"
    status[REFERENCE] = "available"
    return status if _request.name == "auto" else {**status, "chosen": _request.name}
