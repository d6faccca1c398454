"""Teaching a trained TextCNN new rows, tokens and classes, without the rows that it learned from.

The vectors and filters stay as they are. The last layer and the linear term change as little as
suits the new rows, and some made-up texts that must keep the answers that the model gave them.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from fastcnn.runtime.examples import Examples
from fastcnn.runtime.labels import SINGLE, Label
from fastcnn.runtime.model import Model
from fastcnn.runtime.scorer import Floats
from fastcnn.text.vocabulary import Corpus, Vocabulary
from fastcnn.training.calibration import Scored
from fastcnn.training.continuing.lesson import learn
from fastcnn.training.continuing.widening import merged_labels, widened
from fastcnn.training.finishing import with_cutoffs
from fastcnn.training.objective import Objective
from fastcnn.training.presets import MOST_PAIRS, default_pair_min_count
from fastcnn.training.recipe import Choices
from fastcnn.training.reporter import Reporter
from fastcnn.training.splits import Answers, read_dev

SETTINGS = ("class_weight", "cutoffs", "seed", "min_count", "pair_min_count", "max_pairs")
_MOST_WEIGHTS = 100_000_000  # in the linear term


def _check(old: Model, choices: Choices, form: str, dev: Any) -> Vocabulary:
    if not isinstance(old.encoder, Vocabulary):
        raise ValueError("start_from takes a TextCNN, not a character model")
    if form != SINGLE and not old.labels.is_multi:
        raise ValueError(
            "the model to start from gives one label to a text, but these have several"
        )
    tokenizer = old.encoder.tokenizer
    kept = {**old.settings, "tokenizer": tokenizer.cut or tokenizer.name}
    kept |= {"stop_words": tokenizer.stop_words, "user_dictionary": tokenizer.dictionary}
    for name in choices.changed_from(kept):
        if name not in SETTINGS:
            raise ValueError(
                f"{name} does not apply with start_from, which keeps the model's tokenizer and "
                f"filters and takes only {', '.join(SETTINGS)}"
            )
    if choices["cutoffs"] == "f1" and old.labels.cutoffs is None and dev is None:
        raise ValueError("with start_from, tuning the cut-offs needs a dev set")
    return old.encoder


def _new_vocabulary(corpus: Corpus, choices: Choices) -> Vocabulary:
    limits = {"pair_min_count": default_pair_min_count(len(corpus.texts.ids))}
    limits["max_pairs"] = MOST_PAIRS
    given = (choices[name] if choices.is_given(name) else limits[name] for name in limits)
    return corpus.vocabulary(choices["min_count"], choices["max_tokens"], *given)[0]


def _announce(old: Model, model: Model, train: Examples, reporter: Reporter) -> None:
    ids = model.architecture["vocab_size"] - old.architecture["vocab_size"]
    reporter.say(f"Continuing on {len(train.texts):,} rows, with {ids:,} new tokens and pairs")
    added = [label for label in model.labels.classes if label not in old.labels.index]
    names = ", ".join(map(repr, added[:10]))
    if len(added) > 1 and not any(old.labels.index.keys() & row for row in train.labels):
        reporter.notice(f"None of the labels is one of the model's, so all are added: {names}")
    elif added:
        reporter.say(f"New labels: {names}")


def continue_from(
    old: Model,
    train: Examples,
    form: str,
    columns: list[Label],
    dev: Any,
    choices: Choices,
    workers: int,
    reporter: Reporter,
) -> Model:
    known = _check(old, choices, form, dev)
    corpus = Corpus.read(known.tokenizer, train.texts, old.max_length, workers)
    if not len(corpus.texts.ids):
        raise ValueError("the training texts have no tokens")
    reporter.tell_of_cut_texts(corpus.texts.cut, len(train.texts), old.max_length)
    labels, new = merged_labels(old.labels, train.labels, columns), _new_vocabulary(corpus, choices)
    if (len(known) + len(new)) * len(labels.classes) > _MOST_WEIGHTS:
        raise ValueError(
            f"{len(known) + len(new):,} tokens and pairs times {len(labels.classes):,} classes is "
            f"over start_from's limit of {_MOST_WEIGHTS:,}; train anew on all the rows"
        )
    judges = None if dev is None else read_dev(dev, labels, reporter)
    model = widened(old, new, labels)
    _announce(old, model, train, reporter)
    objective = Objective(labels, Answers.of(train, labels), 0.0, choices["class_weight"])
    arrays = learn(model, old, train, objective, workers, choices["seed"])
    model = replace(model, arrays=arrays)
    if judges is not None:
        before = _logits(old, judges, workers)
        scored = Scored(_logits(model, judges, workers), Answers.of(judges, labels))
        if choices["cutoffs"] == "f1":
            labels = with_cutoffs(scored, objective, reporter)
        shares = (
            np.mean([set(a) == set(b) for a, b in zip(found, judges.labels, strict=True)])
            for found in (old.labels.decide(before), labels.decide(scored.logits))
        )
        reporter.say("Dev accuracy: {:.2%} before, {:.2%} after".format(*shares))
    return replace(model, labels=labels)


def _logits(model: Model, examples: Examples, workers: int) -> Floats:
    return np.concatenate(list(model.logits(examples.texts, workers)))
