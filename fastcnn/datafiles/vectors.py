"""Pretrained word vectors."""

import contextlib
import re
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastcnn.datafiles.lines import StrPath, data_suffix, read_utf8_lines
from fastcnn.text.composition import compose
from fastcnn.text.lexicon import fold

Vector = NDArray[np.float32]
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e-?\d+)?$")


def read_vectors(
    path: StrPath, is_wanted: Callable[[str], bool], words: StrPath | None = None
) -> dict[str, Vector]:
    """The vectors of the wanted words, which are folded as tokens are, in the file's order.

    The file is word2vec or GloVe text, gzipped or not, or an .npz with an `embeddings` matrix.
    The words of its rows are a `words` array in it, or the lines of the file `words`.
    """
    found: dict[str, Vector] = {}
    is_npz = Path(path).suffix.lower() == ".npz"
    if data_suffix(path) in (".bin", ".npy", ".pkl"):
        raise ValueError(f"{path} is binary; save the vectors as word2vec text or as .npz")
    if words is not None and not is_npz:
        raise ValueError(f"{path} names its own words; vector_words is for an .npz")
    entries = _npz_entries(path, words) if is_npz else _text_entries(path)
    for place, word, values in entries:
        token = fold(compose(word)).strip()
        # "Apple" stands in for "apple" only until "apple" itself comes.
        if not (token == word if token in found else is_wanted(token)):
            continue
        try:
            vector = np.array(values.split(" ") if isinstance(values, str) else values, np.float32)
        except ValueError:
            vector = np.array([np.nan], np.float32)
        if not np.isfinite(vector).all():
            raise ValueError(f"{place}: the vector of {word!r} holds something that is no number")
        found[token] = vector
    return found


def _text_entries(path: StrPath) -> Iterator[tuple[str, str, Any]]:
    """The numbers are left as one string, since most lines' words are not wanted."""
    width = 0
    for number, line in enumerate(read_utf8_lines(path), 1):
        line = line.rstrip().replace("\t", " ")
        if "  " in line or line.startswith(" "):
            line = " ".join(filter(None, line.split(" ")))
            if line.count(" ") + 1 == width and _NUMBER.match(line.partition(" ")[0]):
                continue  # the word is a space
        word, _, values = line.partition(" ")
        place, count = f"{path}, line {number}", values.count(" ") + 1
        if not width and word.isdecimal() and values.isdecimal():
            width = int(values)
        elif word and not values:
            raise ValueError(f"{place}: expected a word and its numbers")
        elif values and count == (width := width or count):
            yield place, word, values
        # Some published files have words with spaces in them, which match no token.
        elif values and (count < width or _NUMBER.match(values.split(" ")[-width - 1])):
            raise ValueError(f"{place}: expected {width} numbers, found {count}")


def _npz_entries(path: StrPath, words: StrPath | None) -> Iterator[tuple[str, str, Any]]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            matrix = archive["embeddings"]
            names = None
            with contextlib.suppress(KeyError, ValueError):  # absent, or pickled
                names = archive["words"].tolist()
    except (KeyError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not an .npz with an 'embeddings' matrix: {error}") from None
    if words is not None:
        if Path(words).suffix == ".pkl":
            raise ValueError(f"{words}: pickles are never read; list the words one to a line")
        names = list(read_utf8_lines(words))
    if names is None:
        raise ValueError(
            f"{path} does not name its rows, or only in a pickle; list them with --vector-words"
        )
    if matrix.ndim != 2 or len(names) != len(matrix):
        raise ValueError(f"{path} has shape {matrix.shape}, but there are {len(names)} words")
    for row, (word, values) in enumerate(zip(names, matrix, strict=True)):
        yield f"{path}, row {row}", word, values
