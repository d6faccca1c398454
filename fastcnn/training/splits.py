"""The examples to train on, and those to judge by."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastcnn.runtime.examples import Examples, read_examples
from fastcnn.runtime.labels import Label, Labels, as_list
from fastcnn.text.ragged import Ragged
from fastcnn.training.reporter import Reporter


@dataclass(frozen=True)
class Answers:
    """Each row's class numbers, and how much the row counts."""

    truth: Ragged
    weights: NDArray[np.float32]

    @classmethod
    def of(cls, examples: Examples, labels: Labels) -> "Answers":
        ones = np.ones(len(examples.labels), np.float32)
        weights = ones if examples.weights is None else examples.weights
        return cls(labels.encode(examples.labels), weights)

    def __add__(self, other: "Answers") -> "Answers":
        return Answers(self.truth + other.truth, np.append(self.weights, other.weights))

    def take(self, rows: NDArray[np.int64]) -> "Answers":
        return Answers(self.truth.take(rows), self.weights[rows])


@dataclass(frozen=True)
class Split:
    """Examples as numbers."""

    texts: Ragged
    answers: Answers

    def __len__(self) -> int:
        return len(self.texts)

    def __add__(self, other: "Split") -> "Split":
        return Split(self.texts + other.texts, self.answers + other.answers)

    def take(self, rows: NDArray[np.int64]) -> "Split":
        return Split(self.texts.take(rows), self.answers.take(rows))


def weighted(train: Examples, sample_weight: Any) -> Examples:
    """Without the rows of weight 0, and with the others' weights at a mean of 1."""
    if sample_weight is None:
        return train
    try:
        weights = np.array(as_list(sample_weight, "sample_weight"), np.float64)
    except ValueError as error:
        raise ValueError(f"sample_weight must hold numbers: {error}") from None
    if weights.shape != (len(train.texts),):
        raise ValueError(
            f"there are {len(train.texts):,} texts but {weights.size:,} sample weights"
        )
    if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any()):
        raise ValueError("sample_weight must be finite, never negative, and not all zero")
    weights /= weights.max()
    weights /= weights[weights > 0].mean()
    return replace(train, weights=weights.astype(np.float32)).take(weights.nonzero()[0].tolist())


def with_text(train: Examples, reporter: Reporter) -> Examples:
    filled = [row for row, text in enumerate(train.texts) if text and not text.isspace()]
    if empty := len(train.texts) - len(filled):
        reporter.notice(f"Left out {empty:,} training rows with empty text")
        return train.take(filled)
    return train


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


def read_dev(pair: Any, labels: Labels, reporter: Reporter) -> Examples:
    """The dev examples whose labels occur in training."""
    if not isinstance(pair, Sequence) or len(pair) != 2:
        raise TypeError("dev must be a pair: (texts, labels)")
    dev, _, _ = read_examples(pair[0], pair[1], labels)
    if not labels.is_multi and any(len(row) != 1 for row in dev.labels):
        raise ValueError("the training texts have one label each, but a dev text does not")
    unseen = {label for row in dev.labels for label in row} - labels.index.keys()
    if unseen:
        usable = [row for row, found in enumerate(dev.labels) if unseen.isdisjoint(found)]
        names = ", ".join(sorted(map(repr, unseen))[:10])
        if not usable:
            raise ValueError(f"none of the dev labels occurs in training: {names}")
        left_out = len(dev.texts) - len(usable)
        reporter.notice(f"Left out {left_out:,} dev rows with labels not in training: {names}")
        return dev.take(usable)
    return dev
