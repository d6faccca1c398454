"""Options and steps that several commands have in common."""

import argparse
import importlib
import json
import os
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from fastcnn.classifier import Classifier, load
from fastcnn.pipeline.labels import Label
from fastcnn.text.files import STDIN, StrPath, line_batches
from fastcnn.text.layout import FORMATS, ReadOptions
from fastcnn.text.reader import NoLayout, Row, data_suffix
from fastcnn.training.metrics import Report

_ROWS_PER_CHUNK = 8192
_CHARACTERS_PER_CHUNK = 1 << 22
_JSON = json.JSONEncoder(ensure_ascii=False)
_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


def say(message: str) -> None:
    print(message, file=sys.stderr)


def json_line(value: Any) -> str:
    # JSON leaves these raw, and some readers end a line at them.
    line = _JSON.encode(value).replace("\x85", "\\u0085")
    return line.replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, not {text!r}")
    return int(text)


def _delimiter(text: str) -> str:
    delimiter = _DELIMITERS.get(text, text)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise argparse.ArgumentTypeError(f"expected one character, tab or space, not {text!r}")
    return delimiter


def tokenizer_option(text: str) -> Any:
    """A tokenizer's name as it is, or the function that `module:function` names."""
    module, colon, name = text.partition(":")
    if not colon:
        return text
    sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_read_arguments(parser: argparse.ArgumentParser, formats: Iterable[str] = FORMATS) -> None:
    add = parser.add_argument_group("reading files", "detected where not given").add_argument
    column: dict[str, Any] = {"action": "append", "default": [], "metavar": "COLUMN"}
    add("--encoding", help="such as gb18030, latin-1 or utf-16 (default: UTF-8)")
    add("--format", choices=list(formats))
    add("--delimiter", type=_delimiter, help="one character, tab or space")
    add("--header", action=argparse.BooleanOptionalAction, help="whether a row names the columns")
    add("--text-column", **column, help="a name, or a position from 1; repeat to join columns")
    add("--label-column", **column, help="likewise; repeat for one 0/1 column per label")
    add("--label-separator", metavar="TEXT", help="what joins a text's labels, or none")


def read_options(arguments: argparse.Namespace) -> ReadOptions:
    return ReadOptions(
        arguments.encoding,
        arguments.format,
        arguments.delimiter,
        arguments.header,
        tuple(arguments.text_column),
        tuple(arguments.label_column),
        arguments.label_separator,
    )


def add_machine_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    parser.add_argument("--workers", type=positive, help="processes for jieba and pinyin")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="the folder that train wrote")
    parser.add_argument(
        "--tokenizer",
        type=tokenizer_option,
        metavar="MODULE:FUNCTION",
        help="for a model that was trained with one",
    )
    add_machine_arguments(parser)


def load_model(arguments: argparse.Namespace) -> Classifier:
    machine = {"device": arguments.device, "workers": arguments.workers}
    return load(arguments.model, tokenizer=arguments.tokenizer, **machine)


def labels_by_name(classifier: Classifier) -> dict[str, Label]:
    """Files and options spell labels as text, but a model fitted in Python may have numbers."""
    return {str(label): label for label in classifier.fitted.labels.classes}


def chunks(rows: Iterable[Row]) -> Iterator[list[Row]]:
    chunk: list[Row] = []
    size = 0
    for row in rows:
        chunk.append(row)
        size += len(row.text)
        if len(chunk) == _ROWS_PER_CHUNK or size >= _CHARACTERS_PER_CHUNK:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def evaluate_file(classifier: Classifier, path: StrPath, options: ReadOptions) -> Report:
    source, names = classifier.fitted.source, labels_by_name(classifier)
    reader = source.reader(path, options, names)
    say(str(reader))
    report = Report(classifier.fitted.labels)
    for rows in chunks(source.named(reader)):
        labels = [
            names.get(found, found) if isinstance(found, str) else [names.get(x, x) for x in found]
            for _, _, found in rows
        ]
        classifier.evaluate([row.text for row in rows], labels, report)
    return report


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    what = "a text on each line, or a data file (default: standard input)"
    parser.add_argument("file", metavar="FILE", nargs="?", default=STDIN, help=what)
    parser.add_argument("--text", action="append", help="a text, in place of FILE; repeatable")
    add_read_arguments(parser, (*FORMATS, "lines"))


def input_batches(arguments: argparse.Namespace, classifier: Classifier) -> Iterable[list[str]]:
    """The texts to label. Each line is one, unless the file is, or is said to be, a data file."""
    path, options = arguments.file, read_options(arguments)
    if arguments.text:
        if path != STDIN:
            raise ValueError("give either FILE or --text, not both")
        return [arguments.text]
    is_declared = options != ReadOptions(options.encoding)
    is_table = is_declared or data_suffix(path) in (".csv", ".tsv", ".jsonl", ".ndjson")
    # Looking into a pipe would use its lines up, and would wait for more of them.
    if options.format != "lines" and (is_table or (path != STDIN and os.path.isfile(path))):
        source, names = classifier.fitted.source, labels_by_name(classifier)
        try:
            reader = source.reader(path, options, names, needs_labels=False)
        except ValueError as error:
            if is_table and not isinstance(error, NoLayout):
                raise
        else:
            if is_table or reader.layout.label_columns or reader.layout.format == "jsonl":
                say(str(reader))
                return ([row.text for row in rows] for rows in chunks(reader))
    batches = line_batches(path, options.encoding)
    first = next(batches, [])  # an unreadable file fails before any output
    return (
        lines[start : start + _ROWS_PER_CHUNK]
        for lines in chain([first], batches)
        for start in range(0, len(lines), _ROWS_PER_CHUNK)
    )
