"""Composed Unicode (NFC), so that é and 한 are one character however a file stores them."""

from functools import partial
from unicodedata import combining, normalize

compose = partial(normalize, "NFC")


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
