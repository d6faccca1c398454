"""Splitting lines into fields, for each text format."""

import csv
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from fastcnn.datafiles.layout import LABEL_PREFIX
from fastcnn.datafiles.lines import MAX_LINE
from fastcnn.datafiles.table import Record, RowError

Line = tuple[int, str]  # with its number

_FASTTEXT_LABEL = re.compile(rf"(?:^|\s){LABEL_PREFIX}(\S+)")
_QUOTED = re.compile(r'"([^"]*(?:""[^"]*)*)"')
_UNCLOSED_QUOTE = re.compile(r'(?:^|\t)"[^"]*(?:""[^"]*)*$')
_MAX_QUOTED_LINES = 1000
_JSON = json.JSONDecoder(strict=False)
NO_QUOTES = "if quotes are plain characters in this file, pass --no-quotes"


def parse_json(text: str, first_line: int) -> Any:
    try:
        return _JSON.decode(text)
    except (ValueError, RecursionError) as error:
        line, problem = getattr(error, "lineno", 1), getattr(error, "msg", error)
        raise RowError(first_line + line - 1, f"not valid JSON ({problem})") from None


def json_records(lines: Iterable[Line]) -> Iterator[Record]:
    for number, line in lines:
        if line and not line.isspace():
            if not isinstance(fields := parse_json(line, number), dict):
                raise RowError(number, "not a JSON object")
            yield number, fields


def fasttext_records(lines: Iterable[Line]) -> Iterator[Record]:
    """A row's label, or a list if it has several or none; and its text."""
    for number, line in lines:
        if line.strip():
            parts = _FASTTEXT_LABEL.split(line)
            labels = [label.rstrip(",") for label in parts[1::2]]
            text = "".join(parts[::2]).strip().removeprefix(", ")
            yield number, (labels[0] if len(labels) == 1 else labels, text)


def space_records(lines: Iterable[Line], label_last: bool) -> Iterator[Record]:
    for number, line in lines:
        if label_last and (fields := line.rsplit(maxsplit=1)):
            yield number, ["", *fields][-2:]
        elif fields := line.split(maxsplit=1):
            yield number, [*fields, ""][:2]


def delimited_records(
    lines: Iterable[Line], delimiter: str, width: int, quotes: bool | None, strict: bool = True
) -> Iterator[Record]:
    """Rows that should have `width` fields."""
    if quotes is False or len(delimiter) > 1:
        return ((number, line.split(delimiter)) for number, line in lines)
    if delimiter == "\t" and not quotes:
        return _tab_records(lines, width)
    return _csv_records(lines, delimiter, strict, skip_spaces=width != 1)


def _csv_records(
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
        raise RowError(numbers[0], f"unbalanced quotes ({error}); {NO_QUOTES}") from None


def _unquoted(field: str) -> str:
    match = _QUOTED.fullmatch(field)
    return match[1].replace('""', '"') if match else field


def _tab_records(lines: Iterable[Line], width: int) -> Iterator[Record]:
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
                    rows = list(_csv_records(enumerate([line, *more]), "\t"))
                except RowError:
                    rows = []
                if len(rows) == 1 and len(rows[0][1]) == width:
                    fields = rows[0][1]
                    for _ in more:
                        ahead.popleft()
        yield number, fields
