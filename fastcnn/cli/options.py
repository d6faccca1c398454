"""The options that several commands have in common."""

import argparse
import importlib
import os
import sys
from collections.abc import Iterable
from typing import Any

from fastcnn.classifier import Classifier, load
from fastcnn.datafiles.layout import FORMATS, ReadOptions
from fastcnn.datafiles.lines import STDIN
from fastcnn.runtime.labels import check_threshold

_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, not {text!r}")
    return int(text)


def probability(text: str) -> float:
    try:
        check_threshold(value := float(text))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a number from 0 to 1, not {text!r}") from None
    return value


def _delimiter(text: str) -> str:
    delimiter = _DELIMITERS.get(text, text)
    if not delimiter or set(delimiter) & set('"\r\n'):
        raise argparse.ArgumentTypeError(f"expected what parts the fields, not {text!r}")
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
    add("--delimiter", type=_delimiter, help="such as ';' or _!_, or tab or space")
    add("--quotes", action=argparse.BooleanOptionalAction, help='whether " can enclose a field')
    add("--sheet", metavar="NAME", help="of a workbook that has several")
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
        arguments.quotes,
        arguments.sheet,
    )


def add_machine_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        help="such as cpu or cuda:1 (default: train on a GPU if there is one, predict on the CPU)",
    )
    parser.add_argument(
        "--workers", type=positive, help="threads, and processes for jieba and pinyin"
    )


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


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    what = "a text on each line, or a data file (default: standard input)"
    parser.add_argument("file", metavar="FILE", nargs="?", default=STDIN, help=what)
    parser.add_argument("--text", action="append", help="a text, in place of FILE; repeatable")
    add_read_arguments(parser, (*FORMATS, "lines"))
