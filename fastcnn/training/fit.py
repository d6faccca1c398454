"""From texts and labels to a trained model."""

import dataclasses
import hashlib
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import torch

from fastcnn.pipeline.labels import Label, Labels, as_list, label_rows
from fastcnn.pipeline.model import TEXTCNN, Model, build_network, encode_characters
from fastcnn.text.alphabet import CharEncoder
from fastcnn.text.files import entries, read_utf8_lines
from fastcnn.text.tokenizer import CUSTOM, Tokenizer, is_unspaced
from fastcnn.text.vectors import read_vectors
from fastcnn.text.vocabulary import RESERVED, Corpus, Ragged, Vocabulary
from fastcnn.training.characters import CharacterLearner
from fastcnn.training.learner import Learner, TextCNNLearner
from fastcnn.training.loop import Session, Split, Trainer, seed_torch
from fastcnn.training.objective import Objective
from fastcnn.training.recipe import Recipe, default_dev_fraction, default_settings


@dataclass(frozen=True)
class Examples:
    texts: list[str]
    labels: list[list[Label]]

    def take(self, rows: Sequence[int]) -> "Examples":
        return Examples([self.texts[row] for row in rows], [self.labels[row] for row in rows])


def read_examples(texts: Any, labels: Any) -> tuple[Examples, str, int]:
    """The examples, with the labels' form and width as `label_rows` gives them."""
    texts = as_list(texts, "texts")
    rows, form, width = label_rows(labels)
    if len(texts) != len(rows):
        raise ValueError(f"there are {len(texts):,} texts but {len(rows):,} labels")
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(f"text {index} is {text!r:.40}, not a str")
    return Examples(texts, rows), form, width


def hold_out(examples: Examples, fraction: float, seed: int) -> tuple[Examples, Examples]:
    """A train and a dev split with the classes in proportion. Every label stays in train."""
    order = np.random.default_rng(seed).permutation(len(examples.texts)).tolist()
    order.sort(key=examples.labels.__getitem__)
    train: list[int] = []
    dev: list[int] = []
    seen: set[Label] = set()
    for place, row in enumerate(order):
        if len(dev) < int((place + 1) * fraction) and seen.issuperset(examples.labels[row]):
            dev.append(row)
        else:
            train.append(row)
            seen.update(examples.labels[row])
    return examples.take(sorted(train)), examples.take(sorted(dev))


def _notice(session: Session, message: str) -> None:
    """What the user should know even when not asking for progress."""
    if session.log:
        session.say(message)
    else:
        warnings.warn(message, stacklevel=5)


def _usable_dev(dev: Examples, labels: Labels, session: Session) -> Examples:
    if not labels.is_multi and any(len(row) != 1 for row in dev.labels):
        raise ValueError("the training texts have one label each, but a dev text does not")
    unseen = {label for row in dev.labels for label in row} - labels.index.keys()
    if unseen:
        usable = [row for row, found in enumerate(dev.labels) if unseen.isdisjoint(found)]
        names = ", ".join(sorted(map(repr, unseen))[:10])
        if not usable:
            raise ValueError(f"none of the dev labels occurs in training: {names}")
        left_out = len(dev.texts) - len(usable)
        _notice(session, f"Left out {left_out:,} dev rows with labels not in training: {names}")
        return dev.take(usable)
    return dev


def _entries(source: Any) -> list[str]:
    if isinstance(source, str | PathLike):
        return entries(read_utf8_lines(source))
    return sorted(source) if isinstance(source, set | frozenset) else list(source)


def _tokenizer(recipe: Recipe, texts: Sequence[str]) -> Tokenizer:
    stop_words, dictionary = _entries(recipe.stop_words), _entries(recipe.user_dictionary)
    if callable(recipe.tokenizer):
        return Tokenizer(CUSTOM, stop_words, dictionary, recipe.tokenizer)
    name = recipe.tokenizer
    if name is None and (dictionary or is_unspaced(texts)):
        # A dictionary, or stop words longer than a character, only mean something for words.
        name = "jieba" if dictionary or any(len(word) > 1 for word in stop_words) else "char"
    return Tokenizer(name or "english", stop_words, dictionary)


def _prepare_textcnn(
    given: dict[str, Any], automatic: bool, train: list[str], labels: Labels, session: Session
) -> tuple[Learner, Vocabulary, Ragged]:
    recipe = Recipe(**given)
    corpus = Corpus.read(_tokenizer(recipe, train), train, recipe.max_length, session.workers)
    if not len(corpus.texts.ids):
        raise ValueError("the training texts have no tokens")
    if automatic:
        mean_length = float(corpus.texts.lengths.mean())
        recipe = Recipe(**{**default_settings(len(train), mean_length, labels.is_multi), **given})
    if corpus.tokenizer.name != CUSTOM:
        recipe = dataclasses.replace(recipe, tokenizer=corpus.tokenizer.name)
    pairs = 0 if recipe.embedding == "frozen" else recipe.max_pairs
    limits = (recipe.min_count, recipe.max_tokens, recipe.pair_min_count, pairs)
    vocabulary, texts = corpus.vocabulary(*limits)
    known = len(vocabulary.tokens) - len(RESERVED)
    if not known:
        raise ValueError(f"no token occurs {recipe.min_count} times; lower min_count")
    session.say(
        f"Tokenizer {corpus.tokenizer.name}: {known:,} tokens and {len(vocabulary.pairs):,} pairs"
    )
    vectors = None
    if recipe.vectors is not None:
        vectors = read_vectors(recipe.vectors, vocabulary.tokens, recipe.vector_words)
        table, found = vectors
        recipe = dataclasses.replace(recipe, embed_dim=table.shape[1])
        covered = found[vocabulary.first_tokens()[texts.ids]].mean()
        session.say(
            f"{recipe.vectors}: vectors of {table.shape[1]} for {found.sum():,} of {known:,} "
            f"tokens, covering {covered:.1%} of the text"
        )
    architecture = {
        "family": TEXTCNN,
        "vocab_size": len(vocabulary),
        "embed_dim": recipe.embed_dim,
        "num_classes": len(labels.classes),
        "kernel_sizes": recipe.kernel_sizes,
        "num_filters": recipe.num_filters,
        "padding": [min(recipe.padding, width - 1) for width in recipe.kernel_sizes],
        "dropout": recipe.dropout,
    }
    learner = TextCNNLearner(recipe, architecture, session.device, vocabulary, vectors)
    return learner, vocabulary, texts


def _prepare_character_model(
    given: dict[str, Any], train: list[str], labels: Labels, session: Session
) -> tuple[Learner, CharEncoder, Ragged]:
    recipe = Recipe(**{"pinyin": "plain" if is_unspaced(train) else None, **given})
    pinyin: Any = recipe.pinyin
    encoder = CharEncoder(length=recipe.max_length, pinyin=pinyin)
    architecture = {
        "family": recipe.model,
        "alphabet_size": encoder.alphabet_size,
        "num_classes": len(labels.classes),
        "length": recipe.max_length,
        "dropout": recipe.dropout,
    }
    learner = CharacterLearner(recipe, architecture, session.device)
    return learner, encoder, encode_characters(encoder, train)


def _fingerprint(learner: Learner, splits: Sequence[Split], session: Session) -> str:
    recipe = learner.recipe
    facts = (recipe.as_record(), recipe.class_weight, learner.architecture, session.cluster.size)
    digest = hashlib.sha256(repr(facts).encode())
    for split in splits:
        for array in (split.texts.ids, split.texts.lengths, split.truth.ids, split.truth.lengths):
            digest.update(array.data)
    return digest.hexdigest()


def fit(
    texts: Any, labels: Any, dev: Any, given: dict[str, Any], automatic: bool, session: Session
) -> Model:
    """Train by the `given` settings; if `automatic`, the data chooses a TextCNN's other ones."""
    train, form, width = read_examples(texts, labels)
    filled = [row for row, text in enumerate(train.texts) if text and not text.isspace()]
    if empty := len(train.texts) - len(filled):
        _notice(session, f"Left out {empty:,} training rows with empty text")
        train = train.take(filled)
    classes = Labels.of(train.labels, form, width)
    is_textcnn = given.get("model", TEXTCNN) == TEXTCNN
    if automatic and is_textcnn:
        given = {"dev_fraction": default_dev_fraction(len(train.texts)), **given}
    first = Recipe(**given)
    if dev is None:
        train, held_out = hold_out(train, first.dev_fraction, first.seed)
    else:
        held_out = _usable_dev(read_examples(*dev)[0], classes, session)
    session.say(
        f"{len(classes.classes):,} {'labels, several to a text' if classes.is_multi else 'classes'}"
        f"; {len(train.texts):,} rows to train on, {len(held_out.texts):,} "
        f"{'held out ' if dev is None else ''}for dev; device {session.device}"
    )

    device = session.device
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        seed_torch(first.seed, device)
        encoder: Vocabulary | CharEncoder
        if is_textcnn:
            learner, encoder, ids = _prepare_textcnn(
                given, automatic, train.texts, classes, session
            )
            dev_ids = encoder.encode(held_out.texts, learner.recipe.max_length, session.workers)
        else:
            learner, encoder, ids = _prepare_character_model(given, train.texts, classes, session)
            dev_ids = encode_characters(encoder, held_out.texts)
        splits = (
            Split(ids, classes.encode(train.labels)),
            Split(dev_ids, classes.encode(held_out.labels)),
        )
        recipe, architecture = learner.recipe, learner.architecture
        objective = Objective(recipe, classes, splits[0].truth, device)
        if classes.is_multi:
            # Most labels are absent from most texts, which the first steps need not learn.
            learner.output_layer.bias.data.copy_(objective.priors.logit())
        trainer = Trainer(learner, objective, *splits, session)
        history = trainer.run(_fingerprint(learner, splits, session))
    network = build_network(architecture, learner.weights()).to(device)
    records = (recipe.as_record(), history)
    return Model(
        encoder, recipe.max_length, architecture, network, classes, *records, device=device
    )
