"""The phrases behind a prediction.

A logit is the bias plus one term for each filter, and each filter's term comes from one window of
the text. A linear term adds one more for each position. Grouping the terms by window therefore
accounts for the whole logit, exactly.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastcnn.networks.architecture import LINEAR, PRIOR
from fastcnn.runtime.labels import Label
from fastcnn.runtime.linear_term import has_known_token, length_scales
from fastcnn.runtime.model import Model, texts_per_batch
from fastcnn.runtime.scorer import layers_of
from fastcnn.text.tokenizer import Span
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
    layers = layers_of(model.architecture, weights)
    counts = [len(layer.bias) for layer in layers]
    widths = np.repeat([layer.weight.shape[1] for layer in layers], counts)
    paddings = np.repeat([layer.padding for layer in layers], counts)
    explanations = []
    encoded = vocabulary.encode(texts, model.max_length)
    step = min(_TEXTS_PER_BATCH, texts_per_batch(len(model.labels.classes)))
    for rows, ids in encoded.batches(model.max_length, model.margin, step):
        logits, features, starts = model.predictor.winning_windows(ids)
        probabilities, best = model.labels.probabilities(logits), model.labels.best(logits)
        firsts = starts - paddings  # which is negative for a window that overhangs the text
        for row, text in enumerate(texts[rows]):
            index = int(best[row]) if label is None else model.labels.index[label]
            spans = vocabulary.tokenizer.spans(text, model.max_length)
            own_ids, bias = ids[row, : len(spans)], weights["fc.bias"][index]
            terms = features[row].astype(np.float64) * weights["fc.weight"][index]
            windows: tuple[NDArray[Any], ...] = firsts[row], widths, terms
            if LINEAR in weights and not has_known_token(own_ids):
                bias, terms[:] = weights[PRIOR][index], 0
            elif LINEAR in weights:
                linear = weights[LINEAR][own_ids, index] * length_scales(len(spans))
                positions = np.arange(len(spans)), np.ones(len(spans), int), linear
                windows = tuple(map(np.concatenate, zip(windows, positions, strict=True)))
            explanations.append(
                Explanation(
                    model.labels.classes[index],
                    float(probabilities[row, index]),
                    float(logits[row, index]),
                    float(bias),
                    _phrases(text, spans, own_ids >= len(vocabulary.tokens), *windows),
                )
            )
    return explanations


def _phrases(
    text: str,
    spans: list[Span],
    is_pair: NDArray[np.bool_],
    firsts: NDArray[np.integer],
    widths: NDArray[np.integer],
    terms: NDArray[np.float64],
) -> list[Phrase]:
    """Sums the `terms` by the characters under their windows. Largest first."""
    used, outside = terms.nonzero(), len(spans)
    firsts, lasts = np.maximum(firsts[used], 0), np.minimum((firsts + widths)[used], outside) - 1
    is_padding = firsts > lasts
    firsts[is_padding] = lasts[is_padding] = outside
    starts = np.array([*(start for _, start, _ in spans), 0])
    ends = np.array([*(end for _, _, end in spans), 0])
    ends[:outside] = ends[np.arange(outside) + is_pair]  # a pair takes in the next token
    stride = len(text) + 1
    places, groups = np.unique(starts[firsts] * stride + ends[lasts], return_inverse=True)
    totals = np.bincount(groups, terms[used])
    order = np.argsort(-totals, kind="stable")
    found = (part.tolist() for part in (*np.divmod(places[order], stride), totals[order]))
    return [Phrase(text[a:b], a, b, total) for a, b, total in zip(*found, strict=True)]
