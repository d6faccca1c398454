"""The whole job, in order: choose the rows, make the family's learner, and run the trainer."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastcnn.datafiles.lines import StrPath
from fastcnn.networks.architecture import TEXTCNN
from fastcnn.packages import require
from fastcnn.runtime.examples import Examples
from fastcnn.runtime.labels import Labels
from fastcnn.runtime.model import Model
from fastcnn.training import textcnn
from fastcnn.training.checkpoint import Checkpoint
from fastcnn.training.finishing import manageable, rescaled, with_cutoffs
from fastcnn.training.learner import Learner
from fastcnn.training.machine import Machine
from fastcnn.training.objective import Objective
from fastcnn.training.recipe import Choices
from fastcnn.training.reporter import Reporter
from fastcnn.training.splits import Answers, Split, hold_out, read_dev
from fastcnn.training.textcnn.blend import blend
from fastcnn.training.textcnn.pretrained import Pretrained
from fastcnn.training.trainer import Trainer


def _fingerprint(
    learner: Learner, splits: Sequence[Split], pretrained: Pretrained | None, machine: Machine
) -> str:
    recipe = learner.recipe
    facts = (recipe.as_record(), recipe.class_weight, learner.architecture, machine.processes)
    digest = hashlib.sha256(repr(facts).encode())
    if pretrained and recipe.vectors:  # an encoder's are computed, so their last digits may vary
        digest.update(pretrained.vectors.data)
    for split in splits:
        texts, truth, weights = split.texts, split.answers.truth, split.answers.weights
        for array in (texts.ids, texts.lengths, truth.ids, truth.lengths, weights):
            digest.update(array.data)
    return digest.hexdigest()


def fit(
    train: Examples,
    classes: Labels,
    dev: Any,
    choices: Choices,
    machine: Machine,
    reporter: Reporter,
    checkpoint: StrPath | None,
    resume: bool,
    predict_on: str | None,
) -> Model:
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

    learner: Learner
    pretrained = None
    if choices["model"] == TEXTCNN:
        # The linear term ends by learning the rows that were held out, so it needs their tokens.
        later = held_out.texts if dev is None and choices.may_have_linear_term else []
        prepared = textcnn.prepare(choices, train.texts, later, classes, machine, reporter)
        learner, ids, pretrained = prepared
    else:
        require("torch", "training a character model")
        from fastcnn.training import characters

        learner, ids = characters.prepare(choices, train.texts, classes, machine, reporter)
    recipe, dev_ids = learner.recipe, learner.encode(held_out.texts)
    reporter.tell_of_cut_texts(ids.cut + dev_ids.cut, len(ids) + len(dev_ids), recipe.max_length)
    splits = Split(ids, Answers.of(train, classes)), Split(dev_ids, Answers.of(held_out, classes))
    objective = Objective(classes, splits[0].answers, recipe.label_smoothing, recipe.class_weight)
    if classes.is_multi:
        # Most labels are absent from most texts, which the first steps need not learn.
        learner.network.load_parameters({f"{learner.output_layer}.bias": objective.prior_logits})

    saving = None
    if checkpoint is not None:
        saving = Checkpoint(Path(checkpoint), _fingerprint(learner, splits, pretrained, machine))
    trainer = Trainer(learner, objective, *splits, machine, reporter, saving)
    if resume:
        trainer.resume()
    trainer.run()

    architecture, judges = learner.architecture, manageable(splits[1], len(classes.classes))
    if recipe.linear_share:
        options = {"learns_dev": dev is None, "tunes_share": not choices.is_given("linear_share")}
        blended = blend(learner, splits[0], judges, objective, pretrained, **options)
        weights, scored = blended.weights, blended.scored
        architecture = {**architecture, "linear": True}
        recipe = replace(recipe, linear_share=blended.linear_share)
        reporter.say(f"Added a linear term, with a share of {recipe.linear_share:g}")
    else:
        weights, scored = rescaled(learner, judges, objective)
    if recipe.cutoffs == "f1":
        classes = with_cutoffs(scored, objective, reporter)
    parts = (architecture, weights, classes, recipe.as_record(), trainer.progress.history)
    return Model(learner.encoder, recipe.max_length, *parts, device=predict_on)
