"""What a column holds. Every figure is over all its cells, so none depends on their order."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from fastcnn.datafiles.names import Name

_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")
_LETTER = re.compile(r"[^\W\d_]")
# An id, handle, address or file name: one ASCII word with a digit or one of these marks.
_CODE = re.compile(r"(?=\S*[\d@/_.]\S|\S*\d)[!-~]+")
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_DATE_PARTS = re.compile(
    rf"(?:[-\d/.,:+ tz年月日时分秒]|{_MONTH}|(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{{0,6}}"
    r"|[ap]m|utc|gmt|[ecmp][sd]t|st|nd|rd|th)+"
)
_DATE_CORE = re.compile(
    rf"\d{{4}}[-/年]\d|\d\d?[-/]\d\d?[-/]\d\d|\d{{4}}\.\d+\.\d|\d\.\d+\.\d{{4}}|\d:\d\d|\d月"
    rf"|{_MONTH}\W+\d|\d\W+{_MONTH}|^(?:19|20)\d\d[01]\d[0-3]\d$"
)
_FLAGS = {"": False, "false": False, "no": False, "true": True, "yes": True}
_SENTENCE_WORDS = 4
_FEW = 20  # distinct values, which are classes if they repeat at all
_CELLS_AT_ONCE = 4096


def is_number(value: str) -> bool:
    return bool(_NUMBER.fullmatch(value))


def _is_date(value: str) -> bool:
    lower = value.lower()
    return len(value) <= 40 and bool(_DATE_CORE.search(lower) and _DATE_PARTS.fullmatch(lower))


def flag_value(cell: Any) -> bool | None:
    value = str(cell).strip().lower()
    try:
        return {0.0: False, 1.0: True}.get(float(value))
    except ValueError:
        return _FLAGS.get(value)


class Column:
    """Each figure is worked out when first asked for, since most columns need few."""

    def __init__(self, name: str, cells: Sequence[str]) -> None:
        self.name, self.cells, self.named = name, cells, Name(name)

    def tally(self) -> Counter[str]:
        """How often each value occurs. Not kept: it would double a column of texts."""
        counts = Counter(map(str.strip, self.cells))
        del counts[""]
        return counts

    def _parts(self) -> Iterator[list[str]]:
        """The filled cells, some thousands at a time."""
        for start in range(0, len(self.cells), _CELLS_AT_ONCE):
            yield list(filter(None, map(str.strip, self.cells[start : start + _CELLS_AT_ONCE])))

    @cached_property
    def filled(self) -> int:
        return sum(map(len, self._parts()))

    @cached_property
    def distinct(self) -> int:
        values = set(map(str.strip, self.cells))
        return len(values) - ("" in values)

    @cached_property
    def has_values(self) -> bool:
        return any(map(str.strip, self.cells))

    def mostly(self, test: Callable[[str], object], share: float = 0.9) -> bool:
        """Whether at least this share of the filled cells pass. It stops once that is settled."""
        passed = failed = 0
        for part in self._parts():
            counts = Counter(part)
            passing = sum(compress(counts.values(), map(test, counts)))
            passed, failed = passed + passing, failed + len(part) - passing
            if passed and passed >= share * self.filled:
                return True
            if failed > (1 - share) * self.filled:
                break
        return False

    @cached_property
    def is_numeric(self) -> bool:
        return self.mostly(_NUMBER.fullmatch, 0.95)

    @cached_property
    def is_date(self) -> bool:
        return self.mostly(_is_date)

    @cached_property
    def is_flag(self) -> bool:
        # Not all: a stray value must be reported at its line, rather than lose the column.
        return self.distinct <= _FEW and self.mostly(lambda value: flag_value(value) is not None)

    @cached_property
    def is_nested(self) -> bool:
        """Lists or objects, as JSON or Python spells them."""
        return self.mostly(re.compile(r"""\[(['"\d].*)?\]|\{['"].*\}""", re.DOTALL).fullmatch, 0.5)

    @cached_property
    def is_wordy(self) -> bool:
        """Words, rather than numbers, dates, codes or lists."""
        if not self.mostly(_LETTER.search, 0.5):
            return False
        return not (self.is_date or self.is_nested or self.mostly(_CODE.fullmatch))

    @property
    def repeats(self) -> bool:
        """Whether its values recur, as classes do."""
        return self.distinct * 2 <= self.filled or self.distinct <= min(_FEW, self.filled * 0.8)

    @cached_property
    def words(self) -> float:
        """In a filled cell, on average. Two characters of Chinese or the like count as one."""
        total = 0.0
        for joined in map("".join, self._parts()):
            if joined.isascii():
                total += joined.count(" ")
                continue
            codes = np.frombuffer(joined.encode("utf-32-le", "surrogatepass"), "<u4")
            unspaced = (codes >= 0x2E80) | ((codes >= 0xE00) & (codes < 0x1800))
            total += (
                np.count_nonzero((codes == 0x20) | (codes == 0xA0)) + np.count_nonzero(unspaced) / 2
            )
        return 1 + total / max(self.filled, 1)

    @property
    def is_prose(self) -> bool:
        return self.words >= _SENTENCE_WORDS and self.is_wordy

    @cached_property
    def mean_length(self) -> float:
        return sum(map(len, self.cells)) / max(self.filled, 1)
