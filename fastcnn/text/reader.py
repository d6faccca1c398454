"""One data file as a stream of texts and labels."""

import contextlib
import dataclasses
import warnings
from collections.abc import Collection, Iterator
from itertools import chain, dropwhile, islice
from typing import Any, NamedTuple

from fastcnn.text import records
from fastcnn.text.columns import Column, choose_columns, flag_value
from fastcnn.text.files import StrPath, data_suffix, display_name, read_lines
from fastcnn.text.framing import TableTop, looks_like_total, title_lines
from fastcnn.text.layout import DELIMITERS, Layout, ReadOptions, detect_format, usual_width
from fastcnn.text.records import Line, Record, RowError

_HEAD = 500  # lines or rows that decide a format
_SAMPLE = 4000  # rows, spread over a training file, that decide its columns


class Row(NamedTuple):
    line: int
    text: str
    label: str | list[str]  # a list in a multi-label file; empty if the file has no labels

    @property
    def labels(self) -> list[str]:
        return [self.label] if isinstance(self.label, str) else self.label


class NoLayout(ValueError):
    """The file looks like plain lines of text."""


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
        self._sampled: Collection[str] = ()  # the label column's values in the sample
        self._total: Record | None = None  # a last row that may be a spreadsheet's total
        lines = enumerate(read_lines(path, self._options.encoding), 1)
        lines_left = dropwhile(lambda entry: not entry[1].strip(), lines)
        head = list(islice(lines_left, _HEAD))
        with self._naming_the_file():
            if not head:
                raise NoLayout("the file is empty")
            format, delimiter = self._format([line for _, line in head], data_suffix(path))
            if delimiter is None:
                self._records = self._line_records(format, head, lines_left)
            else:
                self._records = self._table_records(delimiter, head, lines_left)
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
        options, like = self._options, self._like
        if options.delimiter is not None:
            format = "space" if options.delimiter == " " else "table"
            if options.format not in (None, "table", format):
                raise ValueError(f"--format {options.format} takes no --delimiter")
            return format, None if format == "space" else options.delimiter
        if options.format not in (None, "table"):
            return str(options.format), None
        if like and like.delimiter and like.delimiter not in DELIMITERS:
            width, share = usual_width(lines, like.delimiter)
            if width == len(like.columns) and share >= 0.5:
                return "table", like.delimiter
        found = detect_format(lines, ".csv" if options.format else suffix, self._known)
        if found is None and (options.text_columns or options.header):
            return "table", ","
        if found is None and like and like.format == "space" and self._needs_labels:
            return "space", None
        if found is None:
            raise NoLayout("found no labels beside the texts; pass --format or --delimiter")
        return found

    def _line_records(
        self, format: str, head: list[Line], rest: Iterator[Line]
    ) -> Iterator[Record]:
        if self._options.header:
            self.skipped = [head[0][0]]
        elif self._options.header is None:
            self.skipped = title_lines(format, head, self._known)
        split = {
            "jsonl": records.json_records,
            "fasttext": records.fasttext_records,
            "space": records.space_records,
        }
        return split[format](line for line in chain(head, rest) if line[0] not in self.skipped)

    def _table_records(
        self, delimiter: str, head: list[Line], rest: Iterator[Line]
    ) -> Iterator[Record]:
        """The data rows, with titles, the header and a total taken off."""
        top = TableTop(self._options, self._known, self._like, self._needs_labels)
        width, share = usual_width([line for _, line in head], delimiter)
        # Texts to label may be a lone column, in which some have an unquoted delimiter.
        is_named = top.has_column_names([head[0][1].strip('"')])
        if not self._needs_labels and delimiter != "\t" and share < (0.9 if is_named else 0.3):
            width = 1
        if delimiter == "\t":
            rows = records.tab_records(chain(head, rest), width)
        else:
            rows = records.csv_records(chain(head, rest), delimiter, skip_spaces=width > 1)
        if width > 1:
            rows = self._without_total(row for row in rows if any(map(str.strip, row[1])))
        first = list(islice(rows, _HEAD))
        start = top.count_titles(first, width)
        self.skipped = [number for number, _ in first[:start]]
        if first[start:] and top.is_header(first[start][1], first[start + 1 :]):
            self._header = first[start][1]
            start += 1
        return self._checked(chain(first[start:], rows), width, delimiter)

    def _without_total(self, rows: Iterator[Record]) -> Iterator[Record]:
        """Sets aside a last row that looks like a total, so that it does not sway the layout."""
        yield from islice(rows, 2)  # a header and one row of data have no total
        if (last := next(rows, None)) is None:
            return
        for row in rows:
            yield last
            last = row
        if looks_like_total(last[1]):
            self._total = last
        else:
            yield last

    def _checked(self, rows: Iterator[Record], width: int, delimiter: str) -> Iterator[Record]:
        header = self._header
        if header and len(header) > width and any(map(str.strip, header[width:])):
            width = len(header)
        for number, fields in rows:
            if len(fields) != width:
                if width > 1 and (len(fields) < width or any(map(str.strip, fields[width:]))):
                    raise RowError(number, f"expected {width} fields, found {len(fields)}")
                fields = fields[:width] if width > 1 else [delimiter.join(fields)]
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
        self._sampled = labels[0].counts if len(labels) == 1 else ()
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
        text_keys = self._keys(self.layout.text_columns)
        label_keys = self._keys(self.layout.label_columns) if self._needs_labels else []
        with self._naming_the_file():
            for number, fields in self._data(text_keys):
                try:
                    parts = [fields[key] or "" for key in text_keys]
                    label = self._label(number, [fields[key] for key in label_keys])
                    text = " ".join(parts).strip()
                except KeyError as error:
                    raise RowError(number, f"the field {error} is missing") from None
                except TypeError:
                    raise RowError(number, "the text is not a string") from None
                yield Row(number, text, label)

    def _keys(self, names: list[str]) -> list[Any]:
        by_name = self.layout.format in ("jsonl", "fasttext")
        return names if by_name else [self.layout.columns.index(name) for name in names]

    def _data(self, text_keys: list[Any]) -> Iterator[Record]:
        """The records, ending with a would-be total if it has a text and a label like the rest."""
        yield from self._records
        if self._total is None:
            return
        number, fields = self._total
        if len(fields) == len(self.layout.columns) and any(fields[i].strip() for i in text_keys):
            cells = [fields[index].strip() for index in self._keys(self.layout.label_columns)]
            is_flags = len(cells) > 1 and None not in map(flag_value, cells)
            if is_flags or all(cell in self._known or cell in self._sampled for cell in cells):
                yield number, fields
                return
        warnings.warn(f"{self.name}, line {number} is skipped as a total", stacklevel=2)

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
