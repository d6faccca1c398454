"""The phrases behind a prediction.

A logit is the bias plus one term for each filter, and each filter's term comes from one window of
the text. A linear term adds one more for each position. Grouping the terms by window therefore
accounts for the whole logit, exactly.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastcnn.networks.architecture import LINEAR, PRIOR
from fastcnn.runtime.labels import Label
from fastcnn.runtime.linear_term import has_known_token, length_scales
from fastcnn.runtime.model import Model, texts_per_batch
from fastcnn.runtime.scorer import Arrays, Floats, layers_of
from fastcnn.text.lexicon import Ids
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


class _Reading:
    """What the network made of one text."""

    def __init__(
        self,
        text: str,
        spans: list[Span],
        ids: Ids,
        is_pair: NDArray[np.bool_],
        weights: Arrays,
        features: Floats,
        windows: tuple[NDArray[np.integer], NDArray[np.integer]],
    ) -> None:
        self.text, self._spans, self._ids, self._is_pair = text, spans, ids, is_pair
        self._weights, self._features, self._windows = weights, features, windows
        self._is_unknown = LINEAR in weights and not has_known_token(ids)

    def bias(self, index: int) -> float:
        return float(self._weights[PRIOR if self._is_unknown else "fc.bias"][index])

    def phrases(self, signs: Mapping[int, int]) -> Iterator[Phrase]:
        """Their contributions to these classes' logits, added or subtracted. Largest first."""
        weights, count = self._weights, len(self._spans)
        if self._is_unknown:
            return iter(())
        mixed = sum(sign * weights["fc.weight"][index] for index, sign in signs.items())
        windows: tuple[NDArray[Any], ...] = *self._windows, self._features.astype(float) * mixed
        if LINEAR in weights:
            linear = sum(sign * weights[LINEAR][self._ids, index] for index, sign in signs.items())
            positions = np.arange(count), np.ones(count, int), linear * length_scales(count)
            windows = tuple(map(np.concatenate, zip(windows, positions, strict=True)))
        return _phrases(self.text, self._spans, self._is_pair, *windows)


def _readings(model: Model, texts: Sequence[str]) -> Iterator[tuple[Floats, Iterator[_Reading]]]:
    """A batch at a time, with its logits."""
    vocabulary = model.encoder
    assert isinstance(vocabulary, Vocabulary)
    weights = model.weights()
    layers = layers_of(model.architecture, weights)
    counts = [len(layer.bias) for layer in layers]
    widths = np.repeat([layer.weight.shape[1] for layer in layers], counts)
    paddings = np.repeat([layer.padding for layer in layers], counts)

    def read(text: str, ids: Ids, features: Floats, firsts: Ids) -> _Reading:
        spans = vocabulary.tokenizer.spans(text, model.max_length)
        ids = ids[: len(spans)]
        is_pair = ids >= len(vocabulary.tokens)
        return _Reading(text, spans, ids, is_pair, weights, features, (firsts, widths))

    encoded = vocabulary.encode(texts, model.max_length)
    step = min(_TEXTS_PER_BATCH, texts_per_batch(len(model.labels.classes)))
    for rows, ids in encoded.batches(model.max_length, model.margin, step):
        logits, features, starts = model.predictor.winning_windows(ids)
        firsts = starts - paddings  # which is negative for a window that overhangs the text
        yield logits, map(read, texts[rows], ids, features, firsts)


def explain(model: Model, texts: Sequence[str], label: Label | None = None) -> list[Explanation]:
    if not isinstance(model.encoder, Vocabulary):
        raise ValueError("only a TextCNN can be explained: a character model has no such windows")
    if label is not None and label not in model.labels.index:
        known = ", ".join(map(repr, model.labels.classes[:20]))
        raise ValueError(f"the model has no label {label!r}; its labels are {known}")
    explanations = []
    for logits, readings in _readings(model, texts):
        probabilities, best = model.labels.probabilities(logits), model.labels.best(logits)
        for row, reading in enumerate(readings):
            index = int(best[row]) if label is None else model.labels.index[label]
            explanations.append(
                Explanation(
                    model.labels.classes[index],
                    float(probabilities[row, index]),
                    float(logits[row, index]),
                    reading.bias(index),
                    list(reading.phrases({index: 1})),
                )
            )
    return explanations


def telling_phrases(
    model: Model, texts: Sequence[str], signs: Iterable[Mapping[int, int]], most: int
) -> list[list[Phrase]]:
    """For each text, the phrases that do most for the classes of sign 1 and against those of -1.

    None overlap. A character model has none.
    """
    found: list[list[Phrase]] = [[] for _ in texts]
    if not (texts and isinstance(model.encoder, Vocabulary)):
        return found
    readings = (reading for _, batch in _readings(model, texts) for reading in batch)
    for chosen, reading, sign in zip(found, readings, signs, strict=True):
        for phrase in reading.phrases(sign) if sign else ():
            if len(chosen) == most or phrase.contribution <= 0:
                break
            if phrase.text and all(p.end <= phrase.start or phrase.end <= p.start for p in chosen):
                chosen.append(phrase)
    return found


def _phrases(
    text: str,
    spans: list[Span],
    is_pair: NDArray[np.bool_],
    firsts: NDArray[np.integer],
    widths: NDArray[np.integer],
    terms: NDArray[np.float64],
) -> Iterator[Phrase]:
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
    return (Phrase(text[a:b], a, b, total) for a, b, total in zip(*found, strict=True))
