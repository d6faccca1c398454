"""Texts to the character ids that ``LRNCharFCN`` reads."""

import string
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fastcnn.packages import require
from fastcnn.text.pinyin import PinyinStyle, check_style, to_pinyin
from fastcnn.text.ragged import Ragged

if TYPE_CHECKING:
    import torch

DEFAULT_ALPHABET = string.ascii_lowercase + string.digits + string.punctuation + "\n"

# Cutting a text can change how its last characters convert: an accent is lost or a phrase is left
# unfinished. This many converted characters before a cut are not trusted, which is more than the
# longest phrase spells and than the 30 combining marks in a row that Unicode provides for.
_UNSETTLED = 128


@dataclass(frozen=True)
class CharEncoder:
    """Encodes the first ``length`` characters of each text, after NFKC, pinyin and lower-casing.

    Symbol ``alphabet[i]`` has id ``i + 1``. Id 0 is the blank: padding and every other character,
    which in the default alphabet includes the space. ``pinyin`` is ``None``, ``"plain"``
    (``pingguo``) or ``"tones"`` (``pi2ng guo3``). ``dataclasses.asdict`` gives the whole state.

    >>> CharEncoder(length=6, pinyin="plain").encode(["A b!", "银行"]).tolist()
    [[1, 0, 2, 37, 0, 0], [25, 9, 14, 8, 1, 14]]
    """

    alphabet: str = DEFAULT_ALPHABET
    length: int = 1014
    pinyin: PinyinStyle | None = None
    lowercase: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.alphabet, str) or not self.alphabet:
            raise ValueError(f"alphabet must be a non-empty string, got {self.alphabet!r}")
        if not isinstance(self.length, int) or self.length < 1:
            raise ValueError(f"length must be a positive integer, got {self.length!r}")
        if self.pinyin is not None:
            check_style(self.pinyin)
        for symbol, occurrences in Counter(self.alphabet).items():
            if occurrences > 1:
                raise ValueError(f"the alphabet holds {symbol!r} {occurrences} times")
            if (converted := self._convert(symbol)) != symbol:
                raise ValueError(
                    f"the alphabet holds {symbol!r}, which is never read: NFKC, pinyin="
                    f"{self.pinyin!r} and lowercase={self.lowercase} turn it into {converted!r}"
                )

    @property
    def alphabet_size(self) -> int:
        """The number of symbols, not counting the blank: ``LRNCharFCN``'s ``alphabet_size``."""
        return len(self.alphabet)

    def normalize(self, text: str) -> str:
        """Return the characters of ``text`` that are encoded, one per position."""
        if not isinstance(text, str):
            raise TypeError(f"expected a text, got {type(text).__name__}: {text!r:.60}")
        if text.isascii():
            head = text[: self.length]
            return head.lower() if self.lowercase else head
        wanted = self.length + _UNSETTLED
        cut = wanted * 2 // 5 if self.pinyin else wanted  # Chinese spells to about three times
        while len(head := self._convert(text[:cut])) < wanted and cut < len(text):
            cut = min(2 * cut, cut * wanted // len(head) + _UNSETTLED // 4)
        return head[: self.length]

    def encode(self, texts: Iterable[str], dtype: "torch.dtype | None" = None) -> "torch.Tensor":
        """Return ids ``[len(texts), length]``, padded on the right with 0; int64 by default."""
        torch = require("torch", "CharEncoder.encode")
        if isinstance(texts, str):
            raise TypeError("encode takes a list of texts; put a single text in a list")
        if dtype not in (None, torch.int32, torch.int64):
            raise TypeError(f"dtype must be torch.int32 or torch.int64, got {dtype}")
        return torch.from_numpy(self._padded(texts, np.int32 if dtype == torch.int32 else np.int64))

    def encode_ragged(self, texts: Sequence[str], counting: bool = True) -> Ragged:
        """The ids of each text without its blank tail and, if `counting`, how many were cut."""
        parts = []
        for start in range(0, max(len(texts), 1), 1024):
            ids = self._padded(texts[start : start + 1024], np.int32)
            live = np.logical_or.accumulate(ids[:, ::-1] != 0, axis=1)[:, ::-1]
            parts.append((ids[live], live.sum(1, dtype=np.int32)))
        ids, lengths = map(np.concatenate, zip(*parts, strict=True))
        # Only a long text can have been cut, so only those are converted a second time.
        rows = np.flatnonzero(lengths > self.length // 2).tolist() if counting else ()
        longer = replace(self, length=self.length + 1) if len(rows) else self
        cut = sum(len(longer.normalize(texts[row])) > self.length for row in rows)
        return Ragged(ids, lengths, cut)

    def _padded(self, texts: Iterable[str], dtype: type[np.integer]) -> NDArray[Any]:
        heads = [self.normalize(text) for text in texts]
        sizes = np.fromiter(map(len, heads), np.int32, len(heads))
        ids = np.zeros((len(heads), self.length), dtype)
        longest = sizes.max(initial=0)
        filled = np.arange(longest, dtype=np.int32) < sizes[:, None]
        ids[:, :longest][filled] = self._ids.take(_code_points("".join(heads)), mode="clip")
        return ids

    def _convert(self, text: str) -> str:
        text = unicodedata.normalize("NFKC", text)
        if self.pinyin and not text.isascii():
            text = to_pinyin(text, self.pinyin)
        return text.lower() if self.lowercase else text

    @cached_property
    def _ids(self) -> NDArray[np.int32]:
        """Ids by code point. The last entry is a blank, to which higher code points are clipped."""
        points = _code_points(self.alphabet)
        ids = np.zeros(int(points.max()) + 2, np.int32)
        ids[points] = np.arange(1, len(points) + 1)
        return ids


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
