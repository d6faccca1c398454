"""The character encoder and the pinyin speller."""

import dataclasses
import pickle
import random
import unicodedata

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pypinyin import Style, lazy_pinyin
from pypinyin.constants import PHRASES_DICT

from fastcnn.text import alphabet
from fastcnn.text.alphabet import DEFAULT_ALPHABET, CharEncoder
from fastcnn.text.pinyin import STYLES, aligned_pinyin, to_pinyin

PHRASES = sorted(PHRASES_DICT)


def pypinyin_text(text, style):
    if style == "tones":
        return " ".join(lazy_pinyin(text, Style.TONE2))
    return "".join(lazy_pinyin(text))


def tangled_phrases(generator, pieces):
    """Whole phrases, their beginnings and their ends, among other characters."""
    text = []
    for phrase in generator.choices(PHRASES, k=pieces):
        cut = generator.randrange(1, len(phrase) + 1)
        other = generator.choice(["，", " ", "NBA", "\n", "😀", "〇", "㐂", "𠀀", "e\u0301"])
        text.append(generator.choice([phrase, phrase[:cut], phrase[:cut], phrase[cut:], other]))
    return "".join(text)


def plain_encoding(encoder, text):
    text = unicodedata.normalize("NFKC", text)
    text = pypinyin_text(text, encoder.pinyin) if encoder.pinyin else text
    ids = [encoder.alphabet.find(symbol) + 1 for symbol in text.lower()[: encoder.length]]
    return ids + [0] * (encoder.length - len(ids))


def test_both_styles_and_polyphones():
    assert to_pinyin("苹果") == "pingguo"
    assert to_pinyin("苹果", "tones") == "pi2ng guo3"
    assert to_pinyin("银行的行动") == "yinhangdexingdong"
    assert to_pinyin("我是NBA的球员", "tones") == "wo3 shi4 NBA de qiu2 yua2n"
    assert to_pinyin("") == ""


@pytest.mark.parametrize("style", STYLES)
def test_pinyin_equals_pypinyin(style):
    generator = random.Random(0)
    for _ in range(600):
        text = tangled_phrases(generator, 8)
        assert to_pinyin(text, style) == pypinyin_text(text, style)


def test_unfinished_phrase_at_the_end_of_a_run_is_read_as_pypinyin_reads_it():
    beginnings = [phrase[:3] for phrase in PHRASES if len(phrase) > 3]
    hiding = [text for text in beginnings if text[1:] in PHRASES_DICT]
    assert len(hiding) > 100
    for text in hiding:
        assert to_pinyin(f"{text}。{text}", "tones") == pypinyin_text(f"{text}。{text}", "tones")


def test_aligned_form_has_one_entry_per_character():
    assert aligned_pinyin("a 銀行😀银行")[-3:] == ["😀", "yin", "hang"]
    text = tangled_phrases(random.Random(1), 500)
    assert aligned_pinyin(text) == lazy_pinyin(text, errors=list)
    assert len(aligned_pinyin(text)) == len(text)


def test_default_alphabet():
    encoder = CharEncoder()
    ids = encoder.encode([DEFAULT_ALPHABET, "Ａ b€\ud800z", ""])
    assert encoder.alphabet_size == 69
    assert (ids.shape, ids.dtype) == ((3, 1014), torch.int64)
    assert ids[0, :70].tolist() == [*range(1, 70), 0]
    assert ids[1, :7].tolist() == [1, 0, 2, 0, 0, 26, 0]
    assert not ids[2].any()
    assert encoder.encode([], torch.int32).shape == (0, 1014)


def test_own_alphabet_may_hold_spaces_capitals_and_any_script():
    encoder = CharEncoder("Aя 😀", length=6, lowercase=False)
    assert encoder.encode(["aAя 😀😁", "A a"]).tolist() == [[0, 1, 2, 3, 4, 0], [1, 3, 0, 0, 0, 0]]


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.text(max_size=300), max_size=4), st.integers(1, 80))
def test_encoding_equals_the_plain_definition(texts, length):
    encoder = CharEncoder(DEFAULT_ALPHABET + "éσς가", length)
    assert encoder.encode(texts).tolist() == [plain_encoding(encoder, text) for text in texts]


@pytest.mark.parametrize("pinyin", [None, *STYLES])
def test_long_texts_are_cut_as_if_converted_whole(pinyin):
    generator = random.Random(2)
    for length in range(1, 400, 9):
        encoder = CharEncoder(DEFAULT_ALPHABET + "é각", length, pinyin)
        texts = [tangled_phrases(generator, 150), "e\u0301" * 600, "\u1100\u1161\u11a8" * 600]
        assert encoder.encode(texts).tolist() == [plain_encoding(encoder, text) for text in texts]


def test_only_the_start_of_a_long_text_is_converted(monkeypatch):
    converted = []
    monkeypatch.setattr(
        alphabet, "to_pinyin", lambda text, style: converted.append(text) or to_pinyin(text, style)
    )
    CharEncoder(pinyin="plain").encode(["银行的行动。" * 200_000])
    assert 0 < sum(map(len, converted)) < 1014


def test_encoder_survives_saving():
    encoder = CharEncoder("abcgnhiy", 12, "tones")
    expected = encoder.encode(["银行"])
    for copy in (CharEncoder(**dataclasses.asdict(encoder)), pickle.loads(pickle.dumps(encoder))):
        assert torch.equal(copy.encode(["银行"]), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: CharEncoder(""), "non-empty"),
        (lambda: CharEncoder("a-b-"), "'-' 2 times"),
        (lambda: CharEncoder("aB"), "'B', which is never read"),
        (lambda: CharEncoder("a好", pinyin="plain"), "into 'hao'"),
        (lambda: CharEncoder(length=0), "positive integer"),
        (lambda: CharEncoder(pinyin=True), "pinyin style"),
        (lambda: to_pinyin("好", "tone3"), "'tone3'"),
        (lambda: CharEncoder().encode("one text"), "list of texts"),
        (lambda: CharEncoder().encode(["text", None]), "NoneType"),
        (lambda: CharEncoder().encode(["text"], torch.float32), "float32"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
