"""Score a model on a labelled file."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from fastcnn.classifier import Classifier
from fastcnn.cli import inputs, listing, options, output
from fastcnn.datafiles.folders import file_for
from fastcnn.datafiles.layout import Row
from fastcnn.datafiles.lines import StrPath
from fastcnn.datafiles.tracing import TracingReader, kept_columns
from fastcnn.runtime.examples import read_examples
from fastcnn.runtime.metrics import Report
from fastcnn.runtime.mistakes import Mistake, find_mistakes, surest_first


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    parser.add_argument("data", metavar="DATA", help="a file, or a folder that has a test file")
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")
    parser.add_argument("--plots", type=Path, metavar="DIR", help="draw pictures into this folder")
    parser.add_argument("--font", metavar="FILE", help="a font for the labels in the pictures")
    listing.add_arguments(parser, "--errors", "the wrong rows, surest first")
    options.add_read_arguments(parser)


def _test_file(data: str) -> StrPath:
    if not Path(data).is_dir():
        return data
    if (path := file_for("test", data)) is None and file_for("train", data):
        raise ValueError(f"{data} has no test file; name the file instead")
    return path or data  # a folder or file for each class


def labelled_rows(arguments: argparse.Namespace, classifier: Classifier) -> Iterable[Row]:
    """The rows of DATA, read as the model's training file was."""
    source, names = classifier.fitted.source, classifier.fitted.labels.by_name()
    reader = source.reader(_test_file(arguments.data), options.read_options(arguments), names)
    output.say(str(reader))
    return source.named(reader)


def _list_errors(arguments: argparse.Namespace, classifier: Classifier) -> Report:
    """Only the wrong rows are held in memory."""
    model, path = classifier.fitted, _test_file(arguments.data)
    file = listing.Listing(arguments.errors, arguments, [path, *Path(arguments.model).iterdir()])
    expected = model.source.expected(model.labels.by_name())
    reader = TracingReader(path, options.read_options(arguments), expected)
    reader.keeps = kept_columns(reader.layout, arguments.keep, arguments.keep_all)
    output.say(str(reader))
    report, origins = Report(model.labels), {}
    mistakes: list[Mistake] = []
    for rows in inputs.chunks(model.source.named(reader)):
        kept, first = [reader.kept.popleft() for _ in rows], report.rows
        texts, labels = [row.text for row in rows], inputs.labels_of(rows, model.labels)
        examples, _, _ = read_examples(texts, labels, model.labels)
        indexes = range(first, first + len(rows))
        for mistake in find_mistakes(model, examples, classifier.workers, report, indexes):
            at = mistake.index - first
            origins[mistake.index] = reader.locate(rows[at].line), kept[at]
            mistakes.append(mistake)
    report.check_labels()
    entries = (
        listing.Entry(*origins[one.index], listing.fields(one)) for one in surest_first(mistakes)
    )
    file.write(entries, [], reader.keeps, listing.result_names(model.labels.is_multi))
    output.say(f"Wrote {len(mistakes):,} wrong rows to {arguments.errors}")
    return report


def run(arguments: argparse.Namespace) -> None:
    if arguments.font and not arguments.plots:
        raise ValueError("--font is for the pictures; pass --plots too")
    listing.check_options(arguments, "--errors", arguments.errors)
    if arguments.plots:
        from fastcnn.training import plots  # first, so that a missing matplotlib fails at once
    classifier = options.load_model(arguments)
    if arguments.errors:
        report = _list_errors(arguments, classifier)
    else:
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
