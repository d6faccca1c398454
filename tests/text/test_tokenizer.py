import gzip
import importlib
import pickle
import subprocess
import sys
import unicodedata

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fastcnn.datafiles.vectors import read_vectors
from fastcnn.text import composition, lexicon
from fastcnn.text import tokenizer as tokenizer_module
from fastcnn.text.lexicon import PAD, UNKNOWN
from fastcnn.text.tokenizer import CUSTOM, NAMES, RULES, Tokenizer, is_unspaced
from fastcnn.text.vocabulary import RESERVED, Corpus

MIXED = "我是NBA的球员😀 臺灣ＡＢ don't"
DICTIONARY = ("云原生数据库 10 n",)
TEXTS = st.text("aAbé中国'’ ,\n\0😀İ\u200d") | st.text(st.characters(exclude_categories=()))


def make(name):
    return Tokenizer(name, dictionary=DICTIONARY if name == "jieba" else ())


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("char", "我 是 n b a 的 球 员 😀 臺 灣 a b d o n ' t"),
        ("english", "我 是 nba 的 球 员 😀 臺 灣 ab don 't"),
        ("whitespace", "我是nba的球员😀 臺灣ab don't"),
        ("pinyin", "wo shi nba de qiu yuan 😀 tai wan ab don 't"),
    ],
)
def test_mixed_text(name, expected):
    assert Tokenizer(name)(MIXED) == expected.split()


@pytest.mark.parametrize("name", NAMES)
def test_spans_cover_the_text_and_match_the_ids(name):
    text, tokenizer = MIXED * 40, make(name)
    spans = tokenizer.spans(text)
    assert "".join(text[start:end] for _, start, end in spans) == text.replace(" ", "")
    corpus = Corpus.read(tokenizer, [text], 10_000, 1)
    assert [corpus.tokens[index] for index in corpus.texts.ids] == tokenizer(text)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(TEXTS, max_size=5), st.sampled_from(RULES), st.integers(1, 12), st.booleans())
@example([" ".join(map(str, range(500)))], "english", 1000, True)
@example(["b a, Ab B 中 'a Ünïcode extraordinary " * 20], "english", 70, False)
def test_the_compiled_lexicon_agrees_with_python(texts, rule, limit, grow):
    native = pytest.importorskip("fastcnn._runtime")
    arguments = ([*RESERVED, "a", "中", "ab", "'a"], ["b", ","], rule, lexicon.describe, grow)
    results = []
    for module in (native, lexicon):
        found = module.Lexicon(*arguments)
        ids, lengths = found.lookup(texts, limit)
        pairs = module.PairTable(np.array([[2, 3], [1, 1], [2, 2]], np.int32), 1000)
        merged = pairs.merge(ids, lengths)
        results.append((ids.tolist(), lengths.tolist(), merged.tolist(), found.tokens()))
    assert results[0] == results[1]


def test_folding_twice_changes_nothing():
    folded = lexicon.fold("".join(map(chr, [*range(0x3400), *range(0xF900, 0x10000)])))
    assert lexicon.fold(folded) == folded


def test_without_the_extension_python_takes_over_with_a_warning(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastcnn._runtime", None)
    monkeypatch.setattr(lexicon, "extension", lexicon.extension.__wrapped__)
    with pytest.warns(RuntimeWarning, match="C\\+\\+ compiler"):
        assert Corpus.read(Tokenizer("english"), ["a b a"], 9, 1).texts.ids.tolist() == [2, 3, 2]


def test_vocabulary_pairs_and_padding():
    corpus = Corpus.read(
        Tokenizer("english", ["The"]), ["b a c", "", "the a c b", "a", "c z"], 9, 1
    )
    vocabulary, texts = corpus.vocabulary(2, 100, 2, 100)
    assert vocabulary.tokens == [*RESERVED, "a", "c", "b"]
    assert vocabulary.pairs.tolist() == [[2, 3]]  # "a c"; no pair spans two texts
    assert texts.ids.tolist() == [4, 5, 3, 5, 3, 4, 2, 3, UNKNOWN]
    encoded = pickle.loads(pickle.dumps(vocabulary)).encode(["A c <PAD>", "", "c"], 3)
    assert encoded.padded(4, 2).tolist() == [[5, 3, UNKNOWN, PAD], [PAD] * 4, [3, PAD, PAD, PAD]]


def test_a_user_dictionary_is_read_once_and_not_for_each_text():
    class Counted(tuple):
        reads = 0

        def __iter__(self):
            Counted.reads += 1
            return super().__iter__()

    tokenizer = Tokenizer("jieba", (), Counted(DICTIONARY))
    assert tokenizer.prepare(["云原生数据库"] * 5, 9) == ["云原生数据库"] * 5
    assert Counted.reads == 1


def test_a_long_text_is_segmented_only_as_far_as_it_is_read():
    seen = []
    tokenizer = Tokenizer(CUSTOM, ["x"], cut=lambda text: seen.append(text) or text.split())
    assert Corpus.read(tokenizer, ["x word " * 100_000], 100, 1).texts.lengths.tolist() == [100]
    assert sum(map(len, seen)) < 1000


def test_jieba_gives_the_same_tokens_for_any_worker_count(monkeypatch):
    monkeypatch.setattr(tokenizer_module, "_CHARACTERS_PER_WORKER", 10)
    tokenizer = Tokenizer("jieba", ["的"], DICTIONARY)
    texts = [f"我们的云原生数据库发布第{n}版" for n in range(40)]
    assert tokenizer(texts[0])[:2] == ["我们", "云原生数据库"]
    assert tokenizer.prepare(texts, 50, workers=3) == tokenizer.prepare(texts, 50, workers=1)
    assert pickle.loads(pickle.dumps(tokenizer))(texts[0]) == tokenizer(texts[0])
    assert "云原生数据库" not in importlib.import_module("jieba").dt.FREQ


def test_jieba_is_quiet_and_leaves_the_temporary_folder_alone(tmp_path):
    code = (
        f"import tempfile; tempfile.tempdir = {str(tmp_path / 'missing')!r};"
        "from fastcnn.text.tokenizer import Tokenizer;"
        "assert len(Tokenizer('jieba')('\\u6211\\u4eec\\u53d1\\u5e03')) == 2"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_the_script_of_the_data():
    assert is_unspaced(["我是NBA的球员", "iPhone 发布"])
    assert not is_unspaced(["A trip to 北京 in the spring"])


VECTORS = "Apple 9 9\n apple  1\t2\n  8 8\n. . . 7 7\n中 3 -4e-1 \nunused 5 6\n"
is_wanted = {"中", "pear", "apple"}.__contains__


@pytest.mark.parametrize("header", ["", "5 2\n"])
@pytest.mark.parametrize("name", ["v.txt", "v.txt.gz"])
def test_word2vec_text(tmp_path, header, name):
    data = (header + VECTORS).encode()
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith("gz") else data)
    found = read_vectors(tmp_path / name, is_wanted)
    assert list(found) == ["apple", "中"]
    np.testing.assert_allclose(list(found.values()), [[1, 2], [3, -0.4]])


@pytest.mark.parametrize("line", ["pear 1", "pear 1 2 3", "pear 1 x", "pear nan 1"])
def test_a_bad_vector_is_named(tmp_path, line):
    (tmp_path / "v.txt").write_text(f"{VECTORS}{line}\n", "utf-8")
    with pytest.raises(ValueError, match=r"v\.txt, line 7"):
        read_vectors(tmp_path / "v.txt", is_wanted)


def test_npz_vectors_need_their_words(tmp_path):
    np.savez(tmp_path / "v.npz", embeddings=[[1.0, 2.0], [3.0, 4.0]])
    (tmp_path / "words.txt").write_text("apple\n中\n", "utf-8")
    found = read_vectors(tmp_path / "v.npz", is_wanted, tmp_path / "words.txt")
    assert {word: row.tolist() for word, row in found.items()} == {"apple": [1, 2], "中": [3, 4]}
    with pytest.raises(ValueError, match="--vector-words"):
        read_vectors(tmp_path / "v.npz", is_wanted)
    np.savez(tmp_path / "v.npz", embeddings=[[1.0], [3.0]], words=np.array(["a", "b"], object))
    assert list(read_vectors(tmp_path / "v.npz", is_wanted, tmp_path / "words.txt")) == list(found)
    with pytest.raises(ValueError, match="names its own words"):
        read_vectors(tmp_path / "v.txt", is_wanted, tmp_path / "words.txt")
    with pytest.raises(ValueError, match="is binary"):
        read_vectors(tmp_path / "v.bin.gz", is_wanted)


@pytest.mark.parametrize("name", ["char", "english", "whitespace", "jieba", "pinyin"])
def test_decomposed_text_gives_the_composed_tokens_at_its_own_offsets(name):
    composed = "Tiếng Việt, Grüße: 영화가 좋아요 がき 中文"
    decomposed = unicodedata.normalize("NFD", composed)
    tokenizer = Tokenizer(name, stop_words=[unicodedata.normalize("NFD", "việt")])
    vocabulary, ids = Corpus.read(tokenizer, [composed], 99, 1).vocabulary(1, 99, 1, 0)
    assert vocabulary.encode([decomposed], 99).ids.tolist() == ids.ids.tolist()
    assert "việt" not in tokenizer(composed)
    pieces = [
        [(token, unicodedata.normalize("NFC", text[a:b])) for token, a, b in tokenizer.spans(text)]
        for text in (composed, decomposed)
    ]
    assert pieces[0] == pieces[1]


def test_a_word_of_count_0_is_split_by_its_own_tokenizer_alone(monkeypatch):
    text, plain = "他来到了杭研大厦", Tokenizer("jieba")
    assert "杭研" not in Tokenizer("jieba", dictionary=["杭研 0"])(text)
    assert "杭研" in plain(text)
    finalseg = sys.modules["jieba.finalseg"]
    assert not finalseg.Force_Split_Words
    monkeypatch.setattr(finalseg, "Force_Split_Words", {"杭研"})
    assert "杭研" in plain(text)


def test_a_long_run_of_marks_is_sorted_before_python_composes_it(monkeypatch):
    text = "é" + "\u0301\u0316\u0f73\u0344" * 200 + "하\u11ab e\u0301"
    expected, seen = unicodedata.normalize("NFC", text), []

    def normalize(form, text):
        seen.append(text)
        return unicodedata.normalize(form, text)

    monkeypatch.setattr(composition, "normalize", normalize)
    assert composition.compose(text) == expected
    assert unicodedata.is_normalized("NFD", max(seen, key=len))
