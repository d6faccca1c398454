"""Vectors for words, from the table that an encoder has for its own pieces of words."""

import functools
import unicodedata
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastcnn.datafiles.encoders import read_encoder
from fastcnn.datafiles.lines import StrPath
from fastcnn.runtime.scorer import Floats
from fastcnn.text.composition import compose
from fastcnn.text.lexicon import fold, is_unspaced
from fastcnn.training.textcnn.pretrained.words import Words

_LEAST_SCRIPT_SHARE = 0.01  # of the training texts' distinct words


@functools.cache
def _script(letter: str) -> str:
    return unicodedata.name(letter, "").partition(" ")[0]


def _script_of(word: str) -> str | None:
    """Such as LATIN or CJK; None for a word without letters."""
    return next((_script(letter) for letter in word if letter.isalpha()), None)


def _pieces_of(tokenizer: Any, words: list[str]) -> list[list[int]]:
    """As in running text, after a space."""
    encodings = tokenizer.encode_batch([f" {word}" for word in words], add_special_tokens=False)
    return [encoding.ids for encoding in encodings]


def _whole_words(tokenizer: Any, spellings: list[str], words: Words) -> Iterator[tuple[str, int]]:
    """The pieces that are words in the texts' scripts. An encoder lists the commonest first."""
    counts = Counter(map(_script_of, words.own))
    scripts = {None, *(s for s in counts if counts[s] >= _LEAST_SCRIPT_SHARE * len(words.own))}
    ids = [n for n, word in enumerate(spellings) if word and _script_of(word) in scripts]
    for n, pieces in zip(ids, _pieces_of(tokenizer, [spellings[n] for n in ids]), strict=True):
        # The "ing" that ends a word is not the piece that " ing" gives.
        if pieces == [n] or is_unspaced(spellings[n][0]):
            yield spellings[n], n


def encoder_vectors(encoder: StrPath, words: Words) -> dict[str, Floats]:
    """A word that is one piece gets its row, and any other of the texts' the mean of its pieces."""
    tokenizer, table = read_encoder(encoder)
    every_id = [[n] for n in range(min(tokenizer.get_vocab_size(), len(table)))]
    spellings = [word.strip() for word in tokenizer.decode_batch(every_id)]  # "" if special
    rows: dict[str, list[int]] = {}
    for spelling, piece in _whole_words(tokenizer, spellings, words):
        word = fold(compose(spelling))
        # "Apple" stands in for "apple" only until "apple" itself comes.
        if word == spelling != spellings[rows[word][0]] if word in rows else words.take(word):
            rows[word] = [piece]
    others = [word for word in words.own if word not in rows and not words.is_pair(word)]
    for word, pieces in zip(others, _pieces_of(tokenizer, others), strict=True):
        if known := [piece for piece in pieces if piece < len(spellings) and spellings[piece]]:
            rows[word] = known
    vectors = {word: table[pieces].mean(0, np.float32) for word, pieces in rows.items()}
    if not all(np.isfinite(vector).all() for vector in vectors.values()):
        raise ValueError(f"the encoder {encoder} holds NaN or infinity")
    return vectors
