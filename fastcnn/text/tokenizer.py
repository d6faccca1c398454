"""Texts to tokens."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

from fastcnn.text import lexicon, segmenters
from fastcnn.text.composition import compose, composed_places
from fastcnn.text.lexicon import fold
from fastcnn.text.segmenters import Cut

Span = tuple[str, int, int]

RULES = ("char", "english", "whitespace")
NAMES = (*RULES, "jieba", "rjieba", "pinyin")
CUSTOM = "custom"

# Segmenters get a long text piece by piece, cut where they would cut anyway, so that the part
# beyond the limit is never segmented.
_PIECE = re.compile(r".{1,400}(?:\Z|[\s，。！？；])|.{400}", re.DOTALL)
_CHARACTERS_PER_WORKER = 50_000  # below this, starting a process costs more than it saves


@dataclass(frozen=True)
class Tokenizer:
    """One of `NAMES`, or `CUSTOM` with a function `cut`. Every token is folded to lower case.

    `dictionary` holds the lines of a jieba user dictionary. `composes` applies NFC first; it is
    False for the models of format 1, whose ids were learnt without.
    """

    name: str
    stop_words: Sequence[str] = ()
    dictionary: Sequence[str] = ()
    cut: Cut | None = field(default=None, compare=False)
    composes: bool = True

    def __post_init__(self) -> None:
        if self.name not in NAMES and not (self.name == CUSTOM and callable(self.cut)):
            raise ValueError(f"tokenizer must be one of {', '.join(NAMES)}, not {self.name!r}")
        if self.dictionary and self.name != "jieba":
            raise ValueError(f"a user dictionary needs the jieba tokenizer, not {self.name!r}")

    def __reduce__(self) -> tuple[Any, ...]:
        # Without the segmenter, which is rebuilt on first use.
        return Tokenizer, (self.name, self.stop_words, self.dictionary, self.cut, self.composes)

    @property
    def rule(self) -> str:
        """How the lexicon splits what `prepare` returns."""
        return self.name if self.name in RULES else "whitespace"

    @cached_property
    def skipped(self) -> frozenset[str]:
        return frozenset(map(fold, self._composed(self.stop_words)))

    def _composed(self, texts: Sequence[str]) -> Sequence[str]:
        if not self.composes:
            return texts
        try:
            return list(map(compose, texts))
        except TypeError:
            wrong = next(text for text in texts if not isinstance(text, str))
            raise TypeError(f"a text must be a str, not {type(wrong).__name__}") from None

    def __call__(self, text: str, limit: int | None = None) -> list[str]:
        return [token for token, _, _ in self.spans(text, limit)]

    def spans(self, text: str, limit: int | None = None) -> list[Span]:
        """The first `limit` tokens, each with its start and end in `text`."""
        (composed,) = self._composed([text])
        spans = self._spans(composed, limit)
        if composed == text:
            return spans
        reach = max((end for _, _, end in spans), default=0)
        places = [*islice(composed_places(text), reach + 1), (len(text), len(text))]
        return [
            (token, places[start][0], places[end - 1][1] if end > start else places[start][0])
            for token, start, end in spans
        ]

    def _spans(self, text: str, limit: int | None) -> list[Span]:
        if self.name in RULES:
            spans: Iterable[Span] = lexicon.split(text, self.name)
        else:
            spans = (
                (token, piece.start() + start, piece.start() + end)
                for piece in _PIECE.finditer(text)
                for token, start, end in self._located(piece[0])
            )
        return list(islice((span for span in spans if span[0] not in self.skipped), limit))

    def prepare(self, texts: Sequence[str], limit: int, workers: int = 1) -> Sequence[str]:
        """The texts as the lexicon takes them: a segmenter's output is joined by spaces."""
        texts = self._composed(texts)
        if self.name in RULES:
            return texts
        if workers > 1 and self.name in ("jieba", "pinyin"):
            size = sum(min(len(text), 2 * limit) for text in texts)
            workers = min(workers, size // _CHARACTERS_PER_WORKER)
            if workers > 1:
                from fastcnn.text.processes import map_in_forks  # slow to import

                self.load_dictionaries()
                return map_in_forks(lambda text: self._segmented(text, limit), texts, workers)
        return [self._segmented(text, limit) for text in texts]

    def load_dictionaries(self) -> None:
        """Do now what the first text would, so that processes forked later inherit it."""
        if self.name not in (*RULES, CUSTOM):
            list(self._words("中文"))

    @cached_property
    def _words(self) -> Cut:
        if self.name == "jieba":
            return segmenters.jieba_cut(tuple(self._composed(self.dictionary)))
        if self.name == "rjieba":
            return segmenters.rjieba_cut()
        if self.name == "pinyin":
            return segmenters.pinyin_cut
        assert self.cut
        return segmenters.checked(self.cut)

    def _segmented(self, text: str, limit: int) -> str:
        parts: list[str] = []
        for piece in _PIECE.finditer(text):
            if parts:
                limit -= sum(token not in self.skipped for token in fold(parts[-1]).split())
                if limit <= 0:
                    break
            parts.append(" ".join(self._words(piece[0])))
        return " ".join(parts)

    def _located(self, piece: str) -> Iterator[Span]:
        if self.name == "pinyin":
            yield from segmenters.pinyin_spans(piece)
            return
        folded, end = fold(piece), 0
        for token in fold(" ".join(self._words(piece))).split():
            # A custom function may rewrite a word, which then has no place in the text.
            start = max(folded.find(token, end), folded.find(token.replace("_", " "), end))
            start, end = (end, end) if start < 0 else (start, start + len(token))
            yield token, start, end


def is_unspaced(texts: Sequence[str]) -> bool:
    """Whether most of a sample of the texts is in a script, such as Chinese, without spaces."""
    sample = compose(" ".join(text[:200] for text in texts[:: len(texts) // 500 + 1]))
    tokens = [token for token, _, _ in lexicon.split(sample, "english") if token.isalpha()]
    return sum(lexicon.is_unspaced(token[0]) for token in tokens) * 2 > len(tokens)
