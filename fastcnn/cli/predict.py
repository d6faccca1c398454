"""Label texts, with one row of output for each."""

import argparse
import csv
import io
import sys
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any

from fastcnn.cli import inputs, options, output
from fastcnn.datafiles.columns import is_number
from fastcnn.datafiles.table import ABSENT, cell_text

Column = list[list[Any]]  # for each text, its labels or their probabilities

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_input_arguments(parser)
    parser.add_argument(
        "--top-k", type=options.positive, metavar="K", help="the K likeliest labels"
    )
    what = "give no label whose probability is below P"
    parser.add_argument("--threshold", type=options.probability, metavar="P", help=what)
    parser.add_argument(
        "--output-format", choices=["csv", "jsonl"], default="csv", help="(default: csv)"
    )
    what = "copy this column of a data file to the output; repeatable"
    parser.add_argument("--keep", action="append", default=[], metavar="COLUMN", help=what)
    parser.add_argument("--keep-all", action="store_true", help="copy every column")


def spreadsheet_text(value: object) -> str:
    """`value`, after an apostrophe if a spreadsheet would run it as a formula."""
    text = str(value)
    is_formula = text.startswith(_FORMULA_STARTS) or text.lstrip().startswith(_FORMULA_STARTS)
    return f"'{text}" if is_formula and not is_number(text) else text


def _cells(texts: list[str]) -> list[str]:
    """A column, made safe for a spreadsheet. Most need nothing, which two quick looks show."""
    joined, starts = "".join(texts), {text[:1] for text in texts}
    may_be_formula = any(start in _FORMULA_STARTS or start.isspace() for start in starts)
    if not (may_be_formula or "\r" in joined or "\0" in joined):
        return texts
    return [spreadsheet_text(text).replace("\r", " ").replace("\0", " ") for text in texts]


def _joined(values: list[Any]) -> str:
    return "|".join(map(str, values))


def _csv_text(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def _kept_text(value: Any) -> str:
    return output.json_line(value) if isinstance(value, list | dict) else cell_text(value)


def _kept_names(names: Sequence[str], results: Sequence[str]) -> list[str]:
    """A kept column that is named like a result, as the true label may be, gets a prefix."""
    renamed = []
    for name in names:
        if name in results:
            while name in results or name in names:
                name = f"input_{name}"
        renamed.append(name)
    return renamed


def run(arguments: argparse.Namespace) -> None:
    classifier = options.load_model(arguments)
    model, is_csv = classifier.fitted, arguments.output_format == "csv"
    top_k = arguments.top_k and min(arguments.top_k, len(model.labels.classes))
    is_set = top_k is None and model.labels.is_multi
    is_single = arguments.top_k is None and not is_set
    cells = {label: spreadsheet_text(label) for label in model.labels.classes}
    results = ["text", "label", "probability"] if is_single else ["text", "labels", "probabilities"]
    if is_csv and not is_set:
        ranks = ["", *(f"_{rank}" for rank in range(2, (top_k or 1) + 1))]
        results[1:] = [name + rank for rank in ranks for name in ("label", "probability")]
    kept, batches = inputs.input_batches(arguments, classifier, arguments.keep, arguments.keep_all)
    names = [*_kept_names(kept, results), *results]

    def json_lines(batch: inputs.Batch, labels: Column, scores: Column) -> str:
        kept = ([None if v is ABSENT or v != v else v for v in column] for column in batch.kept)
        found = [map(itemgetter(0), part) if is_single else part for part in (labels, scores)]
        rows = zip(*kept, batch.texts, *found, strict=True)
        return "".join(
            [f"{output.json_line(dict(zip(names, row, strict=True)))}\n" for row in rows]
        )

    def csv_lines(batch: inputs.Batch, labels: Column, scores: Column) -> str:
        kept = (list(map(_kept_text, column)) for column in batch.kept)
        columns: list[Iterable[Any]] = [*map(_cells, kept), _cells(batch.texts)]
        if is_set:
            columns += map(spreadsheet_text, map(_joined, labels)), map(_joined, scores)
        else:
            for rank in map(itemgetter, range(top_k or 1)):
                columns += map(cells.get, map(rank, labels)), map(rank, scores)
        return _csv_text(zip(*columns, strict=True))

    if is_csv:
        sys.stdout.write(_csv_text([_cells(names)]))
    for batch in batches:
        rankings = classifier.predict_top(batch.texts, top_k, arguments.threshold)
        if arguments.threshold is not None and (is_single or (is_csv and not is_set)):
            blanks: list[Any] = [None] * (top_k or 1)  # each rank has its cell, even if empty
            rankings = [(found + blanks, shares + blanks) for found, shares in rankings]
        labels, scores = (list(map(itemgetter(part), rankings)) for part in (0, 1))
        sys.stdout.write((csv_lines if is_csv else json_lines)(batch, labels, scores))
        sys.stdout.flush()
