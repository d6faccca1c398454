"""Label cells: one label, several joined or listed, a score for each class, or one-hot flags."""

import ast
import json
import re
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any

from fastcnn.datafiles.columns import flag_value
from fastcnn.datafiles.layout import LABEL_PREFIX
from fastcnn.datafiles.table import cell_text
from fastcnn.text.composition import compose

Labelling = str | list[str]  # a list in a multi-label file
SEPARATORS = ",|;，、#"
_BARE_LIST = re.compile(r"\[.*(,|\d\.? \d)")
_JOINED_FLAGS = re.compile("[01]([, ][01])+")


def _structure(cell: str) -> Any:
    """The list or object that a cell spells in JSON or Python; otherwise None."""
    if cell[:1] + cell[-1:] not in ("[]", "{}", "()"):
        return None
    # Python's spelling is JSON's but for the quotes, unless a label has one. JSON is much faster.
    as_json = cell if '"' in cell or "\\" in cell else cell.replace("'", '"')
    for parse, text in ((json.loads, as_json), (ast.literal_eval, cell.replace("' '", "', '"))):
        try:
            value = parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(value, dict) and isinstance(value.get("choices"), list):  # Label Studio's
            return value["choices"]
        if isinstance(value, list | dict | tuple | set):
            return value if isinstance(value, list | dict) else sorted(value, key=str)
    return None


def _bare_list(cell: str) -> list[str] | None:
    """A list without quotes, as NumPy and string formatting write it: [a, b], [0 1 1] or 0,1,1."""
    if _JOINED_FLAGS.fullmatch(cell):
        return re.findall("[01]", cell)
    if not (inner := re.fullmatch(r"""\[([^][{}'"]*)\]""", cell)):
        return None
    is_numbers = re.fullmatch(r"[\d.\s]+", inner[1])
    return [part.rstrip(".") for part in inner[1].split()] if is_numbers else inner[1].split(",")


def find_separator(values: Collection[str]) -> str | None:
    """A character that joins labels, as their parts show by being labels elsewhere too."""
    for separator in SEPARATORS:
        joined = [value.split(separator) for value in values if separator in value]
        parts = {part.strip() for value in joined for part in value}
        new = parts.difference(values)
        if separator == "#":  # as doccano has it; but it is also part of names such as C#
            is_separator = not new
        else:
            is_tight = not any(part.startswith(" ") for value in joined for part in value)
            are_labels = all(map(str.isdigit, parts)) or not any(map(new.issuperset, joined))
            is_separator = len(new) <= len(joined) or (is_tight and are_labels)
        if joined and is_separator:
            return separator
    return None


def _may_be_decimals(values: Collection[str]) -> bool:
    return all(re.fullmatch(r"\d+(,[05])?", value) for value in values)


def _is_flag_list(value: Any) -> bool:
    return (
        isinstance(value, list)
        and len(value) > 1
        and all(cell_text(item) in ("0", "1", "0.0", "1.0", "true", "false") for item in value)
    )


def _names(value: Any, one_hot: bool) -> list[str]:
    if isinstance(value, dict):  # spaCy's cats
        flags = {name: flag_value(score) for name, score in value.items()}
        if None in flags.values():
            raise ValueError("an object of labels must give each one 0 or 1")
        value = [name for name, on in flags.items() if on]
    elif one_hot:
        if not _is_flag_list(value):
            raise ValueError("expected a list with 0 or 1 for each class, like the other rows'")
        value = [place for place, flag in enumerate(value) if flag_value(flag)]
    if any(isinstance(item, list | dict) for item in value):
        raise ValueError("a label must be a string or a number")
    return [label for item in value if (label := compose(cell_text(item).strip()))]


class Coding(dict[str, Labelling]):
    """From a column's cells to their labels. Each distinct cell is parsed once.

    Args:
        values: the column's distinct values, which decide what is not given.
        separator: what joins labels; "none" for nothing; None to find out.
        one_hot: whether a list holds a flag for each class; None to find out.
    """

    def __init__(self, values: Iterable[str], separator: str | None, one_hot: bool | None) -> None:
        self._parsed = {value: _structure(value) for value in values}
        unparsed = [value for value, found in self._parsed.items() if found is None]
        are_flags = (
            all(map(_JOINED_FLAGS.fullmatch, unparsed)) and len(set(map(len, unparsed))) == 1
        )
        self._are_bare = (are_flags and (separator is None or one_hot)) or any(
            map(_BARE_LIST.match, unparsed)
        )
        if self._are_bare:
            self._parsed |= {value: _bare_list(value) for value in unparsed}
        structures = [found for found in self._parsed.values() if found is not None]
        if separator is None and not structures:
            separator = find_separator(self._parsed)
            if separator == "," and _may_be_decimals(self._parsed):
                options = "--label-separator none, or --label-separator ,"
                raise ValueError(f"is a label such as 4,5 one number or two labels? Pass {options}")
        self.separator = None if separator == "none" else separator
        if one_hot is None:  # as names, equally long lists of 0 and 1 would repeat or all be alike
            one_hot = all(map(_is_flag_list, structures)) and len(set(map(len, structures))) == 1
        self.one_hot, self._has_structures = one_hot, bool(structures)
        # Flags or scores that always pick one class are single labels.
        self._picks_one = all(map(self._has_one_pick, structures))

    def _has_one_pick(self, value: Any) -> bool:
        if not (self.one_hot or isinstance(value, dict)):
            return False
        flags = value.values() if isinstance(value, dict) else value
        return sum(bool(flag_value(flag)) for flag in flags) == 1

    @cached_property
    def has_lists(self) -> bool:
        return any(self._parsed.values()) and not self._picks_one

    def __missing__(self, cell: str) -> Labelling:
        value = cell.strip()
        found = self._parsed[value] if value in self._parsed else _structure(value)
        if found is None and self._are_bare:
            found = _bare_list(value)
        labelling: Labelling
        if found is not None:
            names = _names(found, self.one_hot)
            labelling = names[0] if self._picks_one and len(names) == 1 else names
        elif self._has_structures and value.startswith(("[", "{")):
            raise ValueError(f"{value!r:.60} is not a whole list or object of labels")
        elif self.separator:
            labelling = _names(value.split(self.separator), False)
        elif not (labelling := compose(value).removeprefix(LABEL_PREFIX)):
            raise ValueError("the label is missing")
        if len(self) < 1 << 18:  # a streamed file may have any number of them
            self[cell] = labelling
        return labelling
