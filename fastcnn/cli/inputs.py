"""Feeding a model from a file or a pipe, a bounded chunk at a time."""

import argparse
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from fastcnn.classifier import Classifier
from fastcnn.cli.options import read_options
from fastcnn.cli.output import say
from fastcnn.datafiles.layout import Row
from fastcnn.datafiles.lines import STDIN
from fastcnn.runtime.labels import Labels
from fastcnn.runtime.metrics import Report

if TYPE_CHECKING:
    from fastcnn.datafiles.reader import Reader

_ROWS_PER_CHUNK = 8192
_CHARACTERS_PER_CHUNK = 1 << 22


class Batch(NamedTuple):
    texts: list[str]
    kept: Sequence[list[Any]] = ()  # each kept column, with a value for each text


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


def labels_of(rows: Iterable[Row], known: Labels) -> list[Any]:
    """As the model has them. Several are a set, since lists of 0 and 1 could pass for a matrix."""
    names = known.by_name()
    return [
        names.get(found, found) if isinstance(found, str) else {names.get(x, x) for x in found}
        for _, _, found in rows
    ]


def evaluate_rows(classifier: Classifier, rows: Iterable[Row]) -> Report:
    known = classifier.fitted.labels
    report = Report(known)
    for chunk in chunks(rows):
        classifier.evaluate([row.text for row in chunk], labels_of(chunk, known), report)
    report.check_labels()
    return report


def input_batches(
    arguments: argparse.Namespace,
    classifier: Classifier,
    keep: Sequence[str] = (),
    keep_all: bool = False,
) -> tuple[list[str], Iterable[Batch]]:
    """The names of the kept columns, and the texts."""
    if arguments.text and arguments.file != STDIN:
        raise ValueError("give either FILE or --text, not both")
    if not arguments.text:
        return _file_batches(arguments, classifier, keep, keep_all)
    if keep or keep_all:
        raise ValueError("--keep needs a data file, not --text")
    return [], [Batch(arguments.text)]


def _file_batches(
    arguments: argparse.Namespace, classifier: Classifier, keep: Sequence[str], keep_all: bool
) -> tuple[list[str], Iterable[Batch]]:
    # Importing the readers takes longer than loading a model, and --text needs none of them.
    from fastcnn.datafiles.texts import open_data_file, plain_lines
    from fastcnn.datafiles.tracing import kept_columns

    path, options, keeps = arguments.file, read_options(arguments), bool(keep) or keep_all
    expected = classifier.fitted.source.expected(
        classifier.fitted.labels.by_name(), needs_labels=False
    )
    reader = open_data_file(path, options, expected, must=keeps)
    if reader is not None:
        say(str(reader))
        names = kept_columns(reader.layout, keep, keep_all)
        return names, _table_batches(reader, names, keep_all)
    if keeps:
        raise ValueError("--keep needs a data file, but the input is plain texts")
    parts = (
        Batch(lines[start : start + _ROWS_PER_CHUNK])
        for lines in plain_lines(path, options, expected.layout)
        for start in range(0, len(lines), _ROWS_PER_CHUNK)
    )
    return [], parts


def _table_batches(reader: "Reader", names: list[str], keep_all: bool) -> Iterator[Batch]:
    texts: list[str] = []
    kept: list[list[Any]] = [[] for _ in names]
    size = 0
    for block, more, _ in reader.blocks():
        late = ", ".join(name for name in block.columns if name not in reader.layout.columns)
        if keep_all and late:
            warnings.warn(f"--keep-all leaves out {late}, which the first rows lack", stacklevel=1)
        texts += more
        for name, column in zip(names, kept, strict=True):
            column += block.column(name)
        size += sum(map(len, more))
        if len(texts) >= _ROWS_PER_CHUNK or size >= _CHARACTERS_PER_CHUNK:
            yield Batch(texts, kept)
            texts, kept, size = [], [[] for _ in names], 0
    if texts:
        yield Batch(texts, kept)
