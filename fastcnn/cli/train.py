"""Train a classifier on a file, or on a folder of train, dev, test and class files."""

import argparse
import contextlib
import dataclasses
import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastcnn.classifier import Classifier, load
from fastcnn.cli import inputs, options, output
from fastcnn.cli.settings import add_settings
from fastcnn.datafiles.dataset import count_labels, read_training_file
from fastcnn.datafiles.folders import find_files
from fastcnn.datafiles.layout import ReadOptions, Row
from fastcnn.datafiles.recall import NoLabels
from fastcnn.datafiles.source import Source
from fastcnn.datafiles.table import NoLayout
from fastcnn.packages import require
from fastcnn.runtime.model import Model
from fastcnn.training.presets import PRESETS
from fastcnn.training.recipe import SETTINGS, Choices


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help="a file or a folder; - is standard input")
    add("--out", required=True, type=Path, metavar="DIR", help="the folder for the model")
    add("--overwrite", action="store_true", help="replace the model or interrupted run in DIR")
    add("--resume", action="store_true", help="continue the interrupted run in DIR")
    add("--dev", metavar="FILE", help="chooses the best model (default: held out from DATA)")
    add("--test", metavar="FILE", help="is scored once, at the end")
    add("--classes", metavar="FILE", help="names for numbered classes, or none")
    add("--preset", choices=list(PRESETS), help="a published network and recipe")
    add("--start-from", metavar="MODEL", help="teach this model the rows of DATA as well")
    add("--tensorboard", metavar="DIR", help="write TensorBoard logs there")
    add("--quiet", action="store_true", help="show no progress")
    options.add_machine_arguments(parser)
    options.add_read_arguments(parser)
    add_settings(parser)


def _read_training_rows(
    path: Any, reading: ReadOptions, classes: Any, old: Model | None, say: Callable[[str], None]
) -> tuple[list[Row], Source]:
    """New rows for an `old` model are read as its own were, unless they are laid out otherwise."""
    if old is None:
        return read_training_file(path, reading, classes, say)
    try:
        rows, source = read_training_file(path, reading, classes, say)
    except (NoLabels, NoLayout):
        reader = old.source.reader(path, reading, old.labels.by_name())
        rows, source = list(reader), Source(reader.layout)
        say(f"{reader}; {len(rows):,} rows")
    source = Source(source.layout, old.source.class_names | source.class_names)
    return list(old.source.named(rows)), source


def _read_splits(
    arguments: argparse.Namespace, old: Model | None, say: Callable[[str], None]
) -> tuple[dict[str, list[Row]], Source]:
    """Every file's rows by role, so that a bad row is found before the training."""
    reading = options.read_options(arguments)
    files = find_files(arguments.data, dev=arguments.dev, test=arguments.test)
    train, source = _read_training_rows(files.pop("train"), reading, arguments.classes, old, say)
    splits, labels = (
        {"train": train},
        {*count_labels(train), *(old.labels.by_name() if old else ())},
    )
    for role, path in files.items():
        try:
            reader = source.reader(path, source.later_options(reading), labels)
            rows = list(source.named(reader))
            if (found := count_labels(rows)) and labels.isdisjoint(found):
                raise NoLabels(f"{reader.name}: none of its labels is in the training file")
        except (NoLabels, NoLayout) as error:
            warnings.warn(f"{error}. It is not used as a {role} file", stacklevel=1)
            continue
        splits[role] = rows
        say(f"{reader}; {len(rows):,} rows")
    return splits, source


def _texts_and_labels(rows: list[Row], old: Model | None) -> tuple[list[str], list[Any]]:
    labels = inputs.labels_of(rows, old.labels) if old else [row.label for row in rows]
    return [row.text for row in rows], labels


def run(arguments: argparse.Namespace) -> None:
    from fastcnn.cli.workspace import Workspace

    started = time.perf_counter()
    is_shared = "TORCHELASTIC_RUN_ID" in os.environ  # set by torchrun
    is_first = not is_shared or os.environ["RANK"] == "0"
    say = output.say if is_first and not arguments.quiet else lambda message: None
    settings = {name: getattr(arguments, name) for name in SETTINGS}
    Choices(arguments.preset, settings)  # refuses a bad setting before the files are read
    machine = {"device": arguments.device, "workers": arguments.workers}
    old = None
    if arguments.start_from is not None:
        cut = arguments.tokenizer if callable(arguments.tokenizer) else None
        settings["start_from"] = load(arguments.start_from, tokenizer=cut)
        old = settings["start_from"].fitted
    classifier = Classifier(arguments.preset, verbose=not arguments.quiet, **machine, **settings)
    out = Workspace(arguments.out, arguments.overwrite, arguments.resume)

    with out.claimed() if is_first else contextlib.nullcontext():
        splits, source = _read_splits(arguments, old, say)
        try:
            classifier.fit(
                *_texts_and_labels(splits["train"], old),
                dev=_texts_and_labels(splits["dev"], old) if "dev" in splits else None,
                checkpoint=out.checkpoint,
                resume=arguments.resume,
                tensorboard=arguments.tensorboard,
                distributed=is_shared,
            )
        finally:
            if is_shared and (group := require("torch", "torchrun").distributed).is_initialized():
                group.destroy_process_group()
        if not is_first:
            return
        out.save(dataclasses.replace(classifier.fitted, source=source))
    say(f"Saved the model to {arguments.out} after {time.perf_counter() - started:.1f} s")
    if "test" in splits:
        print(f"Test: {inputs.evaluate_rows(classifier, splits['test'])}")
