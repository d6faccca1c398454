"""Two linear models of a text's tokens and pairs: ridge regression, and naive Bayes.

Their constants were chosen on dev rows; see docs/accuracy.md.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from fastcnn.runtime.linear_term import length_scales
from fastcnn.runtime.scorer import Floats
from fastcnn.text.lexicon import UNKNOWN
from fastcnn.text.ragged import Ragged
from fastcnn.text.vocabulary import Vocabulary
from fastcnn.training.textcnn.pretrained import Pretrained

_RARITY_POWER, _SKEW_POWER, _PAIR_EMPHASIS = 1.5, 0.25, 1.3
_RIDGE_PENALTY, _RIDGE_STEPS, _RIDGE_STEPS_WITH_VECTORS = 0.25, 7, 12
_VECTOR_NORM = 0.6  # of a text's pretrained features, where that of its tokens is 1
_FEW_USES = 15  # of the average token; with more, the texts say more of it than its vector does
_BAYES_SMOOTHING = 0.05
_PIECE_SIZES, _MOST_SPELLED, _LONGEST_SPELLED = (3, 4, 5), 50_000, 30
_TINY = 1e-12


def _rows_of(ids: Any, lengths: Any, width: int) -> csr_array:
    """A matrix with a 1 for each of a row's `ids`, which may repeat."""
    ends = np.append(0, np.cumsum(lengths))
    ends = ends.astype(np.int32 if ends[-1] < 2**31 else np.int64)
    return csr_array((np.ones(len(ids), np.float32), ids, ends), shape=(len(lengths), width))


def _with_values(matrix: csr_array, values: Floats) -> csr_array:
    return csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape)


def _unit_rows(matrix: csr_array, emphasis: Floats) -> tuple[csr_array, Floats]:
    """The columns times `emphasis`, and then the rows brought to length 1. Also their lengths."""
    values = matrix.data * emphasis[matrix.indices]
    norms = np.sqrt(_with_values(matrix, values**2) @ np.ones_like(emphasis) + _TINY)
    return _with_values(matrix, values / np.repeat(norms, np.diff(matrix.indptr))), norms


def rarity(holders: Any, texts: int) -> Floats:
    """Inverse document frequency, for features that `holders` of the `texts` have."""
    return (np.log((1 + texts) / (1 + np.minimum(holders, texts))) + 1).astype(np.float32)


def _spellings(vocabulary: Vocabulary, texts: Ragged) -> csr_array:
    """[ids, pieces]: the short runs of letters that tokens share, as `rise` and `rises` do."""
    numbers: dict[str, int] = {}
    pieces, counts = [], np.zeros(len(vocabulary), np.int32)
    last_met = int(vocabulary.first_tokens()[texts.ids].max(initial=0))
    for index, token in enumerate(vocabulary.tokens[: min(last_met + 1, _MOST_SPELLED)]):
        if index > UNKNOWN and _PIECE_SIZES[0] <= len(token) <= _LONGEST_SPELLED:
            word = f" {token} "
            runs = [word[i : i + n] for n in _PIECE_SIZES for i in range(len(word) - n + 1)]
            pieces += [numbers.setdefault(run, len(numbers)) for run in runs]
            counts[index] = len(runs)
    return _rows_of(np.array(pieces, np.int32), counts, len(numbers))


class Bags:
    """Texts as `counts` of their tokens and pairs, [texts, ids].

    Weights for them are [ids, classes]. Unlike those saved, a pair's leaves out its first token's.
    """

    def __init__(self, vocabulary: Vocabulary, texts: Ragged) -> None:
        # Each id stands for itself and, if it is a pair, for its first token too.
        ids = np.arange(len(vocabulary), dtype=np.int32)
        is_meant = np.stack([ids > UNKNOWN, ids >= len(vocabulary.tokens)], 1)
        meant = np.stack([vocabulary.first_tokens(), ids], 1)[is_meant]
        self._meanings = _rows_of(meant, is_meant.sum(1), len(ids))
        self.counts = _rows_of(texts.ids, texts.lengths, len(ids)) @ self._meanings
        self.scales = length_scales(texts.lengths)

    def saved(self, weights: Floats) -> Floats:
        """The weights as the linear term holds them."""
        return self._meanings @ weights

    def scores(self, weights: Floats, rows: NDArray[np.int64]) -> Floats:
        return self.counts[rows] @ weights * self.scales[rows, None]


class LinearModels(Bags):
    """Fits the weights of both models to any of the texts."""

    def __init__(
        self, vocabulary: Vocabulary, texts: Ragged, pretrained: Pretrained | None
    ) -> None:
        super().__init__(vocabulary, texts)
        self._pretrained = pretrained
        self._tokens, self._spellings = len(vocabulary.tokens), _spellings(vocabulary, texts)

    def fit(self, rows: NDArray[np.int64], targets: Floats, row_weights: Floats) -> list[Floats]:
        """`targets` are [rows, classes] of 0 and 1."""
        counts, weighted = self.counts[rows], targets * row_weights[:, None]
        holders = np.bincount(counts.indices, minlength=counts.shape[1])
        emphasis = rarity(holders, len(rows)) ** _RARITY_POWER * (holders > 0)
        emphasis *= self._skew(counts, weighted, holders > 0) ** _SKEW_POWER
        emphasis[self._tokens :] *= _PAIR_EMPHASIS
        features, norms = _unit_rows(counts, emphasis)
        pieces, _ = _unit_rows(self._spellings, rarity(self._spellings.T @ holders, len(rows)))
        centred = targets - weighted.sum(0) / (row_weights.sum() + _TINY)
        of_texts, of_ids = self._vector_features(rows, counts, holders)
        ridge, of_vectors = self._ridge(features, pieces, of_texts, centred, row_weights)
        # Prediction divides by the square root of a text's length, which is nearly as its norm is.
        emphasis *= (1 / self.scales[rows]).sum() / norms.sum()
        models = [
            weights * emphasis[:, None] for weights in (ridge, self._bayes(features, weighted))
        ]
        if self._pretrained is not None:
            models[0][self._pretrained.ids] += of_ids @ of_vectors
        return models

    def _vector_features(
        self, rows: NDArray[np.int64], counts: csr_array, holders: NDArray[np.int64]
    ) -> tuple[Floats, Floats]:
        """Each text's sum of pretrained vectors, and what each pretrained id adds to such a sum.

        A weight for each direction is so a weight for each id, even one that no text holds.
        """
        if self._pretrained is None:
            return np.empty((len(rows), 0), np.float32), np.empty((0, 0), np.float32)
        ids, vectors = self._pretrained.ids, self._pretrained.directions
        emphasis = rarity(holders[ids], len(rows))
        emphasis[ids >= self._tokens] *= _PAIR_EMPHASIS
        uses = counts.sum(0)[: self._tokens]
        wanted = _VECTOR_NORM * min(_FEW_USES * np.count_nonzero(uses) / (uses.sum() + 1), 1) ** 0.5
        counts, scales = counts[:, ids], self.scales[rows]
        shares = emphasis * (counts.T @ scales)
        of_ids = (vectors - shares @ vectors / (shares.sum() + _TINY)) * emphasis[:, None]
        sums = counts @ of_ids * scales[:, None]
        norms = np.linalg.norm(sums, axis=1, keepdims=True)
        norms += 0.01  # or rounding errors would be magnified, where the texts are all alike
        return sums * (wanted / norms), of_ids * (wanted / norms.mean())

    @staticmethod
    def _skew(counts: csr_array, targets: Floats, is_met: NDArray[np.bool_]) -> Floats:
        """How unevenly each id is spread over the classes, as 0.5 plus a figure of mean 1."""
        present = _with_values(counts, np.ones_like(counts.data))
        by_class = present.T @ targets
        overall = (by_class.sum(0) + 1) / (by_class.sum() + by_class.shape[1])
        shares = by_class + 0.5 * len(overall) * overall
        shares /= shares.sum(1, keepdims=True)
        divergence = np.einsum("ij,ij->i", shares, np.log(shares / overall)).clip(0)
        return 0.5 + divergence * (is_met.sum() / (divergence.sum() + 1e-3))

    @staticmethod
    def _ridge(
        features: csr_array, pieces: csr_array, dense: Floats, targets: Floats, row_weights: Floats
    ) -> tuple[Floats, Floats]:
        """The weights of `features` and of `dense` ones, by conjugate gradients on the dual."""
        roots = np.sqrt(row_weights)[:, None]

        def weights_for(duals: Floats) -> Floats:
            weights = features.T @ (roots * duals)
            return weights + pieces @ (pieces.T @ weights) if pieces.nnz else weights

        def dots(first: Floats, second: Floats) -> Floats:
            return np.einsum("ij,ij->j", first, second) + _TINY

        errors = direction = roots * targets
        size = dots(errors, errors)
        total, dense_total = (
            np.zeros((part.shape[1], targets.shape[1]), np.float32) for part in (features, dense)
        )
        for _ in range(_RIDGE_STEPS_WITH_VECTORS if dense.size else _RIDGE_STEPS):
            weights, dense_weights = weights_for(direction), dense.T @ (roots * direction)
            effect = roots * (features @ weights + dense @ dense_weights)
            effect += _RIDGE_PENALTY * direction
            step = size / dots(direction, effect)
            total += step * weights
            dense_total += step * dense_weights
            errors = errors - step * effect
            size, last_size = dots(errors, errors), size
            direction = errors + size / last_size * direction
        return total, dense_total

    @staticmethod
    def _bayes(features: csr_array, targets: Floats) -> Floats:
        """The complement form: how much rarer an id is outside a class than overall."""
        inside = features.T @ targets
        overall = inside.sum(1, keepdims=True) + _BAYES_SMOOTHING
        outside = np.maximum(overall - inside, _BAYES_SMOOTHING)
        return np.log(overall / overall.sum()) - np.log(outside / outside.sum(0))
