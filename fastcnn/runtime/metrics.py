"""Accuracy, precision, recall, F1 and the confusion matrix, counted a batch at a time."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from operator import add
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastcnn.runtime.labels import Label, Labels

MAX_PRINTED_MATRIX = 20  # classes
MAX_MATRIX = 2000
_THRESHOLDS = (0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_CONTROLS = dict.fromkeys([*range(0x20), *range(0x7F, 0xA0)], " ")


def _rates(correct: int, predicted: int, support: int) -> dict[str, float]:
    return {
        "precision": correct / predicted if predicted else 0.0,
        "recall": correct / support if support else 0.0,
        "f1": 2 * correct / (predicted + support) if correct else 0.0,
    }


def printable(text: object) -> str:
    """`text` on one line, without the control characters that would steer a terminal."""
    return str(text).translate(_CONTROLS)


def _width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def clipped(text: object, width: int) -> str:
    """As much as fits in `width` cells of a terminal."""
    shown = printable(str(text)[: width + 1])
    if _width(shown) <= width:
        return shown
    while _width(shown) > width - 3:
        shown = shown[:-1]
    return f"{shown}..."


def aligned(rows: Sequence[Sequence[object]], left: int = 1) -> list[str]:
    """Columns, of which the first `left` align left. A Chinese character counts as two cells."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        padded = [*map(add, row[:left], gaps), *map(add, gaps[left:], row[left:])]
        lines.append("  ".join(padded).rstrip())
    return lines


class Report:
    """How predictions compare with the truth. `str` gives tables, `to_dict` plain data.

    With several labels to a text, accuracy counts the texts whose labels are all right.
    """

    def __init__(self, labels: Labels) -> None:
        self._labels = labels
        self.rows = 0
        self.cut_texts = 0  # longer than the model reads
        self._exact = 0
        self._support: Counter[Label] = Counter()
        self._predicted: Counter[Label] = Counter()
        self._correct: Counter[Label] = Counter()
        self._pairs: Counter[tuple[Label, Label]] = Counter()
        # For each threshold: the texts that get a label, the labels given, and the right ones.
        self._reaching = np.zeros((3, len(_THRESHOLDS)), np.int64)
        self._confidence = 0.0  # the sum of the probabilities of the labels given

    def add(self, truths: Iterable[list[Label]], predictions: Iterable[list[Label]]) -> None:
        cases = Counter(zip(map(tuple, truths), map(tuple, predictions), strict=True))
        for (truth, predicted), count in cases.items():
            if len(truth) != 1 and not self._labels.is_multi:
                raise ValueError(f"the model gives each text one label, but one has {list(truth)}")
            self.rows += count
            self._exact += count * (set(truth) == set(predicted))
            self._support.update(dict.fromkeys(truth, count))
            self._predicted.update(dict.fromkeys(predicted, count))
            self._correct.update(dict.fromkeys(set(truth) & set(predicted), count))
            if not self._labels.is_multi:
                self._pairs[truth[0], predicted[0]] += count

    def add_scored(self, truths: list[list[Label]], logits: NDArray[np.float32]) -> None:
        """`add` what the model decides from these logits, and count its probabilities too."""
        labels = self._labels
        self.add(truths, labels.decide(logits))
        shares, chosen = labels.probabilities(logits), labels.chosen(logits)
        self._confidence += float(shares[chosen].sum(dtype=np.float64))
        offered = shares if labels.is_multi else shares * chosen
        columns = np.array([labels.index.get(label, -1) for row in truths for label in row], int)
        rows = np.repeat(np.arange(len(truths)), list(map(len, truths)))
        groups = offered.max(1), offered[offered > 0], offered[rows, columns][columns >= 0]
        for counts, group in zip(self._reaching, groups, strict=True):
            counts += [np.count_nonzero(group >= threshold) for threshold in _THRESHOLDS]

    def add_cut_texts(self, count: int) -> None:
        self.cut_texts += count

    def check_labels(self) -> None:
        """Raise if the true labels have nothing in common with the model's."""
        if self._support and len(self.unseen) == len(self._support):
            given, known = (
                ", ".join(map(repr, some[:5])) for some in (self.unseen, self._labels.classes)
            )
            raise ValueError(f"none of the labels ({given}) is one of the model's ({known})")

    @property
    def accuracy(self) -> float:
        return self._exact / self.rows if self.rows else 0.0

    @property
    def unseen(self) -> list[Label]:
        """True labels that the model was not trained on. Their texts count as errors."""
        return [label for label in self._support if label not in self._labels.index]

    @property
    def classes(self) -> list[Label]:
        return self._labels.classes + self.unseen

    def per_class(self) -> list[dict[str, Any]]:
        return [
            {
                "label": label,
                **_rates(self._correct[label], self._predicted[label], self._support[label]),
                "support": self._support[label],
            }
            for label in self.classes
        ]

    def micro(self) -> dict[str, float]:
        return _rates(self._correct.total(), self._predicted.total(), self._support.total())

    def macro(self) -> dict[str, float]:
        """The mean over the classes that occur, in the truth or in the predictions."""
        rows = [row for row in self.per_class() if row["support"] or self._predicted[row["label"]]]
        return {
            name: sum(row[name] for row in rows) / max(len(rows), 1)
            for name in ("precision", "recall", "f1")
        }

    @property
    def confidence(self) -> float:
        """The mean probability of the labels given. If honest, it is near their precision."""
        return self._confidence / max(self._predicted.total(), 1)

    def by_threshold(self) -> list[dict[str, float]]:
        """What `predict` does with each `threshold`. Coverage is the share of texts labelled."""
        return [
            {
                "threshold": threshold,
                "coverage": texts / max(self.rows, 1),
                **_rates(right, given, self._support.total()),
            }
            for threshold, texts, given, right in zip(
                _THRESHOLDS, *self._reaching.tolist(), strict=True
            )
        ]

    def confusion_matrix(self) -> list[list[int]] | None:
        """True classes down, predicted across; None with several labels or over 2,000 classes."""
        classes = self.classes
        if self._labels.is_multi or len(classes) > MAX_MATRIX:
            return None
        return [[self._pairs[truth, predicted] for predicted in classes] for truth in classes]

    def to_dict(self) -> dict[str, Any]:
        return {
            "rows": self.rows,
            "cut_texts": self.cut_texts,
            "accuracy": self.accuracy,
            "macro": self.macro(),
            "micro": self.micro(),
            "classes": self.per_class(),
            "confidence": self.confidence,
            "thresholds": self.by_threshold(),
            "unseen_labels": self.unseen,
            "confusion_matrix": self.confusion_matrix(),
        }

    def summary(self) -> str:
        micro = f", micro F1 {self.micro()['f1']:.2%}" if self._labels.is_multi else ""
        macro = self.macro()["f1"]
        return f"accuracy {self.accuracy:.2%}{micro}, macro F1 {macro:.2%} on {self.rows:,} rows"

    def __str__(self) -> str:
        names = ("precision", "recall", "f1")
        rows = [*self.per_class(), {"label": "(macro)", **self.macro(), "support": ""}]
        table = [[r["label"], *(f"{r[name]:.2%}" for name in names), r["support"]] for r in rows]
        lines = [self.summary(), "", *aligned([["label", *names, "support"], *table])]
        if len(self.classes) <= MAX_PRINTED_MATRIX and (matrix := self.confusion_matrix()):
            numbered = enumerate(zip(self.classes, matrix, strict=True), 1)
            body = [[f"{number} {label}", *counts] for number, (label, counts) in numbered]
            lines += ["", *aligned([["true \\ predicted", *range(1, len(matrix) + 1)], *body])]
        columns = ("coverage", "precision", "recall")
        body = [
            [row["threshold"], *(f"{row[name]:.2%}" for name in columns)]
            for row in self.by_threshold()
            if row["coverage"]
        ]
        if body:
            lines += ["", *aligned([["threshold", *columns], *body])]
            lines += [f"The labels given have a mean probability of {self.confidence:.2%}"]
        if self.unseen:
            unseen = ", ".join(map(repr, self.unseen[:20]))
            lines += ["", f"Labels not seen in training, counted as errors: {unseen}"]
        if self.cut_texts:
            lines += ["", f"{self.cut_texts:,} texts are longer than the model reads (max_length)"]
        return "\n".join(lines)
