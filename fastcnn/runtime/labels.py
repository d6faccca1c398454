"""The user's labels, to and from class numbers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastcnn.text.composition import compose
from fastcnn.text.ragged import Ragged

Label = str | int | float | bool
Mask = NDArray[np.bool_]
Ranking = tuple[list[Label], list[float]]  # labels and their probabilities, likeliest first

SINGLE = "single"  # one label for each text
SETS = "sets"  # a list of labels for each text
INDICATOR = "indicator"  # a matrix of 0 and 1, as in scikit-learn
_FEW_ROWS = 20  # up to this many, each may be the one example of its class
_COLLECTIONS = (list, tuple, set, frozenset, np.ndarray)


def as_list(values: Any, what: str) -> list[Any]:
    """Python values from a list, an array, a tensor or a pandas column."""
    if isinstance(values, list):
        return values
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"{what} must be a list, not one {type(values).__name__}")
    if hasattr(values, "columns") or getattr(values, "ndim", 1) == 2:
        matrix = np.asarray(values, object)
        if matrix.shape[1] != 1:
            raise TypeError(f"{what} must be one column, not a data frame of {matrix.shape[1]}")
        return matrix[:, 0].tolist()
    return values.tolist() if hasattr(values, "tolist") else list(values)


def _plain(label: Any) -> Label:
    label = label.item() if isinstance(label, np.generic) else label
    if not isinstance(label, Label) or label != label:
        raise ValueError(f"a label must be a string or a number, not {label!r}")
    return label


def _label_list(row: Any) -> list[Label]:
    """The labels of one text, whether it came with one or with a collection."""
    return list(dict.fromkeys(map(_plain, row if isinstance(row, _COLLECTIONS) else [row])))


def _matrix_classes(matrix: Any, width: int, known: "Labels | None") -> list[Label]:
    """What a matrix's columns stand for: a data frame's names, or the model's classes in order."""
    names = [_plain(name) for name in getattr(matrix, "columns", ())]
    if len(set(names)) < len(names):
        raise ValueError("two columns of labels have the same name")
    if known and known.form == INDICATOR and len(known.classes) == width:
        is_numbered = known.classes == list(range(width))
        if not names or (is_numbered and not known.index.keys() >= set(names)):
            return known.classes
    return names or list(range(width))


def label_rows(
    labels: Any, known: "Labels | None" = None
) -> tuple[list[list[Label]], str, list[Label]]:
    """Each text's labels, the form they came in, and the classes of an indicator matrix.

    `known` are the training labels. They settle whether [[0, 1]] is a matrix or two labels.
    """
    if hasattr(labels, "toarray"):
        labels = labels.toarray()
    if getattr(labels, "ndim", 1) == 2 or hasattr(labels, "columns"):
        matrix = np.asarray(labels)
        if matrix.shape[1] == 1:
            return label_rows(matrix[:, 0])
        if not np.isin(matrix, (0, 1)).all():
            raise ValueError("a matrix of labels must hold only 0 and 1")
        classes = _matrix_classes(labels, matrix.shape[1], known)
        return [[classes[i] for i in np.flatnonzero(row)] for row in matrix], INDICATOR, classes
    rows = as_list(labels, "labels")
    if set(map(type, rows)) <= {str, int}:
        lone = {label: [label] for label in set(rows)}
        return [lone[label] for label in rows], SINGLE, []
    is_multi = any(isinstance(row, _COLLECTIONS) for row in rows)
    sets = [_label_list(row) for row in rows]
    # As lists of labels, equally long rows of 0 and 1 would repeat a label or all be the same.
    if (
        is_multi
        and not (known and known.form == SETS)
        and all(isinstance(row, list | tuple | np.ndarray) for row in rows)
    ):
        is_binary = all(set(found) <= {0, 1} for found in sets)
        if is_binary and len(set(map(len, rows))) == 1 and len(rows[0]) > 1:
            return label_rows(np.array(rows), known)
    return sets, SETS if is_multi else SINGLE, []


@dataclass(frozen=True)
class Labels:
    """The classes in the order of the network's outputs."""

    classes: list[Label]
    form: str = SINGLE
    may_be_empty: bool = False  # some training text had no label
    cutoffs: list[float] | None = None  # are taken off the logits before labels are chosen

    @classmethod
    def of(cls, rows: Sequence[list[Label]], form: str, columns: list[Label]) -> "Labels":
        found = columns or {label for row in rows for label in row}
        try:
            classes = sorted(found)
        except TypeError:
            raise ValueError("the labels mix strings and numbers; use one kind") from None
        may_be_empty = not all(rows)
        if len(classes) + may_be_empty < 2:
            found_text = f"only {classes[0]!r}" if classes else "none"
            raise ValueError(f"training needs at least two classes, but there is {found_text}")
        if all(set(row) == set(rows[0]) for row in rows):
            raise ValueError(
                f"every text has the same labels, {rows[0]}, so there is nothing to learn"
            )
        if form == SINGLE and len(rows) > _FEW_ROWS and len(classes) > 0.9 * len(rows):
            raise ValueError(
                f"{len(rows):,} texts have {len(classes):,} different labels, such as "
                f"{classes[0]!r:.60}; these look like ids or texts, not classes"
            )
        return cls(columns or classes, form, may_be_empty)

    @property
    def is_multi(self) -> bool:
        return self.form != SINGLE

    @cached_property
    def index(self) -> dict[Label, int]:
        return {label: index for index, label in enumerate(self.classes)}

    @cached_property
    def array(self) -> NDArray[Any]:
        # Objects, so that a million predictions share their strings and print as plain ones.
        return np.array(self.classes, object if isinstance(self.classes[0], str) else None)

    def by_name(self) -> dict[str, Label]:
        """Files and options spell labels as text, but a model fitted in Python may have numbers."""
        names: dict[str, Label] = {str(x).lower(): x for x in self.classes if isinstance(x, bool)}
        names |= {compose(str(label)): label for label in self.classes}
        return names | {str(label): label for label in self.classes}

    def encode(self, rows: Sequence[list[Label]]) -> Ragged:
        ids = [self.index[label] for row in rows for label in row]
        return Ragged(np.array(ids, np.int32), np.array([len(row) for row in rows], np.int32))

    def probabilities(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """The softmax, or with several labels to a text the sigmoid."""
        if self.is_multi:
            return np.exp(-np.logaddexp(0, -logits))
        shares = np.exp(logits - logits.max(1, keepdims=True))
        shares /= shares.sum(1, keepdims=True)
        return shares

    def _margins(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        return logits if self.cutoffs is None else logits - np.array(self.cutoffs, np.float32)

    def best(self, logits: NDArray[np.float32]) -> NDArray[np.intp]:
        """Each text's class number: the likeliest, unless cut-offs favour another."""
        return (self._margins(logits) if self.cutoffs else logits).argmax(1)

    def chosen(self, logits: NDArray[np.float32], threshold: float | None = None) -> Mask:
        """The labels that each text gets.

        Of several, they are those over their cut-offs, or the best if a text always has one. A
        `threshold` takes the place of those rules. A lone label must reach it too.
        """
        if self.is_multi and threshold is not None:
            return self.probabilities(logits) >= threshold
        chosen = self._margins(logits) > 0 if self.is_multi else np.zeros(logits.shape, bool)
        if not self.may_be_empty:
            chosen[np.arange(len(logits)), self.best(logits)] = True
        return chosen if threshold is None else chosen & (self.probabilities(logits) >= threshold)

    def decide(
        self, logits: NDArray[np.float32], threshold: float | None = None
    ) -> list[list[Label]]:
        """Each text's predicted labels, as a list even where there is one."""
        if not self.is_multi and threshold is None:
            return self.array[self.best(logits)[:, None]].tolist()
        return [self.array[row].tolist() for row in self.chosen(logits, threshold)]

    def ranked(
        self, logits: NDArray[np.float32], count: int | None, threshold: float | None = None
    ) -> list[Ranking]:
        """Each text's `count` likeliest labels, or else those that `decide` gives."""
        probabilities, rows, counts = self.probabilities(logits), np.arange(len(logits)), None
        if count is not None:
            order = _largest(logits, min(count, len(self.classes)))
        elif self.is_multi:
            chosen = self.chosen(logits, threshold)
            counts = chosen.sum(1)
            order = _largest(np.where(chosen, logits, -np.inf), int(counts.max(initial=1)))
        else:
            order = self.best(logits)[:, None]
        shares = probabilities[rows[:, None], order]
        if counts is None and threshold is not None:
            counts = (shares >= threshold).sum(1)
        pairs = zip(self.array[order].tolist(), shares.astype(float).round(6).tolist(), strict=True)
        if counts is None:
            return list(pairs)
        return [(a[:size], b[:size]) for (a, b), size in zip(pairs, counts.tolist(), strict=True)]


def check_threshold(threshold: Any) -> None:
    if threshold is not None and not (isinstance(threshold, Real) and 0 <= float(threshold) <= 1):
        raise ValueError(f"threshold must be a probability from 0 to 1, not {threshold!r}")


def _largest(scores: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """The columns of each row's `count` largest scores, largest first."""
    if count == 1:
        return scores.argmax(1)[:, None]
    columns = np.sort(np.argpartition(-scores, count - 1)[:, :count])
    rows = np.arange(len(scores))[:, None]
    return columns[rows, np.argsort(-scores[rows, columns], kind="stable")]
