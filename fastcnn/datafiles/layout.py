"""What the user says of a data file, what a model knows beforehand, and what was read."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

LABEL_PREFIX = "__label__"
# Those that --format takes. Workbooks and Parquet files are known by their names.
FORMATS = ("table", "json", "jsonl", "fasttext", "space", "classes")
_DESCRIPTIONS = {
    "json": "JSON",
    "jsonl": "JSON Lines",
    "fasttext": f"fastText's {LABEL_PREFIX} format",
    "space": "label SPACE text",
    "classes": "a folder or file for each class",
    "sheet": "a workbook",
    "parquet": "Parquet",
}
FIXED_FORMATS = ("fasttext", "space", "classes")  # which themselves say what is the label


@dataclass(frozen=True)
class ReadOptions:
    """What the user says about a file. Whatever is left out is detected.

    A column is a header name or a position counted from 1. `label_separator` "none" keeps a
    label such as "a,b" whole. With `traces`, the table notes what its `locate` needs.
    """

    encoding: str | None = None
    format: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    text_columns: Sequence[str] = ()
    label_columns: Sequence[str] = ()
    label_separator: str | None = None
    quotes: bool | None = None
    sheet: str | None = None
    traces: bool = False


@dataclass(frozen=True)
class Layout:
    """How a file was read. Several label columns are one 0/1 column for each label."""

    format: str
    delimiter: str | None
    columns: list[str]  # names, or positions from 1 where there is no header
    text_columns: list[str]
    label_columns: list[str]
    label_separator: str | None
    main_column: str | None = None  # the longest of the text columns; None if not recorded
    one_hot: bool = False  # a label cell lists a 0 or 1 for each class
    several: bool = False  # some text has several labels
    quotes: bool | None = None  # as in ReadOptions

    @property
    def has_names(self) -> bool:
        return not all(map(str.isdigit, self.columns))

    def __str__(self) -> str:
        parts = [_DESCRIPTIONS.get(self.format) or f"separated by {self.delimiter!r}"]
        if self.format not in FIXED_FORMATS:
            parts.append(f"text in column {' + '.join(self.text_columns)}")
            if len(self.label_columns) > 1:
                parts.append(f"labels in {len(self.label_columns)} columns of 0/1")
            elif self.label_columns:
                parts.append(f"label in column {self.label_columns[0]}")
        if self.label_separator:
            parts.append(f"labels split at {self.label_separator!r}")
        return ", ".join(parts)


class Expected(NamedTuple):
    """What is known before a file is opened. For a training file, nothing is."""

    labels: Collection[str] = ()  # the model's
    layout: Layout | None = None  # of the model's training file
    needs_labels: bool = True


class Row(NamedTuple):
    line: int
    text: str
    label: str | list[str]  # empty if the file is read without labels

    @property
    def labels(self) -> list[str]:
        return [self.label] if isinstance(self.label, str) else self.label
