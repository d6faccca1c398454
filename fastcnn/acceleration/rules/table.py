"""The rules, by function."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from fastcnn.acceleration.descriptions import Obstacle

Func = Callable[..., Any]
RULES: dict[Func, Func] = {}


def functions(names: str) -> set[Func]:
    """Each way to call these: from `torch`, from `torch.nn.functional`, or as a method."""
    found: list[Any] = [
        getattr(home, name, None) for name in names.split() for home in (torch, F, torch.Tensor)
    ]
    getters = {item.__get__ for item in found if hasattr(item, "__set__")}
    return {item for item in found if callable(item)} | getters


def rule[Rule: Func](names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(functions(names), function))
        return function

    return register


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", type(func).__name__)
    return func.__self__.__name__ if name in ("__get__", "__set__") else name.strip("_")


def needs_values(func: Func) -> Obstacle:
    return Obstacle(f"{name_of(func)} needs its whole output")


def refuse_while_capturing(device: torch.device) -> None:
    """For rules that look at values, which a CUDA graph would not do again in a replay."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise Obstacle("values would have to be checked while a CUDA graph is captured")


def per_dim(value: Any, count: int) -> tuple[int, ...]:
    """A size given once or for each dimension."""
    if type(value) is int:
        return (value,) * count
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if len(values) not in (1, count):
        raise Obstacle(f"{value} does not give {count} sizes")
    return tuple(map(int, values)) * (count // len(values))


def checked_dim(dim: Any, rank: int) -> int:
    if type(dim) is not int or not -rank <= dim < rank:
        raise Obstacle(f"{dim!r} is not one of {rank} dimensions")
    return dim % rank
