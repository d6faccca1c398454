"""The texts on which a model and their labels disagree."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastcnn.runtime.examples import Examples
from fastcnn.runtime.explain import Phrase, telling_phrases
from fastcnn.runtime.labels import Label, Labels
from fastcnn.runtime.metrics import Report
from fastcnn.runtime.model import Model
from fastcnn.runtime.scorer import Floats

_PHRASES = 3

# From a batch's positions among the examples and its logits, to the logits to judge it by.
Rescore = Callable[[slice, Floats], Floats]


@dataclass(frozen=True, slots=True)
class Mistake:
    """The text at `index` has `label`, but the model says `predicted`, because of `phrases`.

    With several labels to a text both are lists. The probabilities and the phrases are then about
    `disputed`: the label that the model is surest should be added or dropped.
    """

    index: int
    text: str
    label: Any
    predicted: Any
    probability: float  # that the model is right
    label_probability: float  # that the label is
    disputed: Label
    phrases: list[Phrase]


def surest_first(mistakes: Sequence[Mistake]) -> list[Mistake]:
    return sorted(mistakes, key=lambda mistake: (-mistake.probability, mistake.label_probability))


def find_mistakes(
    model: Model,
    examples: Examples,
    workers: int | None,
    report: Report,
    indexes: Sequence[int] | None = None,
    rescore: Rescore | None = None,
) -> list[Mistake]:
    """In the examples' order, numbered by `indexes`. Every example is added to `report`."""
    mistakes, done = [], 0
    indexes = range(len(examples.texts)) if indexes is None else indexes
    for logits in model.logits(examples.texts, workers, report.add_cut_texts):
        batch = slice(done, done := done + len(logits))
        logits = rescore(batch, logits) if rescore else logits
        report.add_scored(examples.labels[batch], logits)
        mistakes += _among(
            model, examples.texts[batch], examples.labels[batch], logits, indexes[batch]
        )
    return mistakes


def _among(
    model: Model,
    texts: list[str],
    truths: list[list[Label]],
    logits: Floats,
    indexes: Sequence[int],
) -> list[Mistake]:
    labels = model.labels
    answers = labels.decide(logits)
    pairs = enumerate(zip(truths, answers, strict=True))
    rows = [row for row, (one, other) in pairs if one != other and set(one) != set(other)]
    # In float32, many of the surest would tie at 1.
    shares: NDArray[Any] = labels.probabilities(logits[rows].astype(np.float64))
    judge = _of_several if labels.is_multi else _of_one
    verdicts = [
        judge(labels, truths[row], answers[row], own) for row, own in zip(rows, shares, strict=True)
    ]
    signs = (sign for _, sign in verdicts)
    phrases = telling_phrases(model, [texts[row] for row in rows], signs, _PHRASES)
    return [
        Mistake(indexes[row], texts[row], *verdict, found)
        for row, (verdict, _), found in zip(rows, verdicts, phrases, strict=True)
    ]


# A Mistake's fields from `label` to `disputed`, and the signs of the classes to explain it by.
_Verdict = tuple[tuple[Any, Any, float, float, Label], dict[int, int]]


def _of_one(
    labels: Labels, truth: list[Label], answer: list[Label], shares: NDArray[np.float64]
) -> _Verdict:
    (label,), (predicted,) = truth, answer
    given, said = labels.index.get(label), labels.index[predicted]
    own, signs = (0.0, {said: 1}) if given is None else (float(shares[given]), {said: 1, given: -1})
    return (label, predicted, float(shares[said]), own, label), signs


def _of_several(
    labels: Labels, truth: list[Label], answer: list[Label], shares: NDArray[np.float64]
) -> _Verdict:
    def sureness(label: Label) -> float:
        share = float(shares[labels.index[label]]) if label in labels.index else 0.0
        return share if label in answer else 1 - share

    truth = sorted(truth, key=lambda label: (labels.index.get(label, -1), str(label)))
    differing = [label for label in (*answer, *truth) if (label in answer) != (label in truth)]
    disputed = max(differing, key=sureness)
    index, sure = labels.index.get(disputed), sureness(disputed)
    signs = {} if index is None else {index: 1 if disputed in answer else -1}
    return (truth, answer, sure, 1 - sure, disputed), signs


def errors(model: Model, examples: Examples, workers: int | None) -> list[Mistake]:
    """Surest first."""
    report = Report(model.labels)
    mistakes = find_mistakes(model, examples, workers, report)
    report.check_labels()
    return surest_first(mistakes)
