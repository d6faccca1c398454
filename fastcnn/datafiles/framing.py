"""The rows around a table's data: titles and a header above it, and a total below."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from fastcnn.datafiles.columns import Column, is_number
from fastcnn.datafiles.layout import Expected, ReadOptions
from fastcnn.datafiles.misfits import HEADER_OR_DATA, LATE_HEADER
from fastcnn.datafiles.names import Name, plain_name
from fastcnn.datafiles.records import NO_QUOTES
from fastcnn.datafiles.table import (
    BLOCK_ROWS,
    Block,
    Record,
    RowError,
    Table,
    batched,
    emptying,
    row_block,
)
from fastcnn.text.lexicon import UNSPACED

MAX_TITLES = 8
_TOTAL = re.compile(
    r"((grand |sub)?totals?|sum|count|合计|总计|小计|合計|總計)[:：]?", re.IGNORECASE
)
_UNSPACED = re.compile(f"[{''.join(map('-'.join, UNSPACED))}]")
_FIGURE = re.compile(r"[-+]?[\d.,\s%]*")


def _is_short(cell: str, words: int = 3) -> bool:
    """Whether `cell` could be a column's name rather than a text."""
    return (
        len(cell) <= 40
        and len(cell.split()) <= words
        and len(_UNSPACED.findall(cell)) <= 2 * words + 2
    )


def _looks_like_total(fields: Sequence[str]) -> bool:
    """Whether a row of several cells has a word such as "Total", and otherwise only figures."""
    words = [cell.strip() for cell in fields if not _FIGURE.fullmatch(cell)]
    return len(fields) > 1 and len(words) == 1 and bool(_TOTAL.fullmatch(words[0]))


def _columns_under(fields: list[str], below: Sequence[Record]) -> list[Column]:
    rows = [row for _, row in below if row != fields]  # files joined end to end repeat a header
    return [
        Column(cell.strip(), [row[index] for row in rows if len(row) > index])
        for index, cell in enumerate(fields)
    ]


def _fits(column: Column) -> bool:
    """Whether the cell above a column is like the values in it."""
    return column.name in column.tally() or (column.is_numeric and is_number(column.name))


def _is_a_name_above_sentences(column: Column) -> bool:
    is_word = re.fullmatch(r"\w+", column.name) and _is_short(column.name, 1)
    if not (is_word or (column.named.body_rank and _is_short(column.name, 2))):
        return False
    return column.is_prose and column.mostly(lambda value: not _is_short(value, 2))


def _numbers_the_columns(fields: list[str], below: Sequence[Record]) -> bool:
    """The row 0, 1, 2 that pandas writes above columns that have no names."""
    numbers = fields[1:] if fields[:1] == [""] else fields
    if numbers != [str(place) for place in range(len(numbers))]:
        return False
    return any(column.name and column.is_prose for column in _columns_under(fields, below))


class Framing:
    """Tells a table's titles, header and total from its data."""

    def __init__(self, options: ReadOptions, expected: Expected) -> None:
        self._stated, self._expected = options.header, expected
        self._usual = expected.layout.columns if expected.layout else []
        names = map(plain_name, (*options.text_columns, *options.label_columns, *self._usual))
        self._names = {name for name in names if not name.isdigit()}

    def is_name(self, cell: str) -> bool:
        plain = plain_name(cell)
        return plain in self._names or (bool(re.fullmatch(r"\w+", plain)) and Name(plain).is_usual)

    def _has_names(self, fields: list[str]) -> bool:
        return all(len(cell) <= 64 for cell in fields) and any(map(self.is_name, fields))

    def _count_titles(self, rows: list[Record], width: int, unit: str) -> int:
        """Titles are rows above a header, or lone cells that are no label."""
        if rows and self._stated is None and _numbers_the_columns(rows[0][1], rows[1:]):
            return 1
        first_cells = [fields[0].strip() for _, fields in rows]
        start = 0
        for index, (place, fields) in enumerate(rows[: MAX_TITLES + 1]):
            filled = sum(bool(cell.strip()) for cell in fields)
            if filled > 1 and len(fields) == width and self._has_names(fields):
                below = rows[index + 1 :]
                if self._stated is False or (
                    index and any(map(_fits, _columns_under(fields, below)))
                ):
                    break
                for _, above in rows[start:index]:
                    if len(above) == width and any(map(_fits, _columns_under(above, below))):
                        raise RowError(place, LATE_HEADER, unit)
                return index
            first = fields[0].strip()
            is_label = first in self._expected.labels or first_cells.count(first) > 1
            if start == index and filled == 1 and first and not (is_label or first.isdigit()):
                start += self._expected.needs_labels or len(fields) < width
        return start if start < len(rows) else 0

    def _is_header(self, row: Record, below: list[Record], unit: str) -> bool:
        place, fields = row
        if self._stated is not None:
            return self._stated
        cells = [cell.strip() for cell in fields]
        if cells == self._usual and not all(map(str.isdigit, cells)):
            return True
        columns, known = _columns_under(fields, below), self._expected.labels
        if any(column.is_numeric and is_number(column.name) for column in columns):
            return False
        if sum(cell in known for cell in cells) == 1 or any(map(_fits, columns)):
            # One cell reads as a label, but a header may be named after its class.
            words = list(filter(_is_a_name_above_sentences, columns))
            if any(self.is_name(column.name) or column.named.body_rank for column in words):
                return True
            if words and len(below) >= 10 and all(map(_is_short, cells)):
                raise RowError(place, HEADER_OR_DATA, unit)
            return False
        if self._has_names(fields) or any(c.is_numeric and c.named.mentions_label for c in columns):
            return True
        # Words above several columns of numbers; or short cells, and one above numbers or above
        # values that all repeat.
        above_numbers = sum(column.is_numeric and bool(column.name) for column in columns)
        repeats = any(c.filled >= 4 and min(c.tally().values()) > 1 for c in columns)
        named_text = any(c.named.body_rank and c.is_prose for c in columns)
        if all(map(_is_short, cells)) or above_numbers > 1:
            return above_numbers > 0 or repeats or named_text
        # A long cell, such as a survey's question, beside a word that is none of a few classes.
        classes = [
            c for c in columns if c.name and c.filled >= 20 and not c.is_numeric and c.repeats
        ]
        if not known and any(min(column.tally().values()) >= 10 for column in classes):
            raise RowError(place, HEADER_OR_DATA, unit)
        return False

    def frame(self, table: Table, records: Iterator[Record], width: int) -> Table:
        """Fill `table` from rows that should have `width` fields."""
        if width > 1:
            records = (row for row in records if "".join(row[1]).strip())
        head = list(islice(records, BLOCK_ROWS))
        # A total must not sway what the rows above it are taken for.
        top = head[:-1] if len(head) > 2 and _looks_like_total(head[-1][1]) else head
        start = self._count_titles(top, width, table.unit) if width > 1 else 0
        table.skipped = [place for place, _ in head[:start]]
        table.has_names = start < len(top) and self._is_header(
            top[start], top[start + 1 :], table.unit
        )
        table.header_place, header = head[start] if table.has_names else (None, [])
        if any(map(str.strip, header[width:])):
            width = len(header)
        cells = [cell.strip() for cell in header] + [""] * width
        names = [cell or str(place) for place, cell in enumerate(cells[:width], 1)]
        if len(set(names)) < len(names):
            raise ValueError("two columns have the same name; rename one or pass --no-header")
        rows = chain(emptying(head[start + table.has_names :]), records)
        table.blocks = _blocks(table, rows, names, header)
        return table


def _blocks(
    table: Table, records: Iterator[Record], names: list[str], header: list[str]
) -> Iterator[Block]:
    width, count = len(names), 0
    held: list[Record] = []  # a row like a total, until it is known to be the last
    for batch in batched(records):
        batch, count = held + batch, count + len(batch)
        held = [batch.pop()] if count > 1 and _looks_like_total(batch[-1][1]) else []
        rows = [
            row if len(row[1]) == width else _fitted(row, width, table)
            for row in batch
            if row[1] != header or not header
        ]
        if rows:
            yield row_block(names, rows)
    for place, fields in held:
        table.total = row_block(names, [(place, (fields + [""] * width)[:width])])


def _fitted(row: Record, width: int, table: Table) -> Record:
    place, fields = row
    if width == 1:  # a lone column, in which a delimiter is part of the text
        return place, [(table.delimiter or " ").join(fields)]
    if len(fields) < width or any(map(str.strip, fields[width:])):
        advice = f"; {NO_QUOTES}" if any("\n" in field for field in fields) else ""
        raise RowError(place, f"expected {width} fields, found {len(fields)}{advice}", table.unit)
    return place, fields[:width]
