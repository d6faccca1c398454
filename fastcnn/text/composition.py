"""Composed Unicode (NFC), so that é and 한 are one character however a file stores them."""

from collections.abc import Iterator
from itertools import groupby
from unicodedata import category, combining, normalize

_MANY_MARKS = 128


def compose(text: str) -> str:
    # Python sorts a run of marks in quadratic time, so a megabyte of them would take minutes.
    if len(text) > _MANY_MARKS and isinstance(text, str) and _has_many_marks_in_a_row(text):
        decomposed = "".join(normalize("NFD", character) for character in text)
        runs = groupby(decomposed, _is_mark)
        text = "".join("".join(sorted(run, key=combining)) for _, run in runs)
    return normalize("NFC", text)


def _is_mark(character: str) -> bool:
    return combining(normalize("NFD", character)[0]) > 0


def _has_many_marks_in_a_row(text: str) -> bool:
    if text.isascii():
        return False
    starts = range(0, len(text) - _MANY_MARKS, _MANY_MARKS)
    return any(_is_mark(text[i]) and all(map(_is_mark, text[i : i + _MANY_MARKS])) for i in starts)


def may_compose(character: str) -> bool:
    """False only if `compose` neither changes the character nor joins it to the one before."""
    code = ord(character)
    # Besides marks, Korean vowels and finals join, and so do a few letters of newer scripts.
    may_join = 0x1160 <= code <= 0x11FF or 0x10000 <= code <= 0x1CFFF
    return may_join or category(character)[0] == "M" or compose(character) != character


def composed_places(text: str) -> Iterator[tuple[int, int]]:
    """For each character of `compose(text)`, the start and end in `text` of what it came from."""
    start = 0
    for end in range(1, len(text) + 1):
        following = text[end : end + 1]
        if following and _is_mark(following):
            continue
        piece = compose(text[start:end])
        # Some letters join the one before them too, as Korean vowels do.
        if not following or compose(piece[-1] + following) == piece[-1] + compose(following):
            yield from [(start, end)] * len(piece)
            start = end
