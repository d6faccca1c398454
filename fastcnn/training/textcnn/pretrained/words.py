"""Which pretrained words a model takes, and the ids that they get."""

from collections.abc import Iterable, Sequence

import numpy as np

from fastcnn.text.lexicon import is_unspaced, split
from fastcnn.text.ragged import Ragged
from fastcnn.text.vocabulary import RESERVED, Vocabulary

_LONGEST = 40  # characters; vector files also hold URLs and rows of dashes


class Words:
    """A word is one token, or two characters that the tokenizer parts, such as 足球.

    `own` are the words that the training texts' vocabulary has. There is room for some others.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        met: Sequence[str],
        max_unseen: int,
        max_tokens: int,
        max_pairs: int,
    ) -> None:
        """`met` are all the texts' tokens. Those that the vocabulary left out stay out."""
        self.vocabulary, self._tokenizer = vocabulary, vocabulary.tokenizer
        self._barred = {*met, *self._tokenizer.skipped}
        self._takes_pairs = max_pairs > 0 and self._tokenizer.rule != "whitespace"
        tokens = vocabulary.tokens
        pairs = (tokens[a] + tokens[b] for a, b in vocabulary.pairs.tolist())
        self.own = dict.fromkeys([*tokens[len(RESERVED) :], *filter(self.is_pair, pairs)])
        self._room = max_unseen
        self._token_room = max_tokens + len(RESERVED) - len(tokens)
        self._pair_room = max_pairs - len(vocabulary.pairs)

    def is_pair(self, word: str) -> bool:
        return self._takes_pairs and len(word) == 2 and all(map(is_unspaced, word))

    def _is_token(self, word: str) -> bool:
        return [token for token, _, _ in split(word, self._tokenizer.rule)] == [word]

    def take(self, word: str) -> bool:
        """Whether a folded word is of use. Ask once for each, commonest first: room runs out."""
        if word in self.own:
            return True
        if not self._room or word in self._barred or len(word) > _LONGEST:
            return False
        if self.is_pair(word) and self._pair_room > 0:
            self._pair_room -= 1
        elif self._token_room > 0 and self._is_token(word):
            self._token_room -= 1
        else:
            return False
        self._room -= 1
        return True

    def widened(self, taken: Iterable[str]) -> tuple[Vocabulary, dict[str, int]]:
        """The vocabulary with these words after its own, and the id of each that has one."""
        old, words = self.vocabulary, list(taken)
        tokens = list(dict.fromkeys([*old.tokens, *(w for w in words if not self.is_pair(w))]))
        ids = {token: index for index, token in enumerate(tokens)}
        pairs = {(a, b): len(tokens) + n for n, (a, b) in enumerate(old.pairs.tolist())}
        for word in filter(self.is_pair, words):
            if word[0] in ids and word[1] in ids:
                pair = ids[word[0]], ids[word[1]]
                ids[word] = pairs.setdefault(pair, len(tokens) + len(pairs))
        wider = Vocabulary(old.tokenizer, tokens, np.array(list(pairs), np.int32).reshape(-1, 2))
        return wider, {word: ids[word] for word in words if word in ids}

    def renumbered(self, texts: Ragged, wider: Vocabulary) -> Ragged:
        tokens = self.vocabulary.first_tokens()[texts.ids]
        return wider.paired(Ragged(tokens, texts.lengths, texts.cut))
