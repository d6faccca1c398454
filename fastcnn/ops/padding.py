"""Convolution padding, from the forms users write to zero vectors left and right."""

from collections.abc import Sequence
from typing import Any

Padding = int | str | Sequence[int | str]


def sides(padding: int | str, width: int) -> tuple[int, int]:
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


def flat_sides(padding: Padding, widths: Sequence[int]) -> list[int]:
    """Left and right for each width in turn, as the backends take them."""
    paddings = per_width("padding", padding, len(widths))
    return [side for pad, width in zip(paddings, widths, strict=True) for side in sides(pad, width)]
