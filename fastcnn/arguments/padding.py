"""Convolution padding, from the forms users write to zero vectors left and right."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

Padding = int | str | Sequence[int | str | tuple[int, int]]


def sides(padding: int | str | tuple[int, int], width: int) -> tuple[int, int]:
    if isinstance(padding, tuple) and len(padding) == 2:
        return sides(padding[0], width)[0], sides(padding[1], width)[1]
    if padding == "valid":
        return 0, 0
    if padding == "same":
        return (width - 1) // 2, width // 2
    if not isinstance(padding, int) or padding < 0:
        raise ValueError(f'padding must be "valid", "same" or a count from 0, not {padding!r}')
    return padding, padding


def per_width(name: str, value: Any, count: int) -> list[Any]:
    """Repeat a single setting for every filter width."""
    if isinstance(value, str) or not hasattr(value, "__len__"):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} entries for {count} filter widths")
    return list(value)


def flat_sides(padding: Padding, weights: Sequence[Tensor]) -> list[int]:
    """Left and right for each weight in turn, as the backends take them."""
    flat: list[int] = []
    for index, pad in enumerate(per_width("padding", padding, len(weights))):
        flat += sides(pad, weights[index].shape[2])
    return flat
