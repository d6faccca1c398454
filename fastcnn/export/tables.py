"""The data that the tokenizers rest on, written out so that a port needs no Python package."""

import functools
import math
import sys
from collections.abc import Iterable, Sequence
from importlib import metadata
from typing import Any

from fastcnn.packages import require_quietly
from fastcnn.text import lexicon, segmenters
from fastcnn.text.composition import compose
from fastcnn.text.tokenizer import Tokenizer

Table = dict[str, Any]


def _ranges(codes: Iterable[int]) -> list[list[int]]:
    """Rising code points as [first, last] pairs."""
    ranges: list[list[int]] = []
    for code in codes:
        if ranges and ranges[-1][1] == code - 1:
            ranges[-1][1] = code
        else:
            ranges.append([code, code])
    return ranges


def _every_character() -> str:
    return "".join(map(chr, range(sys.maxunicode + 1)))


def _credit(package: str) -> str:
    return f"{package} {metadata.version(package)}, MIT licence"


@functools.cache
def unicode_table() -> Table:
    folds: dict[str, str] = {}
    kinds: dict[int, list[int]] = {ord("w"): [], ord(" "): []}
    for code in range(sys.maxunicode + 1):
        # Without its cache, which would keep a million entries.
        folded, kind, _ = lexicon.describe.__wrapped__(code)
        if kind in kinds:
            kinds[kind].append(code)
        if folded != code and kind != ord(" "):
            folds[chr(code)] = chr(folded)
    return {"spaces": _ranges(kinds[ord(" ")]), "letters": _ranges(kinds[ord("w")]), "folds": folds}


def white_space() -> str:
    return "".join(filter(str.isspace, _every_character()))


def _always_split(dictionary: Sequence[str]) -> list[str]:
    import jieba

    entries = (jieba.re_userdict.match(line.strip()) for line in dictionary)
    return [entry[1] for entry in entries if entry and entry[2] and int(entry[2]) == 0]


def jieba_table(tokenizer: Tokenizer) -> Table:
    dictionary = tuple(map(compose if tokenizer.composes else str, tokenizer.dictionary))
    segmenter = segmenters.jieba_cut(dictionary).__self__  # type: ignore[attr-defined]
    from jieba import finalseg

    counts = {word: count for word, count in segmenter.FREQ.items() if count}
    # Written out, since ties would fall otherwise under another language's logarithm.
    scores = {n: math.log(n) - math.log(segmenter.total) for n in sorted({1, *counts.values()})}
    return {
        "source": _credit("jieba"),
        "always_split": _always_split(dictionary),
        "start": finalseg.start_P,
        "transition": finalseg.trans_P,
        "emission": finalseg.emit_P,
        "scores": scores,
        "counts": counts,
    }


@functools.cache
def pinyin_table(style: str) -> Table:
    require_quietly("pypinyin", "exporting a model that spells in pinyin")
    from pypinyin import Style, lazy_pinyin
    from pypinyin.constants import PHRASES_DICT, PINYIN_DICT, RE_HANS

    spell = functools.partial(lazy_pinyin, style=Style.TONE2 if style == "tones" else Style.NORMAL)
    chinese = list(filter(RE_HANS.fullmatch, _every_character()))
    return {
        "source": _credit("pypinyin"),
        "chinese": _ranges(map(ord, chinese)),
        "characters": {c: spell(c)[0] for c in chinese if ord(c) in PINYIN_DICT},
        "phrases": {phrase: spell(phrase) for phrase in PHRASES_DICT if len(phrase) > 1},
    }
