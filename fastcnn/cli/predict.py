"""Label texts, with one row of output for each."""

import argparse
import sys
from collections.abc import Iterable
from operator import itemgetter
from typing import Any

from fastcnn.cli import inputs, options, output
from fastcnn.cli.cells import (
    add_keep_arguments,
    csv_text,
    joined,
    kept_names,
    kept_text,
    kept_value,
    safe_cells,
    spreadsheet_text,
)

Column = list[list[Any]]  # for each text, its labels or their probabilities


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
    add_keep_arguments(parser)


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
    names = [*kept_names(kept, results), *results]

    def json_lines(batch: inputs.Batch, labels: Column, scores: Column) -> str:
        kept = (list(map(kept_value, column)) for column in batch.kept)
        found = [map(itemgetter(0), part) if is_single else part for part in (labels, scores)]
        rows = zip(*kept, batch.texts, *found, strict=True)
        return "".join(
            [f"{output.json_line(dict(zip(names, row, strict=True)))}\n" for row in rows]
        )

    def csv_lines(batch: inputs.Batch, labels: Column, scores: Column) -> str:
        kept = (list(map(kept_text, column)) for column in batch.kept)
        columns: list[Iterable[Any]] = [*map(safe_cells, kept), safe_cells(batch.texts)]
        if is_set:
            columns += map(spreadsheet_text, map(joined, labels)), map(joined, scores)
        else:
            for rank in map(itemgetter, range(top_k or 1)):
                columns += map(cells.get, map(rank, labels)), map(rank, scores)
        return csv_text(zip(*columns, strict=True))

    if is_csv:
        sys.stdout.write(csv_text([safe_cells(names)]))
    for batch in batches:
        rankings = classifier.predict_top(batch.texts, top_k, arguments.threshold)
        if arguments.threshold is not None and (is_single or (is_csv and not is_set)):
            blanks: list[Any] = [None] * (top_k or 1)  # each rank has its cell, even if empty
            rankings = [(found + blanks, shares + blanks) for found, shares in rankings]
        labels, scores = (list(map(itemgetter(part), rankings)) for part in (0, 1))
        sys.stdout.write((csv_lines if is_csv else json_lines)(batch, labels, scores))
        sys.stdout.flush()
