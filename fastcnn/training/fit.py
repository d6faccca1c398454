"""From texts and labels to a trained model."""

import dataclasses
import hashlib
from collections.abc import Sequence
from os import PathLike
from typing import Any

import torch

from fastcnn.datafiles.lines import entries, read_utf8_lines
from fastcnn.datafiles.vectors import read_vectors
from fastcnn.networks.architecture import TEXTCNN
from fastcnn.networks.build import as_arrays
from fastcnn.runtime.examples import read_examples
from fastcnn.runtime.labels import Labels
from fastcnn.runtime.model import Model
from fastcnn.text.alphabet import CharEncoder
from fastcnn.text.ragged import Ragged
from fastcnn.text.segmenters import unmatchable_words
from fastcnn.text.tokenizer import CUSTOM, Tokenizer, is_unspaced
from fastcnn.text.vocabulary import RESERVED, Corpus, Vocabulary
from fastcnn.training.characters import CharacterLearner
from fastcnn.training.learner import Learner, TextCNNLearner
from fastcnn.training.loop import Split, Trainer, seed_torch
from fastcnn.training.objective import Objective
from fastcnn.training.presets import default_dev_fraction, default_settings
from fastcnn.training.recipe import Recipe, overridden
from fastcnn.training.session import Session
from fastcnn.training.splits import hold_out, read_dev, with_text


def _entries(source: Any) -> list[str]:
    if isinstance(source, str | PathLike):
        return entries(read_utf8_lines(source))
    return sorted(source) if isinstance(source, set | frozenset) else list(source)


def _tokenizer(recipe: Recipe, texts: Sequence[str]) -> Tokenizer:
    stop_words = _entries(recipe.stop_words)
    # Unless single spaces part them, jieba takes a word's count and tag for more of the word.
    dictionary = [" ".join(entry.split()) for entry in _entries(recipe.user_dictionary)]
    if callable(recipe.tokenizer):
        return Tokenizer(CUSTOM, stop_words, dictionary, recipe.tokenizer)
    name = recipe.tokenizer
    if name is None and (dictionary or is_unspaced(texts)):
        # A dictionary, or stop words longer than a character, only mean something for words.
        name = "jieba" if dictionary or any(len(word) > 1 for word in stop_words) else "char"
    return Tokenizer(name or "english", stop_words, dictionary)


def _prepare_textcnn(
    recipe: Recipe, given: dict[str, Any] | None, train: list[str], labels: Labels, session: Session
) -> tuple[Learner, Vocabulary, Ragged]:
    """Unless `given` is None, the data chooses the settings that are not among those."""
    tokenizer = _tokenizer(recipe, train)
    if tokenizer.dictionary and (words := unmatchable_words(tokenizer.dictionary)):
        session.notice(
            f"jieba cuts at spaces and most marks, so it never finds {len(words):,} of the "
            f"dictionary's entries: {', '.join(map(repr, words[:20]))}"
        )
    corpus = Corpus.read(tokenizer, train, recipe.max_length, session.workers)
    if not len(corpus.texts.ids):
        raise ValueError("the training texts have no tokens")
    if given is not None:
        defaults = default_settings(len(train), float(corpus.texts.lengths.mean()), labels.is_multi)
        recipe = dataclasses.replace(recipe, **overridden(defaults, given))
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
    recipe: Recipe, train: list[str], labels: Labels, session: Session
) -> tuple[Learner, CharEncoder, Ragged]:
    if recipe.pinyin is None and is_unspaced(train):
        recipe = dataclasses.replace(recipe, pinyin="plain")
    pinyin: Any = recipe.pinyin
    encoder = CharEncoder(length=recipe.max_length, pinyin=pinyin)
    architecture = {
        "family": recipe.model,
        "alphabet_size": encoder.alphabet_size,
        "num_classes": len(labels.classes),
        "length": recipe.max_length,
        "dropout": recipe.dropout,
    }
    texts = encoder.encode_ragged(train)
    if 5 * (texts.ids != 0).sum() < sum(min(len(text), recipe.max_length) for text in train):
        raise ValueError(
            f"{recipe.model} reads Latin letters and Chinese, of which these texts have too few; "
            f"use the model {TEXTCNN}"
        )
    return CharacterLearner(recipe, architecture, session.device), encoder, texts


def _fingerprint(learner: Learner, splits: Sequence[Split], session: Session) -> str:
    recipe = learner.recipe
    facts = (recipe.as_record(), recipe.class_weight, learner.architecture, session.cluster.size)
    digest = hashlib.sha256(repr(facts).encode())
    for split in splits:
        for array in (split.texts.ids, split.texts.lengths, split.truth.ids, split.truth.lengths):
            digest.update(array.data)
    return digest.hexdigest()


def fit(
    texts: Any,
    labels: Any,
    dev: Any,
    given: dict[str, Any],
    automatic: bool,
    session: Session,
    predict_on: str | None,
) -> Model:
    """Train by the `given` settings; if `automatic`, the data chooses a TextCNN's other ones."""
    train, form, columns = read_examples(texts, labels)
    train = with_text(train, session)
    classes = Labels.of(train.labels, form, columns)
    is_textcnn = given.get("model", TEXTCNN) == TEXTCNN
    if automatic and is_textcnn:
        given = {"dev_fraction": default_dev_fraction(len(train.texts)), **given}
    recipe = Recipe(**given)
    if dev is None:
        train, held_out = hold_out(train, recipe.dev_fraction, recipe.seed)
    else:
        held_out = read_dev(dev, classes, session)
    session.say(
        f"{len(classes.classes):,} {'labels, several to a text' if classes.is_multi else 'classes'}"
        f"; {len(train.texts):,} rows to train on, {len(held_out.texts):,} "
        f"{'held out ' if dev is None else ''}for dev; device {session.device}"
    )

    device = session.device
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        seed_torch(recipe.seed, device)
        encoder: Vocabulary | CharEncoder
        if is_textcnn:
            learner, encoder, ids = _prepare_textcnn(
                recipe, given if automatic else None, train.texts, classes, session
            )
            dev_ids = encoder.encode(held_out.texts, learner.recipe.max_length, session.workers)
        else:
            learner, encoder, ids = _prepare_character_model(recipe, train.texts, classes, session)
            dev_ids = encoder.encode_ragged(held_out.texts)
        if cut := ids.cut + dev_ids.cut:
            session.notice(
                f"{cut:,} of {len(ids) + len(dev_ids):,} texts are longer than max_length "
                f"({learner.recipe.max_length:,}), and their ends are not read"
            )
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
    parts = (architecture, as_arrays(learner.weights()), classes, recipe.as_record(), history)
    return Model(encoder, recipe.max_length, *parts, device=predict_on)
