"""Write a much smaller copy of a model, with nearly the same answers."""

import argparse
from pathlib import Path

from fastcnn.cli import evaluate, inputs, options, output
from fastcnn.runtime import storage


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    add = parser.add_argument
    add("--out", required=True, type=Path, metavar="DIR", help="the folder for the copy")
    add("--overwrite", action="store_true", help="replace another model in DIR")
    what = "the most for DIR's files (default: 3, or more where accuracy needs it)"
    add("--megabytes", type=float, metavar="MB", help=what)
    add("--data", metavar="DATA", help="a labelled file on which to compare the two models")
    add("--json", action="store_true", help="print the figures as JSON")
    options.add_read_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from fastcnn.runtime.compression import accuracy_figures, describe

    classifier, out = options.load_model(arguments), arguments.out.resolve()
    if storage.holds_model(out):
        if out.samefile(arguments.model):
            raise ValueError("compression cannot be undone, so --out must not be MODEL's folder")
        if not arguments.overwrite:
            raise ValueError(
                f"{arguments.out} already holds a model; pass --overwrite to replace it"
            )
    rows = list(evaluate.labelled_rows(arguments, classifier)) if arguments.data else None
    small = classifier.compress(megabytes=arguments.megabytes)
    figures = small.compression_
    if rows is not None:
        figures |= accuracy_figures(*(inputs.evaluate_rows(c, rows) for c in (classifier, small)))
    storage.save(small.fitted, out, replace=arguments.overwrite)
    print(output.json_line(figures) if arguments.json else describe(figures))
    output.say(f"Saved the compressed model to {arguments.out}")
