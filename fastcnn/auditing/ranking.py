"""Which of the labels that a model disputes are the likeliest to be wrong."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from fastcnn.runtime.labels import Label
from fastcnn.runtime.mistakes import Mistake

_LEAST_CLOSENESS = 0.3  # of two classes that are never confused


def likeliest_errors_first(
    mistakes: Sequence[Mistake], texts_with: Mapping[Label, int], texts: int
) -> list[Mistake]:
    """By the label's probability, allowing for two reasons why a right label gets a low one.

    Its class may be small. Or it may lie close to the predicted class, as near misses show.
    """
    closeness: dict[tuple[Label, Label], float] = defaultdict(lambda: _LEAST_CLOSENESS)
    for one in mistakes:
        if not isinstance(one.label, list):
            closeness[one.label, one.predicted] += one.label_probability

    def plausibility(one: Mistake) -> float:
        size, nearness = texts_with[one.disputed], 1.0
        if not isinstance(one.label, list):
            nearness = closeness[one.label, one.predicted] / texts_with[one.predicted]
        elif one.disputed not in one.label:
            size = texts - size
        return one.label_probability * nearness / math.sqrt(max(size, 1))

    return sorted(mistakes, key=lambda one: (plausibility(one), one.index))
