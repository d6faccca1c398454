"""Word segmenters from other packages, each as a function from a text to its pieces."""

import functools
import io
from collections.abc import Callable, Iterable
from types import FunctionType, SimpleNamespace
from typing import Any

from fastcnn.packages import require_quietly
from fastcnn.text.lexicon import split
from fastcnn.text.pinyin import aligned_pinyin

Cut = Callable[[str], Iterable[str]]


def _jieba() -> Any:
    return require_quietly("jieba", "this tokenizer")


def _with_globals(function: Any, **replaced: Any) -> Any:
    return FunctionType(
        function.__code__, function.__globals__ | replaced, None, function.__defaults__
    )


@functools.lru_cache(maxsize=2)
def jieba_cut(dictionary: tuple[str, ...]) -> Cut:
    """A private jieba, which neither sees nor changes the words added to any other."""
    jieba = _jieba()
    # jieba keeps the words of count 0, which it always splits, in one set for the whole process.
    # These two methods are all that reach that set, and here they get one of their own.
    always_split: set[str] = set()
    finalseg = SimpleNamespace(
        add_force_split=always_split.add,
        cut=_with_globals(jieba.finalseg.cut, Force_Split_Words=always_split),
    )
    methods = {
        name: _with_globals(getattr(jieba.Tokenizer, name), finalseg=finalseg)
        for name in ("add_word", "_Tokenizer__cut_DAG")
    }
    segmenter = type("Tokenizer", (jieba.Tokenizer,), methods)()
    # `initialize` logs, and trusts a marshalled cache in the shared temporary folder.
    segmenter.FREQ, segmenter.total = segmenter.gen_pfdict(segmenter.get_dict_file())
    segmenter.initialized = True
    segmenter.load_userdict(io.StringIO("\n".join(dictionary)))
    return segmenter.cut


def unmatchable_words(dictionary: Iterable[str]) -> list[str]:
    """The entries that jieba never finds, since it first cuts a text at spaces and most marks."""
    jieba = _jieba()
    words = (jieba.re_userdict.match(entry)[1] for entry in dictionary if entry)
    return [word for word in words if len(word) > 1 and not jieba.re_han_default.fullmatch(word)]


def rjieba_cut() -> Cut:
    try:
        import rjieba
    except ImportError:
        raise ImportError("this tokenizer needs rjieba: pip install 'fastcnn[rjieba]'") from None
    return lambda text: rjieba.cut(text.encode(errors="replace").decode())  # lone surrogates


def checked(cut: Cut) -> Cut:
    """A user's function, with its result checked and the spaces inside a token replaced."""

    def checked_cut(text: str) -> list[str]:
        words = cut(text)
        tokens = list(words) if isinstance(words, Iterable) else [words]
        if isinstance(words, str) or not all(isinstance(token, str) for token in tokens):
            raise ValueError(f"a tokenizer must return a list of strings, not {words!r:.60}")
        return ["_".join(token.split()) for token in tokens]

    return checked_cut


def pinyin_cut(text: str) -> list[str]:
    return [token for token, _, _ in pinyin_spans(text)]


def pinyin_spans(text: str) -> list[tuple[str, int, int]]:
    """A toneless syllable for each Chinese character; other scripts are split into words."""
    spelled = aligned_pinyin(text)
    return [
        (spelled[start] if spelled[start] != text[start] else token, start, end)
        for token, start, end in split(text, "english")
    ]
