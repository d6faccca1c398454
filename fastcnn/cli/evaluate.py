"""Score a model on a labelled file."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from fastcnn.classifier import Classifier
from fastcnn.cli import inputs, options, output
from fastcnn.datafiles.folders import file_for
from fastcnn.datafiles.layout import Row


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    parser.add_argument("data", metavar="DATA", help="a file, or a folder that has a test file")
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")
    parser.add_argument("--plots", type=Path, metavar="DIR", help="draw pictures into this folder")
    parser.add_argument("--font", metavar="FILE", help="a font for the labels in the pictures")
    options.add_read_arguments(parser)


def labelled_rows(arguments: argparse.Namespace, classifier: Classifier) -> Iterable[Row]:
    """The rows of DATA, read as the model's training file was."""
    path = arguments.data
    if Path(path).is_dir():
        path = file_for("test", path) or path  # or else a folder or file for each class
        if path == arguments.data and file_for("train", path):
            raise ValueError(f"{path} has no test file; name the file instead")
    source, names = classifier.fitted.source, classifier.fitted.labels.by_name()
    reader = source.reader(path, options.read_options(arguments), names)
    output.say(str(reader))
    return source.named(reader)


def run(arguments: argparse.Namespace) -> None:
    if arguments.font and not arguments.plots:
        raise ValueError("--font is for the pictures; pass --plots too")
    if arguments.plots:
        from fastcnn.training import plots  # first, so that a missing matplotlib fails at once
    classifier = options.load_model(arguments)
    report = inputs.evaluate_rows(classifier, labelled_rows(arguments, classifier))
    print(output.json_line(report.to_dict()) if arguments.json else report)
    if arguments.plots:
        arguments.plots.mkdir(parents=True, exist_ok=True)
        name = "f1.png" if report.confusion_matrix() is None else "confusion.png"
        classes, curves = arguments.plots / name, arguments.plots / "curves.png"
        if not plots.plot_classes(report, classes, arguments.font):
            output.say(
                "No installed font has the labels' characters, so they are in pinyin (--font)"
            )
        plots.plot_history(classifier.history_, curves)
        output.say(f"Drew {classes} and {curves}")
