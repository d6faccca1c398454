"""Made-up texts of a model's old classes, which stand in for the rows that it was trained on."""

import numpy as np
from numpy.typing import NDArray

from fastcnn.runtime.model import Model, texts_per_batch
from fastcnn.runtime.scorer import Floats
from fastcnn.text.lexicon import PAD, UNKNOWN, Ids
from fastcnn.text.ragged import Ragged
from fastcnn.text.vocabulary import Vocabulary
from fastcnn.training.objective import log_softmax

_TEXTS, _LEAST_PER_CLASS, _LONGEST = 5000, 20, 300
_COMMONEST = 25_000  # tokens, and as many pairs, are drawn from
_PAIR_SHARE = 0.7  # of the draws
_CONTRAST = 1.5  # how much more often a class draws the ids that speak for it


def scores_of(model: Model, texts: Ragged) -> tuple[Floats, Floats]:
    """The logits, and the filters' features."""
    most = min(texts_per_batch(len(model.labels.classes)), 256)
    batches = texts.batches(model.max_length, model.margin, most)
    logits, features, _ = zip(
        *(model.predictor.winning_windows(ids) for _, ids in batches), strict=True
    )
    return np.concatenate(logits), np.concatenate(features)


def _common_ids(vocabulary: Vocabulary) -> tuple[Ids, NDArray[np.float64]]:
    """With their frequencies. Models keep no counts, so Zipf's law stands in for them."""
    tokens = np.arange(UNKNOWN + 1, min(len(vocabulary.tokens), _COMMONEST))
    pairs = np.arange(min(len(vocabulary.pairs), _COMMONEST))
    of_tokens, of_pairs = (tokens + 10.0) ** -1.3, (pairs + 100.0) ** -0.9
    frequencies = np.append(
        of_tokens * (1 - _PAIR_SHARE) / of_tokens.sum(), of_pairs / of_pairs.sum() * _PAIR_SHARE
    )
    ids = np.append(tokens, len(vocabulary.tokens) + pairs).astype(np.int32)
    return ids, frequencies / frequencies.sum()


def made_up_texts(model: Model, wider: Vocabulary, lengths: Ids, seed: int) -> Ragged:
    """As many for each class in turn, in the ids of `wider`, and about as long as `lengths`."""
    random, classes = np.random.default_rng(seed), model.labels.classes
    vocabulary = model.encoder
    assert isinstance(vocabulary, Vocabulary)
    ids, frequencies = _common_ids(vocabulary)
    alone = scores_of(model, Ragged(ids, np.ones_like(ids)))[0]
    alone -= frequencies @ alone
    if not model.labels.is_multi:
        alone -= alone.mean(1, keepdims=True)
    alone *= _CONTRAST / (np.sqrt(frequencies @ np.square(alone).mean(1)) + 1e-6)
    chances = np.exp(log_softmax(alone)) * frequencies[:, None]

    count = max(_TEXTS // len(classes), _LEAST_PER_CLASS)
    sizes = random.choice(lengths, (len(classes), count)).clip(1, _LONGEST)
    draws = np.ceil(sizes / (1 + _PAIR_SHARE * bool(len(vocabulary.pairs)))).astype(np.int32)
    drawn = np.concatenate(
        [
            random.choice(ids, row.sum(), p=column / column.sum())
            for row, column in zip(draws, chances.T, strict=True)
        ]
    )
    seconds = np.append(np.full(len(vocabulary.tokens), PAD, np.int32), vocabulary.pairs[:, 1])
    places = {token: index for index, token in enumerate(wider.tokens)}
    renumbered = np.array([places[token] for token in vocabulary.tokens], np.int32)
    tokens = renumbered[np.stack([vocabulary.first_tokens()[drawn], seconds[drawn]], 1)]
    rows = [row[row != PAD][: model.max_length] for row in np.split(tokens, draws.cumsum()[:-1])]
    return wider.paired(Ragged(np.concatenate(rows), np.array(list(map(len, rows)), np.int32)))
