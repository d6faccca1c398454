"""Pretrained word vectors."""

import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fastcnn.text.files import StrPath, read_lines
from fastcnn.text.lexicon import fold

Vectors = NDArray[np.float32]


def read_vectors(
    path: StrPath, tokens: Sequence[str], words: StrPath | None = None, encoding: str | None = None
) -> tuple[Vectors, NDArray[np.bool_]]:
    """One vector for each of `tokens`, zero where the file has none, and which were found.

    The file is word2vec or GloVe text, gzipped or not, or an .npz with an `embeddings` matrix.
    The words of its rows are a `words` array in it, or the lines of the file `words`.
    """
    rows = {token: row for row, token in enumerate(tokens)}
    found = np.zeros(len(tokens), bool)
    table = None
    is_npz = Path(path).suffix == ".npz"
    entries = _npz_entries(path, words, encoding) if is_npz else _text_entries(path, encoding)
    for place, word, values in entries:
        if table is None:
            table = np.zeros((len(tokens), len(values)), np.float32)
        token = fold(word)
        row = rows.get(token)
        # "Apple" stands in for "apple" only until "apple" itself comes.
        if row is None or (found[row] and token != word):
            continue
        try:
            table[row] = values
        except ValueError:
            table[row] = np.nan
        if not np.isfinite(table[row]).all():
            raise ValueError(f"{place}: the vector of {word!r} holds something that is no number")
        found[row] = True
    if table is None or not found.any():
        raise ValueError(f"{path} has a vector for none of the tokens; is it for this tokenizer?")
    return table, found


def _text_entries(path: StrPath, encoding: str | None) -> Iterator[tuple[str, str, Sequence]]:
    width = 0
    for number, line in enumerate(read_lines(path, encoding), 1):
        fields = line.rstrip().replace("\t", " ").split(" ")
        if fields == [""]:
            continue
        if not width and len(fields) == 2 and all(field.isdigit() for field in fields):
            width = int(fields[1])
            continue
        if len(fields) < 2:
            raise ValueError(f"{path}, line {number}: expected a word and its numbers")
        width = width or len(fields) - 1
        extra = len(fields) - 1 - width
        # Some published files have words with spaces in them, which match no token.
        if extra > 0 and not fields[extra].lstrip("-").replace(".", "", 1).isdigit():
            continue
        if extra:
            raise ValueError(
                f"{path}, line {number}: expected {width} numbers, found {width + extra}"
            )
        yield f"{path}, line {number}", fields[0], fields[1:]


def _npz_entries(
    path: StrPath, words: StrPath | None, encoding: str | None
) -> Iterator[tuple[str, str, Sequence]]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            matrix = archive["embeddings"]
            names = archive["words"].tolist() if "words" in archive else None
    except (KeyError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not an .npz with an 'embeddings' matrix: {error}") from None
    if words is not None:
        if Path(words).suffix == ".pkl":
            raise ValueError(f"{words}: pickles are never read; list the words one to a line")
        names = list(read_lines(words, encoding))
    if names is None:
        raise ValueError(f"{path} does not name its rows; list their words with --vector-words")
    if matrix.ndim != 2 or len(names) != len(matrix):
        raise ValueError(f"{path} has shape {matrix.shape}, but there are {len(names)} words")
    for row, (word, values) in enumerate(zip(names, matrix, strict=True)):
        yield f"{path}, row {row}", word, values
