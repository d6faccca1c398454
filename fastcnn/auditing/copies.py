"""Rows that have the same text, but for letter case, character width and spaces."""

from collections import Counter
from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastcnn.runtime.labels import Label
from fastcnn.text.composition import compose
from fastcnn.text.lexicon import fold

Numbers = NDArray[np.int64]


class Overlap(NamedTuple):
    """The indexes of one text's copies among the test texts, and among the training texts."""

    test: list[int]
    training: list[int]


def _digest(text: str) -> int:
    """0 for an empty text. Two of a million others share their 64 bits once in 30 million files."""
    plain = fold(compose(text)).replace(" ", "").encode()
    return (
        int.from_bytes(blake2b(plain, digest_size=8).digest(), "big", signed=True) if plain else 0
    )


def digests(texts: Sequence[str]) -> Numbers:
    return np.fromiter(map(_digest, texts), np.int64, len(texts))


def _rows_by_digest(own: Numbers, wanted: Numbers) -> dict[int, list[int]]:
    rows = np.flatnonzero(np.isin(own, wanted) & (own != 0))
    found: dict[int, list[int]] = {}
    for row, digest in zip(rows.tolist(), own[rows].tolist(), strict=True):
        found.setdefault(digest, []).append(row)
    return found


def conflicts(own: Numbers, labels: Sequence[list[Label]]) -> list[list[int]]:
    """The rows of each text that is labelled in several ways. Its rarest way comes first."""
    distinct, counts = np.unique(own, return_counts=True)
    found = []
    for rows in _rows_by_digest(own, distinct[counts > 1]).values():
        ways = [frozenset(labels[row]) for row in rows]
        if len(votes := Counter(ways)) > 1:
            found.append([row for _, row in sorted(zip(map(votes.get, ways), rows, strict=True))])
    return found


def overlaps(training: Numbers, test: Numbers) -> list[Overlap]:
    in_training = _rows_by_digest(training, test)
    return [
        Overlap(rows, in_training[key]) for key, rows in _rows_by_digest(test, training).items()
    ]
