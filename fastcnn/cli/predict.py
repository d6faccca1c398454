"""Label texts, with one row of output for each."""

import argparse
import csv
import sys
from collections.abc import Sequence
from itertools import repeat
from typing import Any

from fastcnn.cli import inputs, options, output
from fastcnn.datafiles.columns import is_number
from fastcnn.datafiles.table import ABSENT, cell_text
from fastcnn.runtime.labels import Ranking

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_input_arguments(parser)
    parser.add_argument(
        "--top-k", type=options.positive, metavar="K", help="the K likeliest labels"
    )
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


def _cell(text: str) -> str:
    return spreadsheet_text(text).replace("\r", " ").replace("\0", " ")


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

    def json_line(values: Sequence[Any], text: str, result: Ranking) -> str:
        labels, scores = result
        record: dict[str, Any]
        if is_single:
            record = {"text": text, "label": labels[0], "probability": scores[0]}
        else:
            record = {"text": text, "labels": labels, "probabilities": scores}
        if values:
            row = [None if value is ABSENT or value != value else value for value in values]
            record = dict(zip(names, row, strict=False)) | record
        return output.json_line(record)

    def csv_row(values: Sequence[Any], text: str, result: Ranking) -> list[Any]:
        row: list[Any] = (
            [*map(_cell, map(_kept_text, values)), _cell(text)] if values else [_cell(text)]
        )
        labels, scores = result
        if is_set:
            return [*row, spreadsheet_text("|".join(map(str, labels))), "|".join(map(str, scores))]
        for label, score in zip(labels, scores, strict=True):
            row += cells[label], score
        return row

    writer = csv.writer(sys.stdout, lineterminator="\n")
    if is_csv:
        writer.writerow(map(_cell, names))
    for texts, values in batches:
        rows = (values or repeat(()), texts, classifier.predict_top(texts, top_k))
        if is_csv:
            writer.writerows(map(csv_row, *rows))
        else:
            print("\n".join(map(json_line, *rows)))
        sys.stdout.flush()
