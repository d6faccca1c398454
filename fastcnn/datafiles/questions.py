"""Stopping to ask which columns are meant, and taking the user's answer."""

import shlex
from collections.abc import Sequence

from fastcnn.datafiles.columns import Column
from fastcnn.datafiles.names import plain_name

_SHOWN_COLUMNS = 40


class Unclear(ValueError):
    """A file has several readings. The message is several lines, and shows its columns."""


def unclear(
    problem: str,
    columns: Sequence[Column],
    option: str,
    choices: Sequence[Sequence[Column]],
    *others: str,
) -> Unclear:
    """Each of `choices` becomes a line of options to paste, and `others` are such lines too."""
    shown = columns[:_SHOWN_COLUMNS]
    width = max(len(column.name) for column in shown)
    lines = [f"{problem}; pass {option}", "The columns are:"]
    for column in shown:
        sample = next(filter(None, map(str.strip, column.cells)), "")
        lines.append(f"  {column.name:<{width}} {column.distinct:>9,} distinct  {sample[:50]!r}")
    pastes = [
        " ".join(f"{option} {shlex.quote(c.name)}" for c in choice) for choice in choices if choice
    ]
    lines += ["Add one of these:", *(f"  {paste}" for paste in [*pastes[-12:], *others])]
    return Unclear("\n".join(lines))


def ask(
    what: str, among: Sequence[Column], columns: Sequence[Column], *joined: Sequence[Column]
) -> Unclear:
    names = ", ".join(column.name for column in among[:_SHOWN_COLUMNS])
    problem = f"cannot tell which column holds the {what} among columns {names}"
    choices = [*([column] for column in among), *(group for group in joined if len(group) > 1)]
    return unclear(problem, columns, f"--{what}-column", choices)


def selected(columns: Sequence[Column], wanted: Sequence[str], option: str) -> list[Column]:
    """The columns that an option names, by name or by position."""
    by_name = {str(place): column for place, column in enumerate(columns, 1)}
    by_name |= {plain_name(column.name): column for column in columns}
    by_name |= {column.name: column for column in columns}
    for name in wanted:
        if name not in by_name and plain_name(name) not in by_name:
            found = ", ".join(column.name for column in columns)
            raise ValueError(f"{option}: there is no column {name!r}; the columns are {found}")
    return [by_name.get(name) or by_name[plain_name(name)] for name in wanted]
