"""Find likely wrong labels, copies with different labels, and test texts that are in training."""

import argparse
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fastcnn import auditing
from fastcnn.auditing.result import Audit
from fastcnn.cli import listing, options, output
from fastcnn.cli.settings import add_settings
from fastcnn.datafiles.dataset import count_labels, training_rows
from fastcnn.datafiles.folders import CLASS_FILES, find_files
from fastcnn.datafiles.layout import ReadOptions, Row
from fastcnn.datafiles.lines import STDIN, StrPath
from fastcnn.datafiles.recall import NoLabels
from fastcnn.datafiles.source import Source
from fastcnn.datafiles.table import NoLayout, Place
from fastcnn.datafiles.texts import open_data_file, plain_lines
from fastcnn.datafiles.tracing import TracingReader, kept_columns
from fastcnn.training.presets import PRESETS
from fastcnn.training.recipe import SETTINGS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help="a file or a folder; - is standard input")
    listing.add_arguments(parser, "--out", "every finding")
    add(
        "--top",
        type=options.positive,
        default=10,
        metavar="N",
        help="findings shown of each kind (default: 10)",
    )
    add("--json", action="store_true", help="print the counts as JSON, in place of the summary")
    for role in ("dev", "test"):
        add(f"--{role}", metavar="FILE", help="is searched for texts that are also in DATA")
    add(
        "--folds",
        type=int,
        default=auditing.FOLDS,
        metavar="N",
        help="models to train (default: 5)",
    )
    add("--classes", metavar="FILE", help="names for numbered classes, or none")
    add("--preset", choices=list(PRESETS), help="a published network and recipe")
    add("--quiet", action="store_true", help="show no progress")
    options.add_machine_arguments(parser)
    options.add_read_arguments(parser)
    add_settings(parser)


class _File(NamedTuple):
    rows: list[Row]
    kept: list[tuple[Any, ...]]
    locate: Callable[[int], Place]

    def entry(self, index: int, **fields: Any) -> listing.Entry:
        line, text, label = self.rows[index]
        fields = {"text": text, "label": label, **fields}
        return listing.Entry(self.locate(line), self.kept[index], fields)


def _read_test_file(
    path: StrPath, reading: ReadOptions, source: Source, labels: set[str], keeps: list[str]
) -> tuple[_File, str]:
    """With its labels if it has any, or else as `predict` would. Also says how it was read."""
    try:
        reader = TracingReader(path, reading, source.expected(labels))
    except (NoLabels, NoLayout) as error:
        if path == STDIN or not (Path(path).is_file() or Path(path).is_dir()):  # now partly used up
            raise ValueError(f"{error}. Texts without labels must be a file, not a pipe") from None
        expected = source.expected(labels, needs_labels=False)
        if open_data_file(path, reading, expected) is None:
            lines = (line for batch in plain_lines(path, reading) for line in batch)
            rows = [Row(number, line, []) for number, line in enumerate(lines, 1)]
            blanks = [(None,) * len(keeps)] * len(rows)
            return _File(rows, blanks, lambda line: Place(str(path), line)), f"{path}: plain lines"
        reader = TracingReader(path, reading, expected)
    reader.keeps = keeps
    rows = list(source.named(reader))
    return _File(rows, list(reader.kept), reader.locate), str(reader)


def _entries(found: Audit, train: _File, tests: list[tuple[_File, int]]) -> Iterator[listing.Entry]:
    for problem, mistakes in (("suspect", found.suspects), ("rare", found.rare)):
        for mistake in mistakes:
            yield train.entry(mistake.index, problem=problem, **listing.fields(mistake))
    for group, rows in enumerate(found.conflicts, 1):
        yield from (train.entry(row, problem="conflict", group=group) for row in rows)
    for group, overlap in enumerate(found.overlaps or (), len(found.conflicts) + 1):
        places = [
            *(tests[row] for row in overlap.test),
            *((train, row) for row in overlap.training),
        ]
        yield from (file.entry(row, problem="overlap", group=group) for file, row in places)


def _short(entry: listing.Entry, folder: Path, unsaid: StrPath | None) -> str:
    """A row's place, without the data's folder, and without the file's name if that is `unsaid`."""
    path = Path(entry.place.file)
    name = str(path.relative_to(folder) if folder in path.parents else path)
    return str(entry.place) if entry.place.file == unsaid else f"{name} {entry.place}".strip()


def run(arguments: argparse.Namespace) -> None:
    started = time.perf_counter()
    say = (lambda message: None) if arguments.quiet else output.say
    settings = {name: getattr(arguments, name) for name in SETTINGS}
    listing.check_options(arguments, "--out", arguments.out)
    auditing.check_request(arguments.folds, arguments.preset, settings)
    paths = find_files(arguments.data, dev=arguments.dev, test=arguments.test)
    class_files = (Path(paths["train"]).parent / name for name in CLASS_FILES)
    out = arguments.out and listing.Listing(
        arguments.out, arguments, [*paths.values(), *class_files]
    )

    reading = options.read_options(arguments)
    reader = TracingReader(paths.pop("train"), reading)
    reader.keeps = keeps = kept_columns(reader.layout, arguments.keep, arguments.keep_all)
    rows, source = training_rows(reader, arguments.classes, say)
    train, labels = _File(rows, list(reader.kept), reader.locate), set(count_labels(rows))
    tests: list[tuple[_File, int]] = []
    for path in paths.values():
        file, how = _read_test_file(path, source.later_options(reading), source, labels, keeps)
        say(f"{how}; {len(file.rows):,} rows")
        tests += ((file, index) for index in range(len(file.rows)))

    found = auditing.audit(
        [row.text for row in rows],
        [row.label for row in rows],
        [file.rows[index].text for file, index in tests] if paths else None,
        folds=arguments.folds,
        preset=arguments.preset,
        device=arguments.device,
        workers=arguments.workers,
        verbose=not arguments.quiet,
        **settings,
    )
    folder = Path(arguments.data)

    def place(index: int) -> str:
        return _short(train.entry(index), folder, reader.name)

    def test_place(index: int) -> str:
        return _short(_File.entry(*tests[index]), folder, None)

    try:
        if out:
            is_multi = any(isinstance(row.label, list) for row in rows)
            names = [*listing.result_names(is_multi), "group"]
            out.write(_entries(found, train, tests), ["problem"], keeps, names)
    finally:  # a full disk should not cost the whole run
        summary = found.summary(arguments.top, place, test_place)
        print(output.json_line(found.to_dict()) if arguments.json else summary, flush=True)
    ending = f"Wrote every finding to {arguments.out}" if out else "--out FILE lists every finding"
    say(f"\n{ending}. The audit took {time.perf_counter() - started:.1f} s")
