"""The source for text files: delimited tables, JSON, JSON Lines, fastText and label SPACE text."""

import re
from array import array
from bisect import bisect
from collections import Counter
from collections.abc import Collection, Iterator, MutableSequence, Sequence
from itertools import chain, dropwhile, islice
from typing import Any

from fastcnn.datafiles import records
from fastcnn.datafiles.columns import is_number
from fastcnn.datafiles.framing import MAX_TITLES, Framing
from fastcnn.datafiles.layout import LABEL_PREFIX, Expected, ReadOptions
from fastcnn.datafiles.lines import (
    MAX_LINE,
    StrPath,
    data_suffix,
    decoded,
    display_name,
    split_lines,
)
from fastcnn.datafiles.records import Line
from fastcnn.datafiles.table import (
    BLOCK_ROWS,
    NoLayout,
    Place,
    Record,
    RowError,
    Table,
    by_row,
    emptying,
    object_blocks,
    row_blocks,
)

TABLE_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
JSON_ARRAY = re.compile(r'\s*\[(\s*\{\s*|\s*\n\s*)"')
_FASTTEXT_WORD = re.compile(rf"(^|\s){LABEL_PREFIX}[^\s,;]+,?(\s|$)")  # rather than a table's cell
_DELIMITERS = "\t;|,"  # rarest in prose first
_MARKS = re.compile(r"[!#$%&*+:=@^_|~]{2,}")  # as in the delimiters _!_ and ||
_JSON_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|[][{}]')


def read_text_file(path: StrPath, options: ReadOptions, expected: Expected) -> Table:
    texts, first_texts, start = decoded(path, options.encoding), [], ""
    while (
        "\n" not in start.lstrip()[:-16]
        and len(start) < MAX_LINE
        and (text := next(texts, None)) is not None
    ):
        first_texts.append(text)
        start += text
    start, suffix = start.removeprefix("\ufeff"), data_suffix(path)
    if options.format == "json" or (options.format is None and _is_one_document(start, suffix)):
        return _document_table("".join([start, *texts]), options.traces)

    batches = split_lines(chain(emptying(first_texts), texts), display_name(path))
    lines = dropwhile(lambda line: not line[1].strip(), enumerate(chain.from_iterable(batches), 1))
    if not (head := list(islice(lines, BLOCK_ROWS))):
        raise NoLayout("the file is empty")
    format, delimiter = _format([line for _, line in head], suffix, options, expected)
    if delimiter is None:
        return _line_table(format, head, lines, options, expected.labels)

    framing, first = Framing(options, expected), head[0][1]
    width, share = _usual_width([line for _, line in head], delimiter, options.quotes)
    # Texts to label may be a lone column, in which some have an unquoted delimiter.
    if (
        not expected.needs_labels
        and delimiter != "\t"
        and (share < 0.3 or framing.is_name(first.strip('"')))
    ):
        width = 1
    rows = records.delimited_records(chain(emptying(head), lines), delimiter, width, options.quotes)
    table = Table("table", delimiter=delimiter)
    if options.traces:
        # Excel takes a first line such as sep=; for an instruction, and does not show it.
        no_rows = array("q", [1] if re.fullmatch('"?sep=."?', first) else [])
        rows = _noting_wrapped_lines(rows, no_rows)
        table.locate = lambda line: Place(line=line, row=line - bisect(no_rows, line))
    return framing.frame(table, rows, width)


def _noting_wrapped_lines(rows: Iterator[Record], noted: MutableSequence[int]) -> Iterator[Record]:
    """A cell with line breaks is several lines in an editor, but a spreadsheet counts one row."""
    for line, fields in rows:
        if breaks := "".join(fields).count("\n"):
            noted.extend(range(line + 1, line + 1 + breaks))
        yield line, fields


def _is_one_document(start: str, suffix: str) -> bool:
    """Whether JSON is one value for the whole file, rather than one on each line."""
    first, _, rest = start.strip().partition("\n")
    if suffix not in JSON_SUFFIXES:
        return bool(JSON_ARRAY.match(start))
    if first.startswith("[") or first.strip() == "{":
        return True
    return suffix == ".json" and first.startswith("{") and not rest


def _rows_in(document: dict[str, Any]) -> Any:
    """An object holds one array of rows, or whole columns, or is itself the only row."""
    parts = document.values()
    if all(isinstance(part, dict) for part in parts):  # as pandas writes by default
        keys = dict.fromkeys(chain.from_iterable(parts))
        return [{name: part.get(key) for name, part in document.items()} for key in keys]
    if arrays := [
        part for part in parts if isinstance(part, list) and part and type(part[0]) is dict
    ]:
        return arrays[0] if len(arrays) == 1 else None
    if all(isinstance(part, list) for part in parts) and len(set(map(len, parts))) == 1:
        return [dict(zip(document, row, strict=True)) for row in zip(*parts, strict=True)]
    return [document]


def _item_lines(text: str) -> list[int]:
    """The line on which each item of a JSON document's array of rows starts."""
    is_bare = re.match(r"\s*\[", text)
    outside, starts = ["["] if is_bare else ["{", "["], ("{", '"') if is_bare else ("{",)
    opened: list[str] = []
    lines, line, counted = [], 1, 0
    for token in _JSON_TOKEN.finditer(text):
        mark = text[start := token.start()]
        if opened == outside and mark in starts:
            line, counted = line + text.count("\n", counted, start), start
            lines.append(line)
        if mark in "[{":
            opened.append(mark)
        elif mark in "]}":
            opened.pop()
    return lines


def _document_table(text: str, traces: bool) -> Table:
    """From an array of objects or of texts."""
    document = records.parse_json(text, 1)
    if isinstance(document, dict):
        document = _rows_in(document)
    if not isinstance(document, list):
        raise ValueError("expected a JSON array with an object for each row")

    def objects() -> Iterator[tuple[int, dict[str, Any]]]:
        for place, item in enumerate(document, 1):
            if not isinstance(item, dict | str):
                raise RowError(place, "not a JSON object", "item")
            yield place, {"text": item} if isinstance(item, str) else item

    table = Table("json", object_blocks(objects()), unit="item", locate=by_row)
    # Rows that are stored column by column, or all on one line, have only their numbers.
    if traces and len(lines := _item_lines(text)) == len(document) and len(set(lines)) > 1:
        table.locate = lambda item: Place(line=lines[item - 1], row=item)
    return table


def _line_table(
    format: str,
    head: list[Line],
    rest: Iterator[Line],
    options: ReadOptions,
    known: Collection[str],
) -> Table:
    label_last = list(options.label_columns) == ["2"] or list(options.text_columns) == ["1"]
    table = Table(format, has_names=format != "space")
    if options.header:
        table.skipped = [head[0][0]]
    elif options.header is None and not (format == "space" and label_last):
        table.skipped = _title_lines(format, head, known)
    lines = chain((line for line in emptying(head) if line[0] not in table.skipped), rest)
    if format == "jsonl":
        table.blocks = object_blocks(records.json_records(lines))
    elif format == "fasttext":
        table.blocks = row_blocks(("label", "text"), records.fasttext_records(lines))
    else:
        table.blocks = row_blocks(("1", "2"), records.space_records(lines, label_last))
    return table


def _title_lines(format: str, head: Sequence[Line], known: Collection[str]) -> list[int]:
    """The numbers of the lines above the data, in a format other than a table."""
    head = [entry for entry in head if entry[1].strip()]
    starts = [line.split()[0] for _, line in head]
    if format == "fasttext" and any(line.count(LABEL_PREFIX) > 1 for _, line in head):
        return []  # among several labels to a text, a line may have none

    def is_data(index: int) -> bool:
        if format == "jsonl":
            return starts[index].startswith(("{", "["))
        if format == "fasttext":
            return LABEL_PREFIX in head[index][1]
        word = starts[index]
        if word in known or is_number(word) or starts.count(word) > 1:
            return True
        # A label seen once is a title only where labels otherwise repeat or are numbers.
        others = starts[MAX_TITLES:]
        if all(map(is_number, others or starts[index + 1 :][-1:] or [word])):
            return False
        return len(others) < 20 or any(others.count(other) == 1 for other in set(others))

    first = next(filter(is_data, range(min(len(head), MAX_TITLES + 1))), 0)
    return [number for number, _ in head[:first]]


def _usual_width(lines: Sequence[str], delimiter: str, quotes: bool | None) -> tuple[int, float]:
    """The commonest number of fields in a row, and the share of rows that have it."""
    if delimiter == "\t":
        quotes = bool(quotes)  # its rule for quotes needs the width, which is still unknown
    try:
        rows = records.delimited_records(enumerate(lines), delimiter, 0, quotes, strict=False)
        widths = [len(fields) for _, fields in rows if "".join(fields).strip()]
    except RowError:
        widths = []
    # Lines without the delimiter (titles, the inside of a quoted text) count against the share.
    counts = Counter(width for width in widths if width > 1)
    width, count = counts.most_common(1)[0] if counts else (1, 0)
    return width, count / max(len(widths), 1)


def _format(
    lines: list[str], suffix: str, options: ReadOptions, expected: Expected
) -> tuple[str, str | None]:
    """The format and delimiter of a file that starts with `lines`."""
    like = expected.layout
    if options.delimiter is not None:
        format = "space" if options.delimiter == " " else "table"
        if options.format not in (None, "table", format):
            raise ValueError(f"--format {options.format} takes no --delimiter")
        return format, None if format == "space" else options.delimiter
    if options.format not in (None, "table"):
        return str(options.format), None
    if like and like.delimiter and like.delimiter not in list(_DELIMITERS):
        width, share = _usual_width(lines, like.delimiter, options.quotes)
        if width > 1 and share >= 0.5:
            return "table", like.delimiter
    suffix = ".csv" if options.format else suffix
    if found := detect_format(lines, suffix, expected.labels, options.quotes):
        return found
    if like and like.format == "space" and expected.needs_labels:
        return "space", None
    if options.text_columns or options.header:
        return "table", ","
    raise NoLayout("found no labels beside the texts; pass --format or --delimiter")


def _long_delimiter(lines: Sequence[str]) -> str | None:
    """A symmetrical run of marks that every line has equally often."""
    for mark, _ in Counter(_MARKS.findall("\n".join(lines))).most_common(1):
        if mark == mark[::-1] and len(lines) >= 5 and _usual_width(lines, mark, False)[1] >= 0.95:
            return mark
    return None


def detect_format(
    lines: Sequence[str], suffix: str, known: Collection[str] = (), quotes: bool | None = None
) -> tuple[str, str | None] | None:
    filled = [line.strip() for line in lines if line.strip()]

    def most(count: int) -> bool:
        return count * 2 > len(filled)

    if suffix in JSON_SUFFIXES or most(sum(line[:1] == "{" for line in filled)):
        return "jsonl", None
    is_table = suffix in TABLE_SUFFIXES
    marked = (
        filter(_FASTTEXT_WORD.search, filled)
        if is_table
        else (line for line in filled if LABEL_PREFIX in line)
    )
    if len(list(marked)) * 4 > len(filled):
        return "fasttext", None

    # The rarer a character is in prose, the less evidence it needs, and it wins a tie.
    shares = {delimiter: _usual_width(lines, delimiter, quotes)[1] for delimiter in _DELIMITERS}
    delimiter = "\t" if shares["\t"] >= 0.5 else max(shares, key=shares.__getitem__)
    share = shares[delimiter]
    if delimiter != "\t" and (mark := _long_delimiter(filled)) and (share < 1 or delimiter in mark):
        return "table", mark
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
