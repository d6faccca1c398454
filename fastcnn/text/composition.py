"""Composed Unicode (NFC), so that é and 한 are one character however a file stores them."""

from functools import partial
from unicodedata import category, combining, normalize

compose = partial(normalize, "NFC")


def may_compose(character: str) -> bool:
    """False only if `compose` neither changes the character nor joins it to the one before."""
    code = ord(character)
    # Besides marks, Korean vowels and finals join, and so do a few letters of newer scripts.
    may_join = 0x1160 <= code <= 0x11FF or 0x10000 <= code <= 0x1CFFF
    return may_join or category(character)[0] == "M" or compose(character) != character


def composed_places(text: str) -> list[tuple[int, int]]:
    """For each character of `compose(text)`, the start and end in `text` of what it came from."""
    places: list[tuple[int, int]] = []
    start = 0
    for end in range(1, len(text) + 1):
        following = text[end : end + 1]
        if following and combining(normalize("NFD", following)[0]):
            continue
        piece = compose(text[start:end])
        # Some letters join the one before them too, as Korean vowels do.
        if not following or compose(piece[-1] + following) == piece[-1] + compose(following):
            places += [(start, end)] * len(piece)
            start = end
    return places
