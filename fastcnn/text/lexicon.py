"""The string-to-id loop: its rules, a Python version, and the choice of the compiled one.

A saved model's ids depend on these rules, so a change to them is a new tokenizer with a new name.
"""

import functools
import importlib
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastcnn.text.composition import may_compose

Ids = NDArray[np.int32]

PAD = 0
UNKNOWN = 1

# Thai, Lao, Myanmar, Khmer, Hangul, kana and Han: no spaces, or too few, to find words by.
UNSPACED = (
    *(("\u0e00", "\u0eff"), ("\u1000", "\u109f"), ("\u1780", "\u17ff"), ("\u2e80", "\u9fff")),
    *(("\uac00", "\ud7af"), ("\uf900", "\ufaff"), ("\U00020000", "\U0003ffff")),
)
# Matched against a text's kinds: "w" letter or digit, "'" apostrophe, " " space, "." the rest.
_RULES = {
    "char": re.compile(r"\S"),
    "english": re.compile(r"w+|(?<=w)'w*|\S"),
    "whitespace": re.compile(r"\S+"),
}


@functools.cache
def is_unspaced(character: str) -> bool:
    return any(first <= character <= last for first, last in UNSPACED)


@functools.cache
def describe(code: int) -> tuple[int, int, bool]:
    """A character's folded form, its kind, and whether it `may_compose`.

    Folding is one to one, so offsets stay valid.
    """
    character = chr(code)
    if character.isspace() or unicodedata.category(character) in ("Cc", "Cf", "Cs"):
        folded = kind = " "
    elif character in "'’＇":
        folded = kind = "'"
    else:
        folded = unicodedata.normalize("NFKC", character).lower()
        if len(folded) != 1:
            folded = character
        is_letter = unicodedata.category(folded)[0] in "LMN" and not is_unspaced(folded)
        kind = "w" if is_letter else "."
    return ord(folded), ord(kind), may_compose(character)


class _Translation(dict[int, int]):
    def __init__(self, part: int) -> None:
        self.part = part

    def __missing__(self, code: int) -> int:
        self[code] = describe(code)[self.part]
        return self[code]


_FOLDED, _KINDS = _Translation(0), _Translation(1)


def fold(text: str) -> str:
    """Lower case, full-width forms narrowed, invisible characters as spaces; the same length."""
    return str.translate(text, _FOLDED)


def split(text: str, rule: str) -> Iterator[tuple[str, int, int]]:
    """Each folded token with its start and end in `text`."""
    folded = fold(text)
    for match in _RULES[rule].finditer(str.translate(text, _KINDS)):
        start, end = match.span()
        yield folded[start:end], start, end


class Lexicon:
    """Numbers tokens by their place in `tokens`; with `grow`, new ones are appended."""

    def __init__(
        self,
        tokens: list[str],
        skipped: list[str],
        rule: str,
        describe: Callable[[int], tuple[int, int, bool]],
        grow: bool,
    ) -> None:
        self._ids = {token: index for index, token in enumerate(tokens)}
        self._skipped, self._rule, self._grow = set(skipped), rule, grow

    def lookup(self, texts: Iterable[str], limit: int) -> tuple[Ids, Ids]:
        """The ids of each text's first `limit` tokens, end to end, and each text's count."""
        known = self._ids
        ids: list[int] = []
        lengths = []
        for text in texts:
            if not isinstance(text, str):
                raise TypeError(f"a text must be a str, not {type(text).__name__}")
            kept = (token for token, _, _ in split(text, self._rule) if token not in self._skipped)
            tokens = list(islice(kept, limit))
            if self._grow:
                for token in tokens:
                    known.setdefault(token, len(known))
            ids += [known.get(token, UNKNOWN) for token in tokens]
            lengths.append(len(tokens))
        return np.array(ids, np.int32), np.array(lengths, np.int32)

    def tokens(self) -> list[str]:
        return list(self._ids)


class PairTable:
    """Numbers pairs of ids from `first_id`."""

    def __init__(self, pairs: Ids, first_id: int) -> None:
        self._ids = {tuple(pair): first_id + index for index, pair in enumerate(pairs.tolist())}

    def merge(self, ids: Ids, lengths: Ids) -> Ids:
        """Replace each id that starts a known pair, within its text, by the pair's id."""
        tokens, ends = ids.tolist(), set(np.cumsum(lengths).tolist())
        merged = [
            token if i + 1 in ends else self._ids.get((token, tokens[i + 1]), token)
            for i, token in enumerate(tokens)
        ]
        return np.array(merged, np.int32)


def extension_failure() -> str | None:
    """Why the compiled module is unavailable, and how to mend that."""
    try:
        importlib.import_module("fastcnn._runtime")
    except ImportError as error:
        return f"slow Python version ({error}); install a C++ compiler and reinstall fastcnn"
    return None


@functools.cache
def extension() -> Any:
    """The compiled module, or None with one warning."""
    if failure := extension_failure():
        warnings.warn(
            f"fastcnn's text encoder and predictor are the {failure}", RuntimeWarning, stacklevel=2
        )
        return None
    return importlib.import_module("fastcnn._runtime")


def make_lexicon(tokens: list[str], skipped: list[str], rule: str, grow: bool = False) -> Lexicon:
    return getattr(extension(), "Lexicon", Lexicon)(tokens, skipped, rule, describe, grow)


def make_pair_table(pairs: Ids, first_id: int) -> PairTable:
    return getattr(extension(), "PairTable", PairTable)(pairs, first_id)
