"""The whole job, in order: choose the rows, make the family's learner, and run the trainer."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastcnn.datafiles.lines import StrPath
from fastcnn.networks.architecture import TEXTCNN
from fastcnn.packages import require
from fastcnn.runtime.examples import read_examples
from fastcnn.runtime.labels import Labels
from fastcnn.runtime.model import Model
from fastcnn.training import textcnn
from fastcnn.training.checkpoint import Checkpoint
from fastcnn.training.learner import Learner
from fastcnn.training.machine import Machine
from fastcnn.training.objective import Objective
from fastcnn.training.recipe import Choices
from fastcnn.training.reporter import Reporter
from fastcnn.training.splits import Split, hold_out, read_dev, with_text
from fastcnn.training.trainer import Trainer


def _family(model: str) -> Any:
    """The module whose `prepare` makes this model's learner."""
    if model == TEXTCNN:
        return textcnn
    require("torch", "training a character model")
    from fastcnn.training import characters

    return characters


def _fingerprint(learner: Learner, splits: Sequence[Split], machine: Machine) -> str:
    recipe = learner.recipe
    facts = (recipe.as_record(), recipe.class_weight, learner.architecture, machine.processes)
    digest = hashlib.sha256(repr(facts).encode())
    for split in splits:
        for array in (split.texts.ids, split.texts.lengths, split.truth.ids, split.truth.lengths):
            digest.update(array.data)
    return digest.hexdigest()


def fit(
    texts: Any,
    labels: Any,
    dev: Any,
    choices: Choices,
    machine: Machine,
    reporter: Reporter,
    checkpoint: StrPath | None,
    resume: bool,
    predict_on: str | None,
) -> Model:
    train, form, columns = read_examples(texts, labels)
    train = with_text(train, reporter)
    classes = Labels.of(train.labels, form, columns)
    choices.suit_rows(len(train.texts))
    if dev is None:
        train, held_out = hold_out(train, choices["dev_fraction"], choices["seed"])
    else:
        held_out = read_dev(dev, classes, reporter)
    reporter.say(
        f"{len(classes.classes):,} {'labels, several to a text' if classes.is_multi else 'classes'}"
        f"; {len(train.texts):,} rows to train on, {len(held_out.texts):,} "
        f"{'held out ' if dev is None else ''}for dev; device {machine.device}"
    )

    family = _family(choices["model"])
    learner, ids = family.prepare(choices, train.texts, classes, machine, reporter)
    recipe, dev_ids = learner.recipe, learner.encode(held_out.texts)
    if cut := ids.cut + dev_ids.cut:
        reporter.notice(
            f"{cut:,} of {len(ids) + len(dev_ids):,} texts are longer than max_length "
            f"({recipe.max_length:,}), and their ends are not read"
        )
    truth = classes.encode(train.labels)
    splits = Split(ids, truth), Split(dev_ids, classes.encode(held_out.labels))
    objective = Objective(classes, truth, recipe.label_smoothing, recipe.class_weight)
    if classes.is_multi:
        # Most labels are absent from most texts, which the first steps need not learn.
        learner.network.load_parameters({f"{learner.output_layer}.bias": objective.prior_logits})

    saving = None
    if checkpoint is not None:
        saving = Checkpoint(Path(checkpoint), _fingerprint(learner, splits, machine))
    trainer = Trainer(learner, objective, *splits, machine, reporter, saving)
    if resume:
        trainer.resume()
    weights = trainer.run()
    parts = (learner.architecture, weights, classes, recipe.as_record(), trainer.progress.history)
    return Model(learner.encoder, recipe.max_length, *parts, device=predict_on)
