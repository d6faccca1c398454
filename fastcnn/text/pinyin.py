"""Chinese characters to pinyin, with pypinyin's dictionaries and results at many times its speed.

pypinyin restyles every syllable and copies every phrase each time it meets them. Here that work is
cached, and the phrase search starts only where two characters are known to begin a phrase. The
dictionaries are read on first use, so call ``pypinyin.load_phrases_dict`` before that, if at all.
"""

import re
from functools import cache
from itertools import compress, count
from operator import add
from typing import Literal, get_args

from fastcnn.packages import require_quietly

PinyinStyle = Literal["plain", "tones"]
STYLES: tuple[PinyinStyle, ...] = get_args(PinyinStyle)


def to_pinyin(text: str, style: PinyinStyle = "plain") -> str:
    """Spell the Chinese characters of ``text`` in pinyin and keep everything else.

    ``"plain"`` gives ``pingguo`` for 苹果, which is ``"".join(lazy_pinyin(text))``.
    ``"tones"`` gives ``pi2ng guo3``, which is ``" ".join(lazy_pinyin(text, Style.TONE2))``.
    """
    speller = _speller(style)
    separator = " " if style == "tones" else ""
    pieces = speller.han_runs.split(text)
    pieces[1::2] = [separator.join(speller.spell(run)) for run in pieces[1::2]]
    return separator.join(filter(None, pieces))


def aligned_pinyin(text: str) -> list[str]:
    """Return one string per character of ``text``: its toneless syllable, or itself."""
    speller = _speller("plain")
    aligned: list[str] = []
    for index, piece in enumerate(speller.han_runs.split(text)):
        aligned += speller.spell(piece) if index % 2 else piece
    return aligned


def check_style(style: str) -> None:
    """Raise ``ValueError`` unless ``style`` is one of ``STYLES``."""
    if style not in STYLES:
        raise ValueError(f"the pinyin style must be one of {STYLES}, got {style!r}")


class _Speller:
    """pypinyin's dictionaries in one style, arranged for its longest-phrase-first search."""

    def __init__(self, style: PinyinStyle) -> None:
        # Imported here because loading the dictionaries takes a third of a second.
        require_quietly("pypinyin", "spelling in pinyin")
        from pypinyin import Style, lazy_pinyin
        from pypinyin.constants import PHRASES_DICT, RE_HANS

        target = Style.TONE2 if style == "tones" else Style.NORMAL
        self.han_runs = re.compile(f"({RE_HANS.pattern.removeprefix('^').removesuffix('$')})")
        self._phrases = frozenset(PHRASES_DICT)
        self._prefixes = {word[:end] for word in PHRASES_DICT for end in range(2, len(word) + 1)}
        # Both caches are bounded: their keys are dictionary phrases and Chinese characters.
        self._spell_phrase = cache(lambda phrase: lazy_pinyin(phrase, target))
        self._spell_character = cache(lambda character: lazy_pinyin(character, target)[0])

    def spell(self, run: str) -> list[str]:
        """Return the syllables of an unbroken run of Chinese characters."""
        syllables = list(map(self._spell_character, run))
        prefixes, phrases, size = self._prefixes, self._phrases, len(run)
        covered = 0
        for start in compress(count(), map(prefixes.__contains__, map(add, run, run[1:]))):
            if start < covered:
                continue
            end = start + 2
            while end <= size and (word := run[start:end]) in prefixes:
                if word in phrases:
                    covered = end
                end += 1
            if covered > start:
                syllables[start:covered] = self._spell_phrase(run[start:covered])
        return syllables


@cache
def _speller(style: PinyinStyle) -> _Speller:
    check_style(style)
    return _Speller(style)
