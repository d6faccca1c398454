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


def _pieces_of(tokenizer: Any, word: str) -> list[int]:
    """As in running text, after a space. The batch call would start threads, which forks upset."""
    return tokenizer.encode(f" {word}", add_special_tokens=False).ids


def _whole_words(tokenizer: Any, spellings: list[str], words: Words) -> Iterator[tuple[str, int]]:
    """The pieces that are words in the texts' scripts. An encoder lists the commonest first."""
    counts = Counter(map(_script_of, words.own))
    scripts = {None, *(s for s in counts if counts[s] >= _LEAST_SCRIPT_SHARE * len(words.own))}
    for piece, spelling in enumerate(spellings):
        if not spelling or _script_of(spelling) not in scripts:
            continue
        # The "ing" that ends a word is not the piece that " ing" gives.
        if is_unspaced(spelling[0]) or _pieces_of(tokenizer, spelling) == [piece]:
            yield spelling, piece


def _spellings(tokenizer: Any, count: int) -> list[str]:
    """Each piece's text; none for a special one such as [UNK], or for some bytes of a character."""
    texts = (tokenizer.decode([piece]).strip() for piece in range(count))
    return ["" if "\N{REPLACEMENT CHARACTER}" in text else text for text in texts]


def _is_spelled_out(word: str, pieces: int) -> bool:
    """An English encoder has the letters of Greek or Russian, which say nothing of a word."""
    is_other_alphabet = not word.isascii() and not is_unspaced(word[0])
    return is_other_alphabet and len(word) > 3 and pieces > 0.7 * len(word)


def encoder_vectors(encoder: StrPath, words: Words) -> dict[str, Floats]:
    """A word that is one piece gets its row, and any other of the texts' the mean of its pieces."""
    tokenizer, table = read_encoder(encoder)
    spellings = _spellings(tokenizer, min(tokenizer.get_vocab_size(), len(table)))
    rows: dict[str, list[int]] = {}
    for spelling, piece in _whole_words(tokenizer, spellings, words):
        word = fold(compose(spelling))
        if word not in rows:
            if words.take(word):
                rows[word] = [piece]
        elif spelling == word != spellings[rows[word][0]]:
            rows[word] = [piece]  # "Apple" stood in for "apple" until now
    for word in words.own:
        if word not in rows and not words.is_pair(word):
            pieces = _pieces_of(tokenizer, word)
            known = [piece for piece in pieces if piece < len(spellings) and spellings[piece]]
            if known and not _is_spelled_out(word, len(known)):
                rows[word] = known
    vectors = {word: table[pieces].mean(0, np.float32) for word, pieces in rows.items()}
    if not all(np.isfinite(vector).all() for vector in vectors.values()):
        raise ValueError(f"the encoder {encoder} holds NaN or infinity")
    return vectors
