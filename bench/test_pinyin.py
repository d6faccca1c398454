"""Pinyin against pypinyin, after checking that every text of the corpus comes out the same."""

import random

import pytest
from pypinyin import Style, lazy_pinyin
from pypinyin.constants import PHRASES_DICT

from bench.timing import rotate
from bench.workloads import DATA
from fastcnn.text.pinyin import STYLES, to_pinyin

LENGTHS = {"thucnews_titles": 20, "cnews": 1000}  # a text's typical number of characters
CHARACTERS_PER_CALL = 10_000


def corpus_texts(corpus):
    if DATA:
        with open(DATA / corpus / "test.txt", encoding="utf-8") as file:
            return [max(line.rstrip("\n").split("\t"), key=len) for line in file]
    generator, length = random.Random(0), LENGTHS[corpus]
    pieces = [*generator.sample(sorted(PHRASES_DICT), 5000), *"，。的了" * 500]
    return ["".join(generator.choices(pieces, k=length))[:length] for _ in range(200_000 // length)]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("corpus", LENGTHS)
def test_pinyin(compare, corpus, style):
    separator, target = (" ", Style.TONE2) if style == "tones" else ("", Style.NORMAL)

    def ours(texts):
        return [to_pinyin(text, style) for text in texts]

    def theirs(texts):
        return [separator.join(lazy_pinyin(text, target)) for text in texts]

    texts = corpus_texts(corpus)
    assert ours(texts) == theirs(texts)
    size = CHARACTERS_PER_CALL // LENGTHS[corpus]
    # Sorted and dealt out, so that every call gets about the same number of characters.
    count, by_length = len(texts) // size, sorted(texts, key=len)
    calls = [by_length[first::count] for first in range(count)]
    name = corpus if DATA else f"dictionary phrases, {LENGTHS[corpus]} characters"
    row = compare(
        f"pinyin, {style}", name, rotate(ours, calls), {"pypinyin": rotate(theirs, calls)}
    )
    if row:
        characters = sum(map(len, texts)) / count
        row["notes"] = f"{characters / row['fastcnn'] / 1e6:.1f}M characters a second"
