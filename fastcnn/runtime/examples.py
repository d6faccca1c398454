"""Texts with their labels, checked."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastcnn.runtime.labels import Label, Labels, as_list, label_rows


@dataclass(frozen=True)
class Examples:
    texts: list[str]
    labels: list[list[Label]]
    weights: NDArray[np.float32] | None = None  # in training; by default all are 1

    def take(self, rows: Sequence[int]) -> "Examples":
        texts, labels = [self.texts[row] for row in rows], [self.labels[row] for row in rows]
        return Examples(texts, labels, None if self.weights is None else self.weights[list(rows)])


def read_examples(
    texts: Any, labels: Any, known: Labels | None = None
) -> tuple[Examples, str, list[Label]]:
    """The examples, with the labels' form and columns as `label_rows` gives them."""
    texts = as_list(texts, "texts")
    rows, form, columns = label_rows(labels, known)
    if len(texts) != len(rows):
        raise ValueError(f"there are {len(texts):,} texts but {len(rows):,} labels")
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(f"text {index} is {text!r:.40}, not a str")
    return Examples(texts, rows), form, columns
