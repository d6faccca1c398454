"""Splitting lines into fields, for each file format. Which field means what is in columns.py."""

import csv
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from fastcnn.text.files import MAX_LINE

Line = tuple[int, str]  # with its number
# A line number and its fields: a list of strings, or an object for JSON Lines and fastText.
Record = tuple[int, Any]

LABEL_PREFIX = "__label__"
_FASTTEXT_LABEL = re.compile(rf"(?:^|\s){LABEL_PREFIX}(\S+)")
_QUOTED = re.compile(r'"([^"]*(?:""[^"]*)*)"')
_UNCLOSED_QUOTE = re.compile(r'(?:^|\t)"[^"]*(?:""[^"]*)*$')
_MAX_QUOTED_LINES = 1000
# Numbers stay as written, like the labels of every other format. NaN is pandas's missing value.
_JSON = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False
)


class RowError(ValueError):
    """A fault in one row. The reader adds the file's name."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def json_records(lines: Iterable[Line]) -> Iterator[Record]:
    for number, line in lines:
        if not line.strip():
            continue
        try:
            fields = _JSON.decode(line)
        except (json.JSONDecodeError, RecursionError) as error:
            raise RowError(number, f"not valid JSON ({getattr(error, 'msg', error)})") from None
        if not isinstance(fields, dict):
            raise RowError(number, "not a JSON object")
        yield number, fields


def fasttext_records(lines: Iterable[Line]) -> Iterator[Record]:
    for number, line in lines:
        if line.strip():
            labels = [label.rstrip(",") for label in _FASTTEXT_LABEL.findall(line)]
            if not labels:
                raise RowError(number, f"no {LABEL_PREFIX} label")
            text = _FASTTEXT_LABEL.sub("", line).strip().removeprefix(", ")
            yield number, {"label": labels if len(labels) > 1 else labels[0], "text": text}


def space_records(lines: Iterable[Line]) -> Iterator[Record]:
    for number, line in lines:
        if fields := line.split(maxsplit=1):
            yield number, [*fields, ""][:2]


def csv_records(
    lines: Iterable[Line], delimiter: str, strict: bool = True, skip_spaces: bool = True
) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    numbers: list[int] = []

    def feed() -> Iterator[str]:
        for number, line in lines:
            numbers.append(number)
            yield line.replace("\r", " ").replace("\0", " ").rstrip(" ") + "\n"

    try:
        for fields in csv.reader(
            feed(), delimiter=delimiter, strict=strict, skipinitialspace=skip_spaces
        ):
            yield numbers[0], fields
            numbers.clear()
    except csv.Error as error:
        raise RowError(numbers[0], f"unbalanced quotes ({error})") from None


def _unquoted(field: str) -> str:
    match = _QUOTED.fullmatch(field)
    return match[1].replace('""', '"') if match else field


def tab_records(lines: Iterable[Line], width: int) -> Iterator[Record]:
    """Tab-separated rows of `width` fields, in which a quote is usually just a character.

    Quotes join lines or hide tabs, as spreadsheets write them, only where the lines would not
    be whole rows without that. So a stray quote can never swallow the rows after it.
    """
    source = iter(lines)
    ahead: deque[Line] = deque()

    def is_whole(line: str) -> bool:
        return line.count("\t") == width - 1

    def continuation(first: str) -> list[str]:
        """The lines up to the one that closes the quote left open in `first`."""
        for count in range(_MAX_QUOTED_LINES):
            if count == len(ahead):
                if (following := next(source, None)) is None:
                    break
                ahead.append(following)
            line = ahead[count][1]
            if is_whole(line) and (is_whole(first) or line.count('"') % 2 == 0):
                break
            if line.count('"') % 2:
                return [ahead[index][1] for index in range(count + 1)]
        return []

    while entry := (ahead.popleft() if ahead else next(source, None)):
        number, line = entry
        fields = line.split("\t")
        if '"' in line:
            fields = [_unquoted(field) for field in fields]
            more = continuation(line) if _UNCLOSED_QUOTE.search(line) else []
            if more or not is_whole(line):
                try:
                    rows = list(csv_records(enumerate([line, *more]), "\t"))
                except RowError:
                    rows = []
                if len(rows) == 1 and len(rows[0][1]) == width:
                    fields = rows[0][1]
                    for _ in more:
                        ahead.popleft()
        yield number, fields
