"""The phrases behind a prediction.

A logit is the bias plus one term for each filter, and each filter's term comes from one window of
the text. Grouping the terms by window therefore accounts for the whole logit, exactly.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastcnn.runtime.labels import Label
from fastcnn.runtime.model import Model
from fastcnn.runtime.scorer import layers_of
from fastcnn.text.vocabulary import Vocabulary

_TEXTS_PER_BATCH = 64


@dataclass(frozen=True)
class Phrase:
    """`text[start:end]` of the explained text. It is empty for windows of padding alone."""

    text: str
    start: int
    end: int
    contribution: float


@dataclass(frozen=True)
class Explanation:
    """`bias` and the contributions of `phrases`, largest first, sum to `logit`."""

    label: Label
    probability: float
    logit: float
    bias: float
    phrases: list[Phrase]


def explain(model: Model, texts: Sequence[str], label: Label | None = None) -> list[Explanation]:
    vocabulary = model.encoder
    if not isinstance(vocabulary, Vocabulary):
        raise ValueError("only a TextCNN can be explained: a character model has no such windows")
    if label is not None and label not in model.labels.index:
        known = ", ".join(map(repr, model.labels.classes[:20]))
        raise ValueError(f"the model has no label {label!r}; its labels are {known}")
    weights = model.weights()
    # Each filter's width, and the padding that its window's start is counted from.
    layers = layers_of(model.architecture, weights)
    reaches = [(layer.weight.shape[1], layer.padding) for layer in layers for _ in layer.bias]
    explanations = []
    encoded = vocabulary.encode(texts, model.max_length)
    for rows, ids in encoded.batches(model.max_length, model.margin, _TEXTS_PER_BATCH):
        logits, features, starts = model.predictor.winning_windows(ids)
        probabilities = model.labels.probabilities(logits)
        for row, text in enumerate(texts[rows]):
            index = int(logits[row].argmax()) if label is None else model.labels.index[label]
            spans = vocabulary.tokenizer.spans(text, model.max_length)
            is_pair = (ids[row] >= len(vocabulary.tokens)).tolist()
            terms = (features[row].astype(np.float64) * weights["fc.weight"][index]).tolist()
            totals: dict[tuple[int, int], float] = defaultdict(float)
            for (width, pad), start, term in zip(reaches, starts[row].tolist(), terms, strict=True):
                if term:
                    first, last = max(start - pad, 0), min(start - pad + width, len(spans)) - 1
                    if first > last:
                        totals[0, 0] += term
                    else:
                        totals[spans[first][1], spans[last + is_pair[last]][2]] += term
            phrases = [Phrase(text[a:b], a, b, total) for (a, b), total in totals.items()]
            explanations.append(
                Explanation(
                    model.labels.classes[index],
                    float(probabilities[row, index]),
                    float(logits[row, index]),
                    float(weights["fc.bias"][index]),
                    sorted(phrases, key=lambda phrase: -phrase.contribution),
                )
            )
    return explanations
