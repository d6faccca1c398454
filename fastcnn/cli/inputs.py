"""Feeding a model from a file or a pipe, a bounded chunk at a time."""

import argparse
import os
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from fastcnn.classifier import Classifier
from fastcnn.cli.options import read_options
from fastcnn.cli.output import say
from fastcnn.pipeline.labels import Label
from fastcnn.text.files import STDIN, StrPath, data_suffix, line_batches
from fastcnn.text.layout import Layout, ReadOptions
from fastcnn.text.reader import NoLayout, Row
from fastcnn.training.metrics import Report

_ROWS_PER_CHUNK = 8192
_CHARACTERS_PER_CHUNK = 1 << 22
_TELLING_ROWS = 5  # fewer lines may start with a label's name by chance


def labels_by_name(classifier: Classifier) -> dict[str, Label]:
    """Files and options spell labels as text, but a model fitted in Python may have numbers."""
    return {str(label): label for label in classifier.fitted.labels.classes}


def _chunks(rows: Iterable[Row]) -> Iterator[list[Row]]:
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


def evaluate_rows(classifier: Classifier, rows: Iterable[Row]) -> Report:
    names, report = labels_by_name(classifier), Report(classifier.fitted.labels)
    for chunk in _chunks(rows):
        # Sets, since lists of 0 and 1 could be taken for a matrix.
        labels = [
            names.get(found, found) if isinstance(found, str) else {names.get(x, x) for x in found}
            for _, _, found in chunk
        ]
        classifier.evaluate([row.text for row in chunk], labels, report)
    return report


def input_batches(arguments: argparse.Namespace, classifier: Classifier) -> Iterable[list[str]]:
    """The texts to label. Each line is one, unless the file is, or is said to be, a data file."""
    path, options = arguments.file, read_options(arguments)
    if arguments.text:
        if path != STDIN:
            raise ValueError("give either FILE or --text, not both")
        return [arguments.text]
    if (rows := _data_rows(path, options, classifier)) is not None:
        return ([row.text for row in chunk] for chunk in _chunks(rows))
    batches = line_batches(path, options.encoding)
    first = next(batches, [])  # an unreadable file fails before any output
    return (
        lines[start : start + _ROWS_PER_CHUNK]
        for lines in chain([first], batches)
        for start in range(0, len(lines), _ROWS_PER_CHUNK)
    )


def _data_rows(path: StrPath, options: ReadOptions, classifier: Classifier) -> Iterable[Row] | None:
    """The rows of a data file, or None for plain lines."""
    is_declared = options != ReadOptions(options.encoding)
    is_data = is_declared or data_suffix(path) in (".csv", ".tsv", ".jsonl", ".ndjson")
    # Looking into a pipe would use its lines up, and would wait for more of them.
    if options.format == "lines" or not (is_data or (path != STDIN and os.path.isfile(path))):
        return None
    source = classifier.fitted.source
    try:
        reader = source.reader(path, options, labels_by_name(classifier), needs_labels=False)
        rows = iter(reader)
        first = list(islice(rows, _TELLING_ROWS))
    except ValueError as error:
        if is_data and not isinstance(error, NoLayout):
            raise
        return None
    if not is_data and not _is_telling(reader.layout, len(first), source.layout):
        return None
    say(str(reader))
    return chain(first, rows)


def _is_telling(layout: Layout, rows: int, trained_on: Layout | None) -> bool:
    """Whether the layout found is more than a coincidence in plain lines."""
    if layout.format == "jsonl":
        return True
    is_rare_in_prose = layout.format == "fasttext" or layout.delimiter == "\t"
    is_likely = is_rare_in_prose or layout == trained_on or rows >= _TELLING_ROWS
    return bool(layout.label_columns) and is_likely
