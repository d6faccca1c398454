"""What every source gives: named columns, a block of rows at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, NamedTuple

BLOCK_ROWS = 500  # the first block is also the sample that a format is detected from

# A row's place in its file, and its fields: a list, or an object in JSON.
Record = tuple[int, Any]


class RowError(ValueError):
    """A fault in one row. The reader adds the file's name."""

    def __init__(self, place: int, problem: str, unit: str = "line") -> None:
        super().__init__(f"{unit} {place}: {problem}")


class NoLayout(ValueError):
    """The file looks like plain lines of text."""


class Absent:
    """The type of ABSENT, the value of a field that a JSON object does not have."""


ABSENT = Absent()


class Block(NamedTuple):
    places: Sequence[int]
    columns: dict[str, Sequence[Any]]

    def column(self, name: str) -> Sequence[Any]:
        return self.columns.get(name) or [ABSENT] * len(self.places)


class Place(NamedTuple):
    """Where a person finds a row: by `line` in an editor, or by `row` in a spreadsheet."""

    file: str = ""  # from a table, only if it is one of several
    line: int | None = None
    row: int | None = None

    def __str__(self) -> str:
        if self.line and self.row not in (None, self.line):
            return f"line {self.line} (row {self.row})"
        return f"line {self.line}" if self.line else f"row {self.row}" if self.row else ""


def by_line(number: int) -> Place:
    return Place(line=number)


def by_row(number: int) -> Place:
    return Place(row=number)


@dataclass
class Table:
    format: str
    blocks: Iterator[Block] = field(default_factory=lambda: iter(()))
    has_names: bool = True  # if not, the columns are named by their positions from 1
    delimiter: str | None = None
    unit: str = "line"  # what a row's place counts
    header_place: int | None = None
    skipped: list[int] = field(default_factory=list)  # the places of titles
    total: Block | None = None  # once `blocks` has ended: a last row that may be a total
    locate: Callable[[int], Place] = by_line  # for a row already read; see ReadOptions.traces


def emptying[Item](items: list[Item]) -> Iterator[Item]:
    """The items in order, each taken out of the list so that it is freed once it has been used."""
    items.reverse()
    while items:
        yield items.pop()


def batched(records: Iterable[Record]) -> Iterator[list[Record]]:
    records = iter(records)
    while batch := list(islice(records, BLOCK_ROWS)):
        yield batch


def row_block(names: Sequence[str], batch: Sequence[Record]) -> Block:
    places, rows = zip(*batch, strict=True)
    return Block(places, dict(zip(names, zip(*rows, strict=True), strict=True)))


def row_blocks(names: Sequence[str], records: Iterable[Record]) -> Iterator[Block]:
    return (row_block(names, batch) for batch in batched(records))


def object_blocks(records: Iterable[Record]) -> Iterator[Block]:
    for batch in batched(records):
        places, rows = zip(*batch, strict=True)
        names = dict.fromkeys(chain.from_iterable(rows))
        yield Block(places, {name: [row.get(name, ABSENT) for row in rows] for name in names})


def cell_text(value: Any) -> str:
    """A value as a CSV file would spell it. Lists and objects are spelled as Python does."""
    if isinstance(value, str):
        return value
    if value is None or value is ABSENT or value != value:  # NaN is pandas's missing value
        return ""
    if isinstance(value, bytes):
        return value.decode()
    return str(value).lower() if isinstance(value, bool) else str(value)


def cell_texts(values: Sequence[Any]) -> Sequence[str]:
    return values if set(map(type, values)) <= {str} else list(map(cell_text, values))
