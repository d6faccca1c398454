"""The rows around a file's data: titles and a header above it, and a total below."""

import re
from collections.abc import Collection, Sequence

from fastcnn.text.columns import LABEL_NAMES, TEXT_NAMES, Column, is_number, plain_name
from fastcnn.text.layout import Layout, ReadOptions
from fastcnn.text.lexicon import UNSPACED
from fastcnn.text.records import LABEL_PREFIX, Line, Record

_MAX_TITLE_LINES = 8
_TOTAL = re.compile(
    r"((grand |sub)?totals?|sum|count|合计|总计|小计|合計|總計)[:：]?", re.IGNORECASE
)
_FIGURE = re.compile(r"[-+]?[\d.,\s%]*")


def title_lines(format: str, head: Sequence[Line], known: Collection[str]) -> list[int]:
    """The numbers of the lines above the data, in a format other than a table."""
    head = [entry for entry in head if entry[1].strip()]
    starts = [line.split()[0] for _, line in head]

    def is_data(index: int) -> bool:
        if format == "jsonl":
            return starts[index].startswith(("{", "["))
        if format == "fasttext":
            return LABEL_PREFIX in head[index][1]
        word = starts[index]
        if word in known or is_number(word) or starts.count(word) > 1:
            return True
        # A label seen once is a title only where labels otherwise repeat or are numbers.
        others = starts[_MAX_TITLE_LINES:]
        if all(map(is_number, others or starts[index + 1 :][-1:] or [word])):
            return False
        return len(others) < 20 or any(others.count(other) == 1 for other in set(others))

    first = next(filter(is_data, range(min(len(head), _MAX_TITLE_LINES + 1))), 0)
    return [number for number, _ in head[:first]]


def looks_like_total(fields: Sequence[str]) -> bool:
    """Whether a row of several cells has a word such as "Total", and otherwise only figures."""
    words = [cell.strip() for cell in fields if not _FIGURE.fullmatch(cell)]
    return len(fields) > 1 and len(words) == 1 and bool(_TOTAL.fullmatch(words[0]))


def _is_short(cell: str) -> bool:
    """Whether `cell` could be a column's name rather than a text."""
    return len(cell) <= 40 and len(cell.split()) <= 3 and len(UNSPACED.findall(cell)) <= 8


class TableTop:
    """Tells the titles and the header of a table from its data."""

    def __init__(
        self, options: ReadOptions, known: Collection[str], like: Layout | None, needs_labels: bool
    ) -> None:
        self._stated, self._known, self._needs_labels = options.header, known, needs_labels
        self._usual = like.columns if like else []
        names = map(plain_name, (*options.text_columns, *options.label_columns, *self._usual))
        self._names = {name for name in names if not name.isdigit()} | LABEL_NAMES | TEXT_NAMES

    def count_titles(self, rows: list[Record], width: int) -> int:
        """Titles are short rows above a header, or lone cells that are no label."""
        if width == 1:
            return 0
        first_cells = [fields[0].strip() for _, fields in rows if fields]
        start = 0
        for index, (_, fields) in enumerate(rows[: _MAX_TITLE_LINES + 1]):
            filled = sum(bool(cell.strip()) for cell in fields)
            if filled > 1 and len(fields) == width and self.has_column_names(fields):
                start = index if self.is_header(fields, rows[index + 1 :]) else start
                break
            first = fields[0].strip()
            is_label = first in self._known or first_cells.count(first) > 1 or first.isdigit()
            if start == index and filled == 1 and first and not is_label:
                start += self._needs_labels or len(fields) < width
        return start if start < len(rows) else 0

    def has_column_names(self, fields: list[str]) -> bool:
        return all(len(cell) <= 64 for cell in fields) and any(
            plain_name(cell) in self._names for cell in fields
        )

    def is_header(self, fields: list[str], below: list[Record]) -> bool:
        if self._stated is not None:
            return self._stated
        cells = [cell.strip() for cell in fields]
        if cells == self._usual and not all(map(str.isdigit, cells)):
            return True
        columns = [
            Column(cell, [row[index] for _, row in below if len(row) > index])
            for index, cell in enumerate(cells)
        ]
        if sum(cell in self._known for cell in cells) == 1 or any(
            0 < column.counts[column.name] != sum(row == fields for _, row in below)
            for column in columns
        ):
            return False
        if self.has_column_names(fields):
            return True
        if any(column.is_numeric and is_number(column.name) for column in columns):
            return False
        # Words above several columns of numbers; or short cells, and one above numbers or above
        # values that all repeat.
        above_numbers = sum(column.is_numeric and bool(column.name) for column in columns)
        repeats = any(c.filled >= 4 and min(c.counts.values()) > 1 for c in columns)
        return above_numbers > 1 or (all(map(_is_short, cells)) and (above_numbers > 0 or repeats))
