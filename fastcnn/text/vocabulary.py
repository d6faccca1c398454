"""Tokens to ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastcnn.text.lexicon import UNKNOWN, Ids, make_lexicon, make_pair_table
from fastcnn.text.ragged import Ragged
from fastcnn.text.tokenizer import Tokenizer

# Upper case, so that no folded token can be mistaken for them.
RESERVED = ["<PAD>", "<UNK>"]
_TEXTS_PER_CHUNK = 50_000


class Vocabulary:
    """Ids for the tokens of a training set, and after them for its frequent pairs of tokens.

    A position whose token starts a known pair takes the pair's id in place of the token's. That
    gives the network bigram features at no extra cost per position.
    """

    def __init__(self, tokenizer: Tokenizer, tokens: list[str], pairs: Ids) -> None:
        if len(tokens) < len(RESERVED):
            raise ValueError(f"the tokens must start with {' and '.join(RESERVED)}")
        self.tokenizer, self.tokens, self.pairs = tokenizer, tokens, pairs
        self.lexicon = make_lexicon(tokens, sorted(tokenizer.skipped), tokenizer.rule)
        self.pair_table = make_pair_table(pairs, len(tokens))

    def __len__(self) -> int:
        return len(self.tokens) + len(self.pairs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Vocabulary, (self.tokenizer, self.tokens, self.pairs)

    def commonness(self) -> NDArray[np.int64]:
        """Higher for the ids more often met: tokens and pairs are each in order of frequency."""
        return len(self) - np.concatenate([np.arange(len(self.tokens)), np.arange(len(self.pairs))])

    def first_tokens(self) -> Ids:
        """For each id, the token itself or the first of the pair."""
        return np.concatenate([np.arange(len(self.tokens), dtype=np.int32), self.pairs[:, 0]])

    def encode(self, texts: Sequence[str], limit: int, workers: int = 1) -> Ragged:
        """The ids of each text's first `limit` tokens."""
        prepared = self.tokenizer.prepare(texts, limit + 1, workers)  # one more shows a text is cut
        return self.paired(Ragged(*self.lexicon.lookup(prepared, limit + 1)).clipped(limit))

    def paired(self, texts: Ragged) -> Ragged:
        if not len(self.pairs):
            return texts
        return Ragged(self.pair_table.merge(texts.ids, texts.lengths), texts.lengths, texts.cut)


@dataclass(frozen=True)
class Corpus:
    """Training texts tokenised once, with every token numbered in order of appearance."""

    tokenizer: Tokenizer
    tokens: list[str]
    texts: Ragged

    @classmethod
    def read(cls, tokenizer: Tokenizer, texts: Sequence[str], limit: int, workers: int) -> "Corpus":
        lexicon = make_lexicon(RESERVED, sorted(tokenizer.skipped), tokenizer.rule, grow=True)
        # A lexicon of its own looks past the limit, so that what lies there is not numbered.
        counter = make_lexicon(RESERVED, sorted(tokenizer.skipped), tokenizer.rule)
        parts, cut = [], 0
        for start in range(0, len(texts), _TEXTS_PER_CHUNK):
            prepared = tokenizer.prepare(
                texts[start : start + _TEXTS_PER_CHUNK], limit + 1, workers
            )
            parts.append(lexicon.lookup(prepared, limit))
            full = [prepared[row] for row in np.flatnonzero(parts[-1][1] == limit).tolist()]
            cut += int(np.count_nonzero(counter.lookup(full, limit + 1)[1] > limit))
        ids, lengths = map(np.concatenate, zip(*parts, strict=True))
        return cls(tokenizer, lexicon.tokens(), Ragged(ids, lengths, cut))

    def vocabulary(
        self, min_count: int, max_tokens: int, pair_min_count: int, max_pairs: int
    ) -> tuple[Vocabulary, Ragged]:
        """The frequent tokens and pairs, commonest first, and the texts in their ids."""
        counts = np.bincount(self.texts.ids, minlength=len(self.tokens))
        kept = _commonest(counts, min_count, max_tokens)
        renumbered = np.full(len(self.tokens), UNKNOWN, np.int32)
        renumbered[kept] = np.arange(len(RESERVED), len(RESERVED) + len(kept))
        tokens = RESERVED + [self.tokens[index] for index in kept]
        texts = Ragged(renumbered[self.texts.ids], self.texts.lengths, self.texts.cut)

        pairs = np.empty((0, 2), np.int32)
        if max_pairs:
            first, second = texts.ids[:-1], texts.ids[1:]
            usable = (first != UNKNOWN) & (second != UNKNOWN)
            usable[texts.starts[(texts.starts > 0) & (texts.starts < len(texts.ids))] - 1] = False
            keys = first[usable].astype(np.int64) * len(tokens) + second[usable]
            keys, counts = np.unique(keys, return_counts=True)
            keys = keys[_commonest(counts, pair_min_count, max_pairs)]
            pairs = np.stack(np.divmod(keys, len(tokens)), axis=1).astype(np.int32)
        vocabulary = Vocabulary(self.tokenizer, tokens, pairs)
        return vocabulary, vocabulary.paired(texts)


def _commonest(counts: NDArray[np.int64], min_count: int, most: int) -> NDArray[np.int64]:
    frequent = np.flatnonzero(counts >= min_count)
    return frequent[np.argsort(-counts[frequent], kind="stable")[:most]]
