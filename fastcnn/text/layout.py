"""A data file's layout: what the user says of it, its format, and how it was read."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fastcnn.text.records import LABEL_PREFIX, RowError, csv_records

FORMATS = ("table", "jsonl", "fasttext", "space")
DELIMITERS = "\t;|,"  # those that are detected, rarest in prose first


@dataclass(frozen=True)
class ReadOptions:
    """What the user says about a file. Whatever is left out is detected.

    A column is a header name or a position counted from 1. `label_separator` "none" keeps a
    label such as "a,b" whole.
    """

    encoding: str | None = None
    format: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    text_columns: Sequence[str] = ()
    label_columns: Sequence[str] = ()
    label_separator: str | None = None


@dataclass(frozen=True)
class Layout:
    """How a file was read. Several label columns are one 0/1 column for each label."""

    format: str
    delimiter: str | None
    columns: list[str]  # names, or positions from 1 where there is no header
    text_columns: list[str]
    label_columns: list[str]
    label_separator: str | None

    def __str__(self) -> str:
        names = {
            "jsonl": "JSON Lines",
            "fasttext": f"fastText's {LABEL_PREFIX} format",
            "space": "label SPACE text",
            "table": f"separated by {self.delimiter!r}",
        }
        parts = [names[self.format]]
        if self.format in ("table", "jsonl"):
            parts.append(f"text in column {' + '.join(self.text_columns)}")
            if len(self.label_columns) > 1:
                parts.append(f"labels in {len(self.label_columns)} columns of 0/1")
            elif self.label_columns:
                parts.append(f"label in column {self.label_columns[0]}")
        if self.label_separator:
            parts.append(f"labels split at {self.label_separator!r}")
        return ", ".join(parts)


def usual_width(lines: Sequence[str], delimiter: str) -> tuple[int, float]:
    """The commonest number of fields in a row, and the share of rows that have it."""
    if delimiter == "\t":
        widths = [line.count("\t") + 1 for line in lines if line.strip()]
    else:
        try:
            rows = csv_records(enumerate(lines), delimiter, strict=False)
            widths = [len(fields) for _, fields in rows if "".join(fields).strip()]
        except RowError:
            widths = []
    # Lines without the delimiter (titles, the inside of a quoted text) count against the share.
    counts = Counter(width for width in widths if width > 1)
    width, count = counts.most_common(1)[0] if counts else (1, 0)
    return width, count / max(len(widths), 1)


def detect_format(
    lines: Sequence[str], suffix: str, known: Collection[str]
) -> tuple[str, str | None] | None:
    """The format and delimiter of a file that starts with `lines`, or None if it has none."""
    filled = [line.strip() for line in lines if line.strip()]

    def most(count: int) -> bool:
        return count * 2 > len(filled)

    if re.match(r"\[\s*\{\s*\"", "".join(filled[:3])):
        raise ValueError("this is one JSON array; write one object on each line (JSON Lines)")
    if suffix in (".json", ".jsonl", ".ndjson") or most(sum(line[:1] == "{" for line in filled)):
        return "jsonl", None
    if most(sum(LABEL_PREFIX in line for line in filled)):
        return "fasttext", None

    is_table = suffix in (".csv", ".tsv")
    # The rarer a character is in prose, the less evidence it needs, and it wins a tie.
    shares = {delimiter: usual_width(lines, delimiter)[1] for delimiter in DELIMITERS}
    delimiter = "\t" if shares["\t"] >= 0.5 else max(shares, key=shares.__getitem__)
    share = shares[delimiter]
    if share >= (0.3 if is_table else 0.5 if delimiter == "\t" else 0.9) and (
        is_table or delimiter == "\t" or len(filled) >= 20
    ):
        return "table", delimiter

    starts = Counter(line.split()[0] for line in filled)
    labelled = sum(
        count
        for word, count in starts.items()
        if word in known
        or (not known and (count > 1 or word.isdigit()) and not re.search("[,;|]", word))
    )
    if labelled >= 0.9 * len(filled) - (len(filled) > 4) * 2 and most(labelled):
        return "space", None
    if share >= 0.5:
        return "table", delimiter
    return ("table", "\t" if suffix == ".tsv" else ",") if is_table else None
