"""The cells of an output table: text that no spreadsheet runs, and columns kept from the input."""

import argparse
import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any

from fastcnn.cli import output
from fastcnn.datafiles.columns import is_number
from fastcnn.datafiles.table import ABSENT, cell_text

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def add_keep_arguments(parser: argparse.ArgumentParser) -> None:
    what = "copy this column of a data file to the output; repeatable"
    parser.add_argument("--keep", action="append", default=[], metavar="COLUMN", help=what)
    parser.add_argument("--keep-all", action="store_true", help="copy every column")


def spreadsheet_text(value: object) -> str:
    """`value`, after an apostrophe if a spreadsheet would run it as a formula."""
    text = str(value)
    is_formula = text.startswith(_FORMULA_STARTS) or text.lstrip().startswith(_FORMULA_STARTS)
    return f"'{text}" if is_formula and not is_number(text) else text


def safe_cells(texts: list[str]) -> list[str]:
    """A column, made safe for a spreadsheet. Most need nothing, which two quick looks show."""
    whole, starts = "".join(texts), {text[:1] for text in texts}
    may_be_formula = any(start in _FORMULA_STARTS or start.isspace() for start in starts)
    if not (may_be_formula or "\r" in whole or "\0" in whole):
        return texts
    return [spreadsheet_text(text).replace("\r", " ").replace("\0", " ") for text in texts]


def joined(values: list[Any]) -> str:
    return "|".join(map(str, values))


def csv_text(rows: Iterable[Iterable[Any]], delimiter: str = ",") -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


def kept_value(value: Any) -> Any:
    return None if value is ABSENT or value != value else value


def kept_text(value: Any) -> str:
    return output.json_line(value) if isinstance(value, list | dict) else cell_text(value)


def kept_names(names: Sequence[str], results: Sequence[str]) -> list[str]:
    """A kept column that is named like a result, as the true label may be, gets a prefix."""
    renamed = []
    for name in names:
        if name in results:
            while name in results or name in names:
                name = f"input_{name}"
        renamed.append(name)
    return renamed
