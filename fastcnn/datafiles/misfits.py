"""Rows that parse but are not data, which shows only once the label column is known.

All but the first function give the first such row's index and what is wrong with it, or None.
"""

from collections import Counter
from collections.abc import Sequence

from fastcnn.datafiles.columns import Column
from fastcnn.datafiles.names import Name
from fastcnn.datafiles.records import NO_QUOTES

HEADER_OR_DATA = "a header or data? Pass --header or --no-header"
LATE_HEADER = "a header below rows of data; move it to the top"


def is_header_a_row(columns: Sequence[Column], label: Column, labels: Counter[str]) -> bool:
    """A first row such as hello,greet passes for a header until greet turns up again."""
    names = [column.named for column in columns]
    return label.name in labels and not any(name.is_usual or name.body_rank for name in names)


def stray_header(label: Column, text: Column, labels: Counter[str]) -> tuple[int, str] | None:
    """Shuffling a file's lines moves its header among the rows."""
    for value, count in labels.items():
        if count == 1 and len(value) < 30 and Name(value).label_rank > 1:
            row = list(map(str.strip, label.cells)).index(value)
            name = Name(text.cells[row])
            if len(name.words) <= 2 and (name.body_rank or name.is_title):
                return row, LATE_HEADER
    return None


def swallowed_rows(
    columns: list[Column],
    label: Column,
    texts: Sequence[Column],
    delimiter: str,
    labels: Counter[str],
) -> tuple[int, str] | None:
    """In a file that quotes nothing, two stray quotes make one cell of the rows between them."""
    at = columns.index(label)
    broken = {row for text in texts for row, cell in enumerate(text.cells) if "\n" in cell}
    for row in sorted(broken):
        joined = delimiter.join(column.cells[row] for column in columns)
        lines = [line.split(delimiter) for line in joined.split("\n")]
        if all(len(line) == len(columns) and line[at].strip() in labels for line in lines):
            return row, f"a quoted text holds what look like rows; {NO_QUOTES}, or else --quotes"
    return None


def rejected_rows(columns: Sequence[Column]) -> tuple[int, str] | None:
    """Prodigy keeps a label on the rows for which an annotator turned it down."""
    for column in columns:
        if column.name == "answer" and column.tally().keys() <= {"accept", "reject", "ignore"}:
            for row, answer in enumerate(column.cells):
                if answer in ("reject", "ignore"):
                    return row, f"its answer is {answer!r}; keep only the rows that were accepted"
    return None
