"""Naive Bayes on tokens and pairs, which judges each text by all the others.

A classifier is trained to get the best class right. An audit asks something else: how unlikely
one of the other classes is. Counts of tokens answer that better, and the two together better still.
"""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from fastcnn.auditing.copies import Numbers
from fastcnn.runtime.scorer import Floats
from fastcnn.text.tokenizer import Tokenizer, is_unspaced
from fastcnn.text.vocabulary import Corpus
from fastcnn.training.presets import MOST_PAIRS
from fastcnn.training.recipe import Recipe
from fastcnn.training.textcnn.linear import Bags

_SMOOTHING = 0.2  # in occurrences of a token, for a class of average size


class SecondOpinion:
    """`classes` has each text's class number, or -1 for a text that is not to be learned from."""

    def __init__(self, texts: Sequence[str], classes: Numbers, class_count: int) -> None:
        tokenizer = Tokenizer("char" if is_unspaced(texts) else "english")
        corpus = Corpus.read(tokenizer, texts, Recipe.max_length, 1)
        bags = Bags(*corpus.vocabulary(1, Recipe.max_tokens, 2, 10 * MOST_PAIRS)).counts
        sizes = np.diff(bags.indptr)
        bags.data = np.repeat(sizes.clip(1).astype(np.float32) ** -0.5, sizes)
        learned = np.flatnonzero(classes >= 0)
        members = csr_array(
            (np.ones(len(learned), np.float32), (classes[learned], learned)),
            shape=(class_count, len(texts)),
        )
        self._bags, self._classes = bags, classes
        self._counts = (members @ bags).T.tocsr()  # [ids, classes]
        totals = self._counts.sum(0) + 1e-6
        self._floors = _SMOOTHING * bags.data.mean() * totals / totals.mean()
        self._weights = self._counts.copy()
        self._weights.data = np.log1p(self._counts.data / self._floors[self._counts.indices])

    def scores(self, rows: Numbers) -> Floats:
        """[rows, classes], each as if that text had not been learned."""
        bags = self._bags[rows]
        scores, sizes = (bags @ self._weights).toarray(), np.diff(bags.indptr)
        classes = self._classes[rows]
        own = np.repeat(classes.clip(0), sizes)
        others = (self._counts[bags.indices, own] - bags.data).clip(0)
        terms = bags.data * np.log1p(others / self._floors[own])
        sums = np.bincount(np.repeat(np.arange(len(rows)), sizes), terms, len(rows))
        learned = np.flatnonzero(classes >= 0)
        scores[learned, classes[learned]] = sums[learned]
        return scores
