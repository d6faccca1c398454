"""One data file or folder of classes, as a stream of texts and labels."""

import contextlib
import dataclasses
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

from fastcnn.datafiles import binary_files
from fastcnn.datafiles.choose_labels import check_first_words, choose_labels
from fastcnn.datafiles.choose_texts import choose_texts
from fastcnn.datafiles.columns import Column, flag_value
from fastcnn.datafiles.folders import read_class_folder
from fastcnn.datafiles.labels import Coding, Labelling
from fastcnn.datafiles.layout import FIXED_FORMATS, LABEL_PREFIX, Expected, Layout, ReadOptions, Row
from fastcnn.datafiles.lines import STDIN, StrPath, data_suffix, display_name
from fastcnn.datafiles.misfits import (
    HEADER_OR_DATA,
    is_header_a_row,
    rejected_rows,
    stray_header,
    swallowed_rows,
)
from fastcnn.datafiles.questions import selected
from fastcnn.datafiles.recall import NoLabels, Recall
from fastcnn.datafiles.table import ABSENT, Block, RowError, Table, cell_texts, emptying
from fastcnn.datafiles.text_files import read_text_file
from fastcnn.text.composition import compose


def open_table(path: StrPath, options: ReadOptions, expected: Expected) -> Table:
    suffix = data_suffix(path)
    if path != STDIN and Path(path).is_dir():
        return read_class_folder(path, options)
    if options.format == "classes":
        raise ValueError("--format classes is for a folder")
    if suffix in binary_files.WORKBOOK_SUFFIXES:
        return binary_files.read_workbook(path, options, expected)
    if suffix in binary_files.PARQUET_SUFFIXES:
        return binary_files.read_parquet(path)
    return read_text_file(path, options, expected)


class Reader:
    """Iterates once over a file's rows. `layout` says how it is being read.

    A training file is read whole before its columns are chosen. With a model's labels and layout
    `expected`, the first rows are enough, and the rest is streamed.
    """

    def __init__(
        self, path: StrPath, options: ReadOptions | None = None, expected: Expected | None = None
    ) -> None:
        self.path, self.name, self._expected = path, display_name(path), expected or Expected()
        self.options, like = options or ReadOptions(), self._expected.layout
        if like and self.options.quotes is None and like.quotes is not None:
            self.options = dataclasses.replace(self.options, quotes=like.quotes)
        with self._naming_the_file():
            self.table = open_table(path, self.options, self._expected)
            self._read = list(islice(self.table.blocks, 1 if self._expected.labels else None))
            if not any(block.columns for block in self._read):
                raise ValueError("there are no rows")
            names = dict.fromkeys(chain.from_iterable(block.columns for block in self._read))
            self.layout = self._choose([Column(name, self._cells(name)) for name in names])

    def __str__(self) -> str:
        notes, table = [f"{self.name}: {self.layout}"], self.table
        if table.has_names and table.format in ("table", "sheet"):
            notes.append("with a header")
        if table.skipped:
            notes.append(f"{table.unit} {', '.join(map(str, table.skipped))} skipped as a title")
        return ", ".join(notes)

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            if not str(error).startswith(self.name):
                error.args = (f"{self.name}{',' if isinstance(error, RowError) else ':'} {error}",)
            raise

    def _cells(self, name: str) -> list[str]:
        return list(chain.from_iterable(cell_texts(block.column(name)) for block in self._read))

    def _place(self, row: int) -> int:
        return next(islice(chain.from_iterable(block.places for block in self._read), row, None))

    def _roles(
        self, columns: list[Column], recall: Recall | None
    ) -> tuple[list[Column], list[Column]]:
        """The text columns and the label columns."""
        table, options, needs_labels = self.table, self.options, self._expected.needs_labels
        texts = selected(columns, options.text_columns, "--text-column")
        labels = selected(columns, options.label_columns, "--label-column")
        if set(texts) & set(labels):
            raise ValueError("--text-column and --label-column name the same column")
        if table.format in FIXED_FORMATS:  # whose last two columns are the label and the text
            labels = labels or [next(c for c in columns[-2:] if c not in texts)]
            texts = texts or [next(c for c in columns[-2:] if c not in labels)]
            if table.format == "space" and not (options.format or options.delimiter):
                if not recall:
                    check_first_words(labels[0], texts[0])
                elif needs_labels:
                    recall.check_first_words(labels[0])
        free = [column for column in columns if column not in texts]
        if recall:
            labels = labels or recall.labels(free)
            if needs_labels and not labels:
                found = ", ".join(column.name for column in columns)
                raise NoLabels(f"no column holds the model's labels ({found}); see --label-column")
            return texts or recall.texts([c for c in free if c not in labels], labels), labels
        filled = [column for column in free if column.has_values]
        labels = labels or choose_labels(filled, columns, table.has_names, bool(texts))
        free = [column for column in free if column not in labels]
        return texts or choose_texts(free, columns, labels, table.has_names), labels

    def _choose(self, columns: list[Column]) -> Layout:
        table, options, like = self.table, self.options, self._expected.layout
        recall = Recall(columns, table, self._expected) if self._expected.labels else None
        texts, labels = self._roles(columns, recall)
        self.first_rows = len(columns[0].cells)
        # Whether those rows have the model's labels throughout, as plain lines hardly would.
        self.is_labelled = bool(
            recall and labels and (labels[1:] or recall.holds_labels(labels[0], 1))
        )

        self._values = labels[0].tally() if len(labels) == 1 else Counter[str]()
        separator = options.label_separator
        if like or table.format == "classes":
            separator = separator or (like.label_separator if like else None) or "none"
        one_hot = like.one_hot if like and (like.one_hot or like.several) else None
        self._coding = Coding(self._values, separator, one_hot)
        if not recall and len(labels) == 1 and (misfit := self._misfit(columns, texts, labels[0])):
            raise RowError(self._place(misfit[0]), misfit[1], table.unit)
        several = len(labels) > 1 or bool(self._coding.separator) or self._coding.has_lists
        return Layout(
            table.format,
            table.delimiter,
            [column.name for column in columns],
            [column.name for column in texts],
            [column.name for column in labels],
            self._coding.separator,
            main_column=(max(texts, key=lambda c: c.mean_length) if texts[1:] else texts[0]).name,
            one_hot=self._coding.one_hot,
            several=several or bool(like and like.several),
            quotes=options.quotes,
        )

    def _misfit(
        self, columns: list[Column], texts: list[Column], label: Column
    ) -> tuple[int, str] | None:
        table, options = self.table, self.options
        is_guessed = options.header is None and label.name not in options.label_columns
        if table.header_place and is_guessed and is_header_a_row(columns, label, self._values):
            raise RowError(table.header_place, HEADER_OR_DATA, table.unit)
        found = None if options.label_columns else rejected_rows(columns)
        if table.format in ("table", "sheet") and options.header is None:
            found = found or stray_header(label, texts[0], self._values)
        if table.delimiter and options.quotes is None:
            found = found or swallowed_rows(columns, label, texts, table.delimiter, self._values)
        return found

    def __iter__(self) -> Iterator[Row]:
        for block, texts, labels in self.blocks():
            rows = zip(block.places, texts, labels, strict=False)
            yield from map(tuple.__new__, repeat(Row), rows)  # Row(*row), without Python's call

    def blocks(self) -> Iterator[tuple[Block, list[str], Any]]:
        """Each block with its texts and labels."""
        with self._naming_the_file():
            for block in chain(emptying(self._read), self.table.blocks, self._total()):
                labels = self._labels(block) if self._expected.needs_labels else repeat([])
                yield block, self._texts(block), labels

    def _total(self) -> Iterator[Block]:
        """A would-be total is data after all if it has a text and a label like the rest."""
        if (block := self.table.total) is None:
            return
        cells = [block.column(name)[0].strip() for name in self.layout.label_columns]
        is_flags = len(cells) > 1 and None not in map(flag_value, cells)
        is_known = all(cell in self._values or cell in self._expected.labels for cell in cells)
        if self._texts(block)[0] and (is_flags or is_known):
            yield block
        else:
            place = f"{self.table.unit} {block.places[0]}"
            warnings.warn(f"{self.name}, {place} is skipped as a total", stacklevel=2)

    def _fault(self, block: Block, row: int, problem: str) -> RowError:
        return RowError(block.places[row], problem, self.table.unit)

    def _texts(self, block: Block) -> list[str]:
        parts = []
        for name in self.layout.text_columns:
            cells = block.column(name)
            if not set(map(type, cells)) <= {str}:
                for row, cell in enumerate(cells):
                    if isinstance(cell, list | dict):
                        raise self._fault(block, row, "the text is not a string")
                    if cell is ABSENT and all(
                        block.column(n)[row] is ABSENT for n in self.layout.text_columns
                    ):
                        raise self._fault(block, row, f"the field {name!r} is missing")
                cells = cell_texts(cells)
            parts.append(cells)
        texts = parts[0] if len(parts) == 1 else map(" ".join, zip(*parts, strict=True))
        return list(map(str.strip, texts))

    def _labels(self, block: Block) -> Sequence[Labelling]:
        names = self.layout.label_columns
        if len(names) > 1:
            return self._flagged(block, names)
        values = block.column(names[0])
        labels: list[Labelling] = []
        try:
            labels.extend(map(self._coding.__getitem__, cell_texts(values)))
        except ValueError as error:
            is_absent = values[len(labels)] is ABSENT
            problem = f"the field {names[0]!r} is missing" if is_absent else str(error)
            raise self._fault(block, len(labels), problem) from None
        if self.table.format == "fasttext" and not self.layout.several and [] in labels:
            raise self._fault(block, labels.index([]), f"no {LABEL_PREFIX} label")
        return labels

    def _flagged(self, block: Block, names: list[str]) -> list[Labelling]:
        rows = list(zip(*(cell_texts(block.column(name)) for name in names), strict=True))
        labels: dict[tuple[str, ...], Labelling] = {}
        for cells in dict.fromkeys(rows):
            flags = list(map(flag_value, cells))
            if None in flags:
                problem = f"expected 0 or 1, found {cells[flags.index(None)]!r}"
                raise self._fault(block, rows.index(cells), problem)
            labels[cells] = [compose(name) for name, on in zip(names, flags, strict=True) if on]
        return [labels[cells] for cells in rows]
