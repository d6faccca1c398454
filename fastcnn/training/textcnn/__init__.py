"""The TextCNN family: from training texts to a vocabulary, a recipe and a learner."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

from fastcnn.datafiles.lines import entries, read_utf8_lines
from fastcnn.networks.architecture import TEXTCNN
from fastcnn.runtime.labels import Labels
from fastcnn.text.ragged import Ragged
from fastcnn.text.segmenters import unmatchable_words
from fastcnn.text.tokenizer import CUSTOM, Tokenizer, is_unspaced
from fastcnn.text.vocabulary import RESERVED, Corpus
from fastcnn.training.machine import Machine
from fastcnn.training.recipe import Choices
from fastcnn.training.reporter import Reporter
from fastcnn.training.textcnn.first_weights import first_weights
from fastcnn.training.textcnn.learner import TextCNNLearner
from fastcnn.training.textcnn.pretrained import Pretrained, with_pretrained
from fastcnn.training.textcnn.pretrained.words import Words

MOST_LINEAR_WEIGHTS = 20_000_000  # in a linear term that was not asked for


def _entries(source: Any) -> list[str]:
    if isinstance(source, str | PathLike):
        return entries(read_utf8_lines(source))
    return sorted(source) if isinstance(source, set | frozenset) else list(source)


def _tokenizer(choices: Choices, texts: Sequence[str]) -> Tokenizer:
    name, stop_words = choices["tokenizer"], _entries(choices["stop_words"])
    # Unless single spaces part them, jieba takes a word's count and tag for more of the word.
    dictionary = [" ".join(entry.split()) for entry in _entries(choices["user_dictionary"])]
    if callable(name):
        return Tokenizer(CUSTOM, stop_words, dictionary, name)
    if name is None and (dictionary or is_unspaced(texts)):
        # A dictionary, or stop words longer than a character, only mean something for words.
        name = "jieba" if dictionary or any(len(word) > 1 for word in stop_words) else "char"
    return Tokenizer(name or "english", stop_words, dictionary)


def prepare(
    choices: Choices,
    texts: list[str],
    later_texts: list[str],
    labels: Labels,
    machine: Machine,
    reporter: Reporter,
) -> tuple[TextCNNLearner, Ragged, Pretrained | None]:
    """The learner, the ids of `texts`, and any vectors. The vocabulary covers `later_texts` too."""
    tokenizer = _tokenizer(choices, texts)
    if tokenizer.dictionary and (lost := unmatchable_words(tokenizer.dictionary)):
        reporter.notice(
            f"jieba cuts at spaces and most marks, so it never finds {len(lost):,} of the "
            f"dictionary's entries: {', '.join(map(repr, lost[:20]))}"
        )
    corpus = Corpus.read(tokenizer, texts + later_texts, choices["max_length"], machine.workers)
    if not len(corpus.texts.ids):
        raise ValueError("the training texts have no tokens")
    choices.suit_texts(
        len(corpus.texts), len(corpus.texts.ids), len(corpus.tokens), labels.is_multi
    )
    found: dict[str, Any] = {} if tokenizer.name == CUSTOM else {"tokenizer": tokenizer.name}

    pairs = 0 if choices["embedding"] == "frozen" else choices["max_pairs"]
    limits = (choices["min_count"], choices["max_tokens"], choices["pair_min_count"], pairs)
    vocabulary, ids = corpus.vocabulary(*limits)
    later_cut = vocabulary.encode(later_texts, choices["max_length"], machine.workers).cut
    ids = replace(ids.part(slice(0, len(texts))), cut=ids.cut - later_cut)
    if not (known := len(vocabulary.tokens) - len(RESERVED)):
        raise ValueError(f"no token occurs {choices['min_count']} times; lower min_count")
    reporter.say(
        f"Tokenizer {tokenizer.name}: {known:,} tokens and {len(vocabulary.pairs):,} pairs"
    )

    pretrained, most_unseen = None, choices["max_unseen"]
    if choices["linear_share"] and not choices.is_given("linear_share"):
        if (room := MOST_LINEAR_WEIGHTS // len(labels.classes) - len(vocabulary)) < 0:
            found["linear_share"] = 0.0
        else:
            most_unseen = min(most_unseen, room)  # the linear term is worth more than they are
    if choices.is_pretrained:
        words = Words(vocabulary, corpus.tokens, most_unseen, choices["max_tokens"], pairs)
        vocabulary, pretrained = with_pretrained(words, ids, choices, reporter)
        pretrained = machine.from_first(pretrained)  # another machine may find other directions
        ids, found["embed_dim"] = words.renumbered(ids, vocabulary), pretrained.vectors.shape[1]

    recipe = choices.recipe(**found)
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
    weights = first_weights(recipe, architecture, vocabulary, ids, pretrained)
    return TextCNNLearner(recipe, architecture, vocabulary, weights, machine), ids, pretrained
