"""A file of rows for a person to look over: CSV that Excel opens, a workbook, or JSON Lines."""

import argparse
import contextlib
import io
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from fastcnn.cli import cells, output
from fastcnn.datafiles.folders import would_be_read
from fastcnn.datafiles.lines import STDIN, StrPath
from fastcnn.datafiles.table import Place
from fastcnn.packages import require
from fastcnn.runtime.mistakes import Mistake
from fastcnn.runtime.writing import write_atomically

_DELIMITERS = {".csv": ",", ".tsv": "\t", ".txt": "\t"}
_SUFFIXES = (*_DELIMITERS, ".xlsx", ".jsonl")
# Excel's limits are 1,048,576 rows, and 32,767 characters in a cell with an emoji counting twice.
_SHEET_ROWS, _CELL_CHARACTERS = 1_000_000, 16_000
_NOT_IN_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_WIDTHS = {"file": 20, "text": 80, "phrases": 40}  # of a workbook's columns, in characters


class Entry(NamedTuple):
    place: Place
    kept: Sequence[Any]
    fields: dict[str, Any]  # by column; any may be missing


def add_arguments(parser: argparse.ArgumentParser, option: str, what: str) -> None:
    what = f"write {what} to a .csv, .tsv, .xlsx or .jsonl file"
    parser.add_argument(option, type=Path, metavar="FILE", help=what)
    parser.add_argument("--overwrite", action="store_true", help="replace that file if it exists")
    cells.add_keep_arguments(parser)


def check_options(arguments: argparse.Namespace, option: str, path: Path | None) -> None:
    if path is None and (arguments.keep or arguments.keep_all or arguments.overwrite):
        raise ValueError(f"--keep and --overwrite are for the file of rows; pass {option} too")


def result_names(is_multi: bool) -> list[str]:
    disputed = ["disputed"] * is_multi
    return ["text", "label", "predicted", *disputed, "probability", "label_probability", "phrases"]


def fields(mistake: Mistake) -> dict[str, Any]:
    return {
        **{name: getattr(mistake, name) for name in ("text", "label", "predicted", "disputed")},
        "probability": round(mistake.probability, 6),
        "label_probability": round(mistake.label_probability, 6),
        "phrases": [phrase.text for phrase in mistake.phrases],
    }


class Listing:
    """Made before the work, so that a file that cannot or must not be written fails at once."""

    def __init__(
        self, path: Path, arguments: argparse.Namespace, inputs: Iterable[StrPath]
    ) -> None:
        self._path, self._suffix = path.resolve(), path.suffix.lower()
        named = (v for v in vars(arguments).values() if isinstance(v, str))  # word lists and such
        if any(_is_same_file(path, other) for other in chain(inputs, named)):
            raise ValueError(f"{path} is one of the inputs; name another file")
        if self._suffix not in _SUFFIXES or (path.exists() and not path.is_file()):
            raise ValueError(
                f"{path} must be a file whose name ends in .csv, .tsv, .xlsx or .jsonl"
            )
        if path.exists() and not arguments.overwrite:
            raise ValueError(f"{path} exists; pass --overwrite to replace it")
        if Path(arguments.data).is_dir() and would_be_read(path, Path(arguments.data)):
            raise ValueError(f"{path} could be taken for data; put it outside {arguments.data}")
        if self._suffix == ".xlsx":
            require("openpyxl", "writing a workbook")
        try:
            tempfile.TemporaryFile(dir=self._path.parent).close()
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path.parent)) from None

    def write(
        self, entries: Iterable[Entry], first: list[str], kept: Sequence[str], last: list[str]
    ) -> None:
        """The columns are the fields named `first`, the place, those `kept`, and the `last`."""
        kept = cells.kept_names(kept, [*first, *Place._fields, *last])
        names = [*first, *Place._fields, *kept, *last]
        is_json = self._suffix == ".jsonl"

        def row(entry: Entry) -> list[Any]:
            copied = map(cells.kept_value if is_json else cells.kept_text, entry.kept)
            get = entry.fields.get
            return [*map(get, first), *entry.place, *copied, *map(get, last)]

        rows = map(row, entries)
        if is_json:
            text = "".join(f"{output.json_line(dict(zip(names, r, strict=True)))}\n" for r in rows)
        elif self._suffix == ".xlsx":
            return write_atomically(self._path, _workbook(names, rows))
        else:
            safe = (
                cells.safe_cells(["" if cell is None else str(cell) for cell in map(_flat, row)])
                for row in chain([names], rows)
            )
            # Without the byte-order mark, Excel reads UTF-8 as the system's own encoding.
            text = "\ufeff" + cells.csv_text(safe, _DELIMITERS[self._suffix])
        write_atomically(self._path, text.encode(errors="backslashreplace"))


def _is_same_file(path: Path, other: StrPath) -> bool:
    with contextlib.suppress(OSError, ValueError):
        status = os.fstat(sys.stdin.fileno()) if other == STDIN else os.stat(other)
        return os.path.samestat(path.stat(), status)
    return False


def _flat(value: Any) -> Any:
    """What fits in one cell."""
    value = cells.joined(value) if isinstance(value, list) else value
    if isinstance(value, str) and len(value) > _CELL_CHARACTERS:
        return f"{value[:_CELL_CHARACTERS]}..."
    return value


def _workbook(names: list[str], rows: Iterator[list[Any]]) -> bytes:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.utils import get_column_letter

    book = Workbook(write_only=True)

    def add(sheet: Any, row: list[Any]) -> None:
        values = list(map(_flat, row))
        for column, value in enumerate(values):
            if isinstance(value, str):
                values[column] = WriteOnlyCell(sheet, _NOT_IN_XML.sub(" ", value))
                values[column].data_type = "s"  # even if it starts with =
        sheet.append(values)

    def new_sheet() -> Any:
        sheet = book.create_sheet()
        sheet.freeze_panes = "A2"
        for column, name in enumerate(names, 1):
            width = _WIDTHS.get(name, 6 if name in Place._fields else 16)
            sheet.column_dimensions[get_column_letter(column)].width = width + 2
        add(sheet, names)
        return sheet

    sheet = new_sheet()
    for count, row in enumerate(rows):
        sheet = new_sheet() if count and count % _SHEET_ROWS == 0 else sheet
        add(sheet, row)
    book.save(data := io.BytesIO())
    return data.getvalue()
