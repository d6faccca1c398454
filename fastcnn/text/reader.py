"""One data file as a stream of texts and labels."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any, NamedTuple

from fastcnn.text import records
from fastcnn.text.files import StrPath, display_name, read_lines
from fastcnn.text.layout import (
    LABEL_NAMES,
    TEXT_NAMES,
    Column,
    Layout,
    ReadOptions,
    choose_columns,
    detect_format,
    flag_value,
    is_name,
    is_number,
    plain_name,
    usual_width,
)
from fastcnn.text.records import Record, RowError

_HEAD = 500  # lines or rows that decide a format
_SAMPLE = 4000  # rows, spread over a training file, that decide its columns
_MAX_TITLE_LINES = 8


class Row(NamedTuple):
    line: int
    text: str
    label: str | list[str]  # a list in a multi-label file; empty if the file has no labels

    @property
    def labels(self) -> list[str]:
        return [self.label] if isinstance(self.label, str) else self.label


class NoLayout(ValueError):
    """The file looks like plain lines of text."""


def data_suffix(path: StrPath) -> str:
    return Path(str(path).lower().removesuffix(".gz")).suffix


class Reader:
    """Iterates once over a file's rows. `layout` and `skipped` say how it is being read.

    `known` are the labels of the training data and `like` is its layout. They settle what a
    small file leaves open, and let the file be streamed; without them it is read whole.
    """

    def __init__(
        self,
        path: StrPath,
        options: ReadOptions | None = None,
        known: Collection[str] = (),
        like: Layout | None = None,
        needs_labels: bool = True,
    ) -> None:
        self.name = display_name(path)
        self.skipped: list[int] = []  # line numbers of titles
        self._options = options or ReadOptions()
        self._known, self._like, self._needs_labels = known, like, needs_labels
        self._header: list[str] | None = None
        lines = enumerate(read_lines(path, self._options.encoding), 1)
        lines_left = dropwhile(lambda entry: not entry[1].strip(), lines)
        head = list(islice(lines_left, _HEAD))
        with self._naming_the_file():
            if not head:
                raise NoLayout("the file is empty")
            format, delimiter = self._format([line for _, line in head], data_suffix(path))
            self._records = self._split(format, delimiter, head, lines_left)
            self.layout = self._choose_layout(format, delimiter)

    def __str__(self) -> str:
        notes = [f"{self.name}: {self.layout}"]
        if self._header:
            notes.append("with a header")
        if self.skipped:
            notes.append(f"line {', '.join(map(str, self.skipped))} skipped as a title")
        return ", ".join(notes)

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            if not str(error).startswith(self.name):
                error.args = (f"{self.name}{',' if isinstance(error, RowError) else ':'} {error}",)
            raise

    def _format(self, lines: list[str], suffix: str) -> tuple[str, str | None]:
        options = self._options
        if options.delimiter is not None:
            return ("space", None) if options.delimiter == " " else ("table", options.delimiter)
        if options.format not in (None, "table"):
            return str(options.format), None
        found = detect_format(lines, ".csv" if options.format else suffix, self._known)
        if found is None and (options.text_columns or options.header):
            return "table", ","
        if found is None and self._like and self._like.format == "space" and self._needs_labels:
            return "space", None
        if found is None:
            raise NoLayout("found no labels beside the texts; pass --format or --delimiter")
        return found

    def _split(
        self,
        format: str,
        delimiter: str | None,
        head: list[tuple[int, str]],
        rest: Iterator[tuple[int, str]],
    ) -> Iterator[Record]:
        """The data rows, with titles and the header taken off."""
        if delimiter is None:
            titles = self._title_lines(format, [entry for entry in head if entry[1].strip()])
            self.skipped += titles
            lines = (entry for entry in chain(head, rest) if entry[0] not in titles)
            split = {
                "jsonl": records.json_records,
                "fasttext": records.fasttext_records,
                "space": records.space_records,
            }
            return split[format](lines)

        width, _ = usual_width([line for _, line in head], delimiter)
        if delimiter == "\t":
            rows = records.tab_records(chain(head, rest), width)
        else:
            rows = records.csv_records(chain(head, rest), delimiter)
        if width > 1:
            rows = (row for row in rows if any(map(str.strip, row[1])))
        first = list(islice(rows, _HEAD))
        start = self._skip_titles(first, width)
        if first[start:] and self._is_header(first[start][1], first[start + 1 :]):
            self._header = first[start][1]
            start += 1
        return self._checked(chain(first[start:], rows), width)

    def _title_lines(self, format: str, head: list[tuple[int, str]]) -> list[int]:
        starts = [line.split()[0] for _, line in head]

        def is_data(index: int) -> bool:
            if format == "jsonl":
                return starts[index].startswith(("{", "["))
            if format == "fasttext":
                return records.LABEL_PREFIX in head[index][1]
            word = starts[index]
            if word in self._known or is_number(word) or starts.count(word) > 1:
                return True
            # A label seen once is a title only where labels otherwise repeat or are numbers.
            others = starts[_MAX_TITLE_LINES:]
            if all(map(is_number, others or starts[index + 1 :][-1:] or [word])):
                return False
            return len(others) < 20 or any(others.count(other) == 1 for other in set(others))

        first = next(filter(is_data, range(min(len(head), _MAX_TITLE_LINES + 1))), 0)
        return [number for number, _ in head[:first]]

    def _skip_titles(self, rows: list[Record], width: int) -> int:
        """Titles are short rows above a header, or lone cells that are no label."""
        first_cells = [fields[0].strip() for _, fields in rows if fields]
        start = 0
        if width > 1:
            for index, (_, fields) in enumerate(rows[: _MAX_TITLE_LINES + 1]):
                filled = sum(bool(cell.strip()) for cell in fields)
                if filled > 1 and len(fields) == width and self._has_column_names(fields):
                    start = index if self._is_header(fields, rows[index + 1 :]) else start
                    break
                first = fields[0].strip()
                is_label = first in self._known or first_cells.count(first) > 1 or first.isdigit()
                if start == index and filled == 1 and first and not is_label:
                    start += self._needs_labels or len(fields) < width
        start = start if start < len(rows) else 0
        self.skipped += [number for number, _ in rows[:start]]
        return start

    def _has_column_names(self, fields: list[str]) -> bool:
        wanted = (*self._options.text_columns, *self._options.label_columns)
        names = {
            plain_name(name) for name in (*wanted, *(self._like.columns if self._like else ()))
        }
        names = {name for name in names if not name.isdigit()} | LABEL_NAMES | TEXT_NAMES
        return all(len(cell) <= 64 for cell in fields) and any(
            plain_name(cell) in names for cell in fields
        )

    def _is_header(self, fields: list[str], below: list[Record]) -> bool:
        if self._options.header is not None:
            return self._options.header
        cells = [cell.strip() for cell in fields]
        if self._like and cells == self._like.columns and not all(map(str.isdigit, cells)):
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
        if self._has_column_names(fields):
            return True
        if any(column.is_numeric and is_number(column.name) for column in columns):
            return False
        # Words above several columns of numbers; or short cells, and one above numbers or above
        # values that all repeat.
        above_numbers = sum(column.is_numeric and bool(column.name) for column in columns)
        repeats = any(c.filled >= 4 and min(c.counts.values()) > 1 for c in columns)
        return above_numbers > 1 or (all(map(is_name, cells)) and (above_numbers > 0 or repeats))

    def _checked(self, rows: Iterator[Record], width: int) -> Iterator[Record]:
        header = self._header
        if header and len(header) > width and any(map(str.strip, header[width:])):
            width = len(header)
        for number, fields in rows:
            if len(fields) != width:
                if width > 1 and (len(fields) < width or any(map(str.strip, fields[width:]))):
                    raise RowError(number, f"expected {width} fields, found {len(fields)}")
                # An unquoted comma in the only column is part of the text.
                fields = fields[:width] if width > 1 else [",".join(fields)]
            if fields != header:  # files joined end to end repeat it
                yield number, fields

    def _choose_layout(self, format: str, delimiter: str | None) -> Layout:
        # A training file may be sorted by class, so its first rows are no sample of it.
        read = list(islice(self._records, _HEAD) if self._known else self._records)
        if not read:
            raise ValueError("there are no rows")
        self._records = chain(read, self._records)
        sample = [fields for _, fields in read[:: -(-len(read) // _SAMPLE)]]
        if isinstance(sample[0], dict):
            names = list(dict.fromkeys(chain.from_iterable(sample)))
            columns = [Column(name, [fields.get(name) for fields in sample]) for name in names]
        else:
            header = [cell.strip() for cell in self._header or ()]
            columns = [
                Column(header[i] if header[i : i + 1] and header[i] else str(i + 1), cells)
                for i, cells in enumerate(zip(*sample, strict=True))
            ]
            names = [column.name for column in columns]
            if len(set(names)) < len(names):
                raise ValueError("two columns have the same name; rename one or pass --no-header")

        options = self._options_for(format, columns)
        has_names = bool(self._header) or format == "jsonl"
        texts, labels = choose_columns(columns, options, has_names, self._known, self._needs_labels)
        separator = options.label_separator
        if separator is None and len(labels) == 1:
            separator = self._like.label_separator if self._like else labels[0].separator()
        return Layout(
            format,
            delimiter,
            names,
            [column.name for column in texts],
            [column.name for column in labels],
            None if separator == "none" else separator,
        )

    def _options_for(self, format: str, columns: list[Column]) -> ReadOptions:
        """The user's options, completed from the format or from the training data's layout."""
        options, like = self._options, self._like
        if format == "space":
            texts, labels = ["2"], ["1"]
        elif like and like.format == format and like.columns == [c.name for c in columns]:
            texts, labels = like.text_columns, like.label_columns
            # Numbered columns may be in another order in this file.
            if any(c.name in texts and c.share(self._known.__contains__) > 0.5 for c in columns):
                return options
            label = next(column for column in columns if column.name == labels[0])
            if not self._needs_labels and label.share(self._known.__contains__) < 0.5:
                texts, labels = texts if self._header or len(labels) > 1 else [], []
        else:
            return options
        if options.text_columns or options.label_columns:
            return options
        return dataclasses.replace(options, text_columns=texts, label_columns=labels)

    def __iter__(self) -> Iterator[Row]:
        layout = self.layout

        def keys(names: list[str]) -> list[Any]:
            by_name = layout.format in ("jsonl", "fasttext")
            return names if by_name else [layout.columns.index(name) for name in names]

        text_keys = keys(layout.text_columns)
        label_keys = keys(layout.label_columns) if self._needs_labels else []
        with self._naming_the_file():
            for number, fields in self._records:
                try:
                    parts = [fields[key] or "" for key in text_keys]
                    label = self._label(number, [fields[key] for key in label_keys])
                    text = " ".join(parts).strip()
                except KeyError as error:
                    raise RowError(number, f"the field {error} is missing") from None
                except TypeError:
                    raise RowError(number, "the text is not a string") from None
                yield Row(number, text, label)

    def _label(self, line: int, cells: list[Any]) -> str | list[str]:
        if len(cells) != 1:
            flags = [flag_value(cell) for cell in cells]
            if None in flags:
                raise RowError(line, f"expected 0 or 1, found {cells[flags.index(None)]!r}")
            return [name for name, on in zip(self.layout.label_columns, flags, strict=False) if on]
        (cell,) = cells
        if isinstance(cell, str) and self.layout.label_separator:
            cell = cell.split(self.layout.label_separator)
        elif isinstance(cell, list) and all(value in ("0", "1") for value in cell):
            if len(cell) > 2:  # one flag for each label, since names would not repeat
                return [str(place) for place, value in enumerate(cell) if value == "1"]
            if len(set(cell)) < len(cell):
                raise RowError(line, "list the labels by name; two flags look like labels 0 and 1")
        labels = []
        for value in cell if isinstance(cell, list) else [cell]:
            if isinstance(value, dict | list):
                raise RowError(line, "a label must be a string or a number")
            label = str(value).lower() if isinstance(value, bool) else (value or "").strip()
            if label:
                labels.append(label)
        if isinstance(cell, list):
            return labels
        if not labels:
            raise RowError(line, "the label is missing")
        return labels[0]
