"""Working out which of a file's columns hold the text and the labels."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any

from fastcnn.text.layout import ReadOptions
from fastcnn.text.lexicon import UNSPACED

LABEL_NAMES = frozenset(
    {"label", "labels", "class", "classes", "category", "categories", "target", "tag", "tags"}
    | {"topic", "intent", "sentiment", "y", "标签", "类别", "分类"}
)
TEXT_NAMES = frozenset(
    {"text", "texts", "content", "sentence", "title", "headline", "body", "description", "review"}
    | {"comment", "message", "question", "abstract", "article", "document", "tweet", "query"}
    | {"subject", "文本", "内容", "标题", "正文", "评论", "句子"}
)
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_LETTER = re.compile(r"[^\W\d]")
_PROSE = re.compile(rf"[^\W\d]\W? +\S|{UNSPACED.pattern}")


def plain_name(name: str) -> str:
    return name.strip().lstrip("#").strip().casefold()


def is_number(value: str) -> bool:
    return bool(_NUMBER.fullmatch(value))


class Column:
    """A sample of one column's values."""

    def __init__(self, name: str, cells: Sequence[Any]) -> None:
        self.name = name
        self.rows = len(cells)
        self.has_lists = any(isinstance(cell, list) for cell in cells)
        nested = (cell if isinstance(cell, list) else [cell] for cell in cells)
        self.cells = [",".join(str(part) for part in cell if part is not None) for cell in nested]
        self.counts = Counter(value for cell in self.cells if (value := cell.strip()))
        self.filled = self.counts.total()

    def share(self, test: Callable[[str], object]) -> float:
        return sum(n for value, n in self.counts.items() if test(value)) / max(self.filled, 1)

    @cached_property
    def is_numeric(self) -> bool:
        return self.share(is_number) > 0.95

    @property
    def is_flag(self) -> bool:
        # Not all: a stray value must be reported at its line, rather than lose the column.
        return self.share(lambda value: flag_value(value) is not None) >= 0.9

    @property
    def mean_length(self) -> float:
        return sum(len(value) * n for value, n in self.counts.items()) / max(self.filled, 1)

    def separator(self) -> str | None:
        """A character that joins labels here: splitting at it leaves no more distinct labels."""
        for separator in ",|;，、":
            parts = [part.strip() for value in self.counts for part in value.split(separator)]
            if len(set(parts)) <= len(self.counts) < len(parts) and not self.has_lists:
                return separator
        return None


def flag_value(cell: Any) -> bool | None:
    value = str(cell).strip().lower()
    try:
        return {0.0: False, 1.0: True}.get(float(value))
    except ValueError:
        return {"": False, "false": False, "no": False, "true": True, "yes": True}.get(value)


def _selected(columns: Sequence[Column], wanted: Sequence[str], option: str) -> list[Column]:
    by_name = {str(place): column for place, column in enumerate(columns, 1)}
    by_name |= {plain_name(column.name): column for column in columns}
    for name in wanted:
        if plain_name(name) not in by_name:
            found = ", ".join(column.name for column in columns)
            raise ValueError(f"{option}: there is no column {name!r}; the columns are {found}")
    return [by_name[plain_name(name)] for name in wanted]


def _ambiguous(what: str, option: str, columns: Sequence[Column]) -> ValueError:
    among = f" among columns {', '.join(column.name for column in columns)}" if columns else ""
    return ValueError(f"cannot tell which column holds the {what}{among}; pass {option}")


def _without_id_twin(columns: list[Column]) -> list[Column]:
    """Of an id column and a name column that say the same, the names."""
    if len(columns) == 2 and columns[0].is_numeric != columns[1].is_numeric:
        pairs = set(zip(columns[0].cells, columns[1].cells, strict=True))
        if len(pairs) == len(columns[0].counts) == len(columns[1].counts):
            return [column for column in columns if not column.is_numeric]
    return columns


def _known_label_columns(columns: Sequence[Column], known: Collection[str]) -> list[Column]:
    """The columns that hold, or are named after, labels that a model already has."""
    flags = [column for column in columns if column.name in known and column.is_flag]
    if len(flags) > 1:
        return flags

    def is_known(value: str) -> bool:
        return value in known or any(part.strip() in known for part in re.split("[,|;]", value))

    found = [column for column in columns if column.share(is_known) >= 0.5]
    named = [column for column in found if plain_name(column.name) in LABEL_NAMES]
    found = _without_id_twin(named or found)
    if len(found) > 1:
        raise _ambiguous("label", "--label-column", found)
    return found


def _label_columns(columns: list[Column], has_names: bool) -> list[Column]:
    named = [column for column in columns if plain_name(column.name) in LABEL_NAMES]
    flags = [column for column in columns if column.is_flag]
    if len(flags) > 1 and has_names and not named:
        return flags
    unnamed = [column for column in columns if plain_name(column.name) not in TEXT_NAMES]
    found = named or [
        column
        for column in unnamed
        if column.filled * 2 >= column.rows and len(column.counts) * 2 <= column.filled
    ]
    if len(found) != 1 and len(unnamed) == 1:
        found = unnamed
    elif len(found) != 1 and len(columns) == 2 and not named:
        # Too few rows, or too many repeats, to go by repetition alone.
        label, text = sorted(columns, key=lambda column: (len(column.counts), column.mean_length))
        clearly = label.is_numeric or label.mean_length * 1.5 < text.mean_length
        found = [label] if clearly and not text.is_numeric else found
    found = _without_id_twin(found)
    found = [column for column in found if len(column.counts) > 1] or found
    if len(found) != 1:
        raise _ambiguous("label", "--label-column", found or columns)
    return found


def _text_columns(columns: list[Column]) -> list[Column]:
    named = [column for column in columns if plain_name(column.name) in TEXT_NAMES]
    if named:
        return named
    wordy = [column for column in columns if column.share(_LETTER.search) >= 0.5]
    varied = [column for column in wordy if len(column.counts) * 2 > column.filled] or wordy
    prose = [column for column in varied if column.share(_PROSE.search) >= 0.5]
    if prose or len(varied) == 1:
        return prose or varied
    raise _ambiguous("text", "--text-column", varied or columns)


def choose_columns(
    columns: list[Column],
    options: ReadOptions,
    has_names: bool,
    known: Collection[str],
    needs_labels: bool,
) -> tuple[list[Column], list[Column]]:
    """The text columns and the label columns."""
    texts = _selected(columns, options.text_columns, "--text-column")
    labels = _selected(columns, options.label_columns, "--label-column")
    if any(column in texts for column in labels):
        raise ValueError("--text-column and --label-column name the same column")
    free = [
        column
        for column in columns
        if column not in texts and (column.filled or plain_name(column.name) in TEXT_NAMES)
    ]
    if not labels and known and (needs_labels or (not texts and len(free) > 1)):
        labels = _known_label_columns(free, known)
    if not labels and needs_labels:
        if len(free) + len(texts) < 2:
            raise ValueError("only one column has values, not a text and a label; see --delimiter")
        labels = _label_columns(free, has_names)
    return texts or _text_columns([column for column in free if column not in labels]), labels
