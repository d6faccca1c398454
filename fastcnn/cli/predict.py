"""Label texts, with one row of output for each."""

import argparse
import csv
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from fastcnn.classifier import Classifier
from fastcnn.cli import inputs, options, output
from fastcnn.text.columns import is_number

_FEW_TEXTS = 200  # the network answers this many sooner than its table can be built
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_input_arguments(parser)
    parser.add_argument(
        "--top-k", type=options.positive, metavar="K", help="the K likeliest labels"
    )
    parser.add_argument(
        "--output-format", choices=["csv", "jsonl"], default="csv", help="(default: csv)"
    )


def spreadsheet_text(value: object) -> str:
    """`value`, after an apostrophe if a spreadsheet would run it as a formula."""
    text = str(value)
    is_formula = text.startswith(_FORMULA_STARTS) or text.lstrip().startswith(_FORMULA_STARTS)
    return f"'{text}" if is_formula and not is_number(text) else text


def _ranked(classifier: Classifier, texts: list[str], top_k: int | None) -> Iterator[Any]:
    """Each text with its labels and their probabilities, likeliest first."""
    model, logits = classifier.fitted, classifier.predict_logits(texts)
    if top_k is None and model.labels.is_multi:
        counts = model.labels.chosen(logits).sum(1)
    else:
        counts = np.full(len(texts), top_k or 1)
    scores = torch.from_numpy(logits)
    order = scores.argmax(1, True) if counts.max() == 1 else scores.topk(int(counts.max())).indices
    probabilities = model.probabilities(scores).gather(1, order).double().numpy().round(6).tolist()
    labels = model.labels.array[order.numpy()].tolist()
    if counts.min() < counts.max():
        labels = [row[:count] for row, count in zip(labels, counts, strict=True)]
        probabilities = [row[:count] for row, count in zip(probabilities, counts, strict=True)]
    return zip(texts, labels, probabilities, strict=True)


def run(arguments: argparse.Namespace) -> None:
    classifier = options.load_model(arguments)
    classes = classifier.fitted.labels.classes
    top_k = arguments.top_k and min(arguments.top_k, len(classes))
    is_set = top_k is None and classifier.fitted.labels.is_multi
    is_single = arguments.top_k is None and not is_set
    batches = inputs.input_batches(arguments, classifier)
    cells = {label: spreadsheet_text(label) for label in classes}

    def json_line(text: str, labels: list[Any], scores: list[float]) -> str:
        if is_single:
            return output.json_line({"text": text, "label": labels[0], "probability": scores[0]})
        return output.json_line({"text": text, "labels": labels, "probabilities": scores})

    def csv_row(text: str, labels: list[Any], scores: list[float]) -> list[Any]:
        row: list[Any] = [spreadsheet_text(text).replace("\r", " ").replace("\0", " ")]
        if is_set:
            return [*row, spreadsheet_text("|".join(map(str, labels))), "|".join(map(str, scores))]
        for label, score in zip(labels, scores, strict=True):
            row += cells[label], score
        return row

    writer = csv.writer(sys.stdout, lineterminator="\n")
    if arguments.output_format == "csv":
        ranks = ["", *(f"_{rank}" for rank in range(2, (top_k or 1) + 1))]
        names = [name + rank for rank in ranks for name in ("label", "probability")]
        writer.writerow(["text", *(("labels", "probabilities") if is_set else names)])
    seen = 0
    for texts in batches:
        seen += len(texts)
        classifier.fitted.tabulates = seen > _FEW_TEXTS
        results = _ranked(classifier, texts, top_k)
        if arguments.output_format == "csv":
            writer.writerows([csv_row(*result) for result in results])
        else:
            print("\n".join([json_line(*result) for result in results]))
        sys.stdout.flush()
