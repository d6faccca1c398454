"""The phrases behind a prediction.

A logit is the bias plus one term for each filter, and each filter's term comes from one window of
the text. Grouping the terms by window therefore accounts for the whole logit, exactly.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fastcnn.pipeline.labels import Label
from fastcnn.pipeline.model import Model
from fastcnn.reference import TextCNN
from fastcnn.text.vocabulary import Vocabulary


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


@torch.no_grad()
def explain(model: Model, texts: Sequence[str], label: Label | None = None) -> list[Explanation]:
    network, vocabulary = model.module, model.encoder
    if not isinstance(network, TextCNN) or not isinstance(vocabulary, Vocabulary):
        raise ValueError("only a TextCNN can be explained: a character model has no such windows")
    if label is not None and label not in model.labels.index:
        known = ", ".join(map(repr, model.labels.classes[:20]))
        raise ValueError(f"the model has no label {label!r}; its labels are {known}")
    # Each filter's width, and the padding that its window's start is counted from.
    convs: list[Any] = list(network.convs)
    reaches = [(c.kernel_size[0], c.padding[0]) for c in convs for _ in range(c.out_channels)]
    explanations = []
    for rows, ids in model.batches(texts):
        features, starts = network.winning_windows(ids.to(model.device))
        logits = network.fc(features)
        probabilities = model.probabilities(logits)
        for row, text in enumerate(texts[rows]):
            index = int(logits[row].argmax()) if label is None else model.labels.index[label]
            spans = vocabulary.tokenizer.spans(text, model.max_length)
            is_pair = (ids[row] >= len(vocabulary.tokens)).tolist()
            terms = (features[row].double() * network.fc.weight[index]).tolist()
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
                    float(network.fc.bias[index]),
                    sorted(phrases, key=lambda phrase: -phrase.contribution),
                )
            )
    return explanations
