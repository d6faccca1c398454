"""Every setting of a training run, and the checks on those that a user gives."""

# ruff: noqa: RUF009 (the helpers below return dataclasses.field)

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fastcnn.networks.architecture import FAMILIES, TEXTCNN
from fastcnn.text.pinyin import STYLES
from fastcnn.text.tokenizer import NAMES
from fastcnn.training.presets import (
    CHARACTER_MODEL,
    PRESETS,
    default_dev_fraction,
    default_linear_share,
    default_settings,
    pretrained_settings,
)

WEIGHT_DECAY = 0.01  # of adamw
ADADELTA = {"rho": 0.95, "eps": 1e-6}  # Kim's


@dataclass(frozen=True)
class Kind:
    """The values that a setting takes, and how to read one from a command line."""

    wanted: str
    accepts: Callable[[Any], bool]
    parse: Callable[[str], Any] = str


def _whole(low: int, high: int) -> Kind:
    def accepts(value: Any) -> bool:
        return isinstance(value, numbers.Integral) and low <= int(value) <= high

    return Kind(f"a whole number from {low} to {high:,}", accepts, int)


def _real(wanted: str, test: Callable[[Any], bool]) -> Kind:
    return Kind(wanted, lambda value: isinstance(value, numbers.Real) and test(value), float)


def _several(kind: Kind) -> Kind:
    def accepts(value: Any) -> bool:
        values = value if isinstance(value, Sequence) else [value]
        return len(values) > 0 and all(map(kind.accepts, values))

    return Kind(f"one or more of: {kind.wanted}", accepts, lambda s: tuple(map(int, s.split(","))))


def _one_of(*choices: str) -> Kind:
    return Kind(f"one of {', '.join(choices)}", lambda value: value in choices)


def _parse_weights(text: str) -> Any:
    pairs = (entry.rpartition("=") for entry in text.split(","))
    return text if text == "balanced" else {label: float(weight) for label, _, weight in pairs}


_COUNT, _COUNT_OR_0 = _whole(1, 10**9), _whole(0, 10**9)
_SHARE = _real("at least 0 and below 1", lambda value: 0 <= value < 1)
_RATE = _real("a number above 0", lambda value: 0 < value < math.inf)
_AMOUNT = _real("a number from 0", lambda value: 0 <= value < math.inf)
_FILE = Kind("a file's path", lambda value: isinstance(value, str) or hasattr(value, "__fspath__"))
_MODEL = Kind("a name on the Hugging Face Hub, or a folder", _FILE.accepts)
_FILE_OR_LIST = Kind(
    "a file's path or a list of strings",
    lambda value: (
        _FILE.accepts(value)
        or (isinstance(value, Sequence | set | frozenset) and set(map(type, value)) <= {str})
    ),
)
_TOKENIZER = Kind(f"one of {', '.join(NAMES)}, or a function", lambda v: v in NAMES or callable(v))
_WEIGHTS = Kind(
    '"balanced", or a weight from 0 for some labels (label=2,other=0.5)',
    lambda v: v == "balanced" or (isinstance(v, Mapping) and all(map(_AMOUNT.accepts, v.values()))),
    _parse_weights,
)


def _setting(default: Any, kind: Kind, help: str, only: str | None = None) -> Any:
    return field(default=default, metadata={"kind": kind, "help": help, "only": only})


def _textcnn(default: Any, kind: Kind, help: str) -> Any:
    return _setting(default, kind, help, TEXTCNN)


@dataclass(frozen=True)
class Recipe:
    """A run's settings. The defaults here are the plain ones that the presets start from."""

    model: str = _setting(TEXTCNN, _one_of(*FAMILIES), "the network")
    tokenizer: Any = _textcnn(
        None, _TOKENIZER, "how texts are split; the default follows the script"
    )
    stop_words: Any = _textcnn((), _FILE_OR_LIST, "tokens to drop, one to a line")
    user_dictionary: Any = _textcnn((), _FILE_OR_LIST, "a jieba user dictionary")
    pinyin: str | None = _setting(None, _one_of(*STYLES), "a character model's spelling", "char")
    max_length: int = _setting(2048, _whole(1, 100_000), "tokens read from each text")
    min_count: int = _textcnn(1, _COUNT, "rarer tokens are unknown")
    max_tokens: int = _textcnn(500_000, _COUNT, "the most tokens in the vocabulary")
    max_pairs: int = _textcnn(0, _COUNT_OR_0, "the most pairs of tokens given their own ids")
    pair_min_count: int = _textcnn(2, _COUNT, "rarer pairs get no id")
    encoder: Any = _textcnn(None, _MODEL, "a pretrained sentence encoder or static embeddings")
    vectors: Any = _textcnn(None, _FILE, "pretrained vectors: word2vec text, or .npz")
    vector_words: Any = _textcnn(None, _FILE, "the words of an .npz's rows, one to a line")
    max_unseen: int = _textcnn(50_000, _COUNT_OR_0, "the most pretrained words beyond the texts'")
    embedding: str = _textcnn("tuned", _one_of("tuned", "frozen", "two-channel"), "what learns")
    embed_dim: int = _textcnn(300, _whole(1, 8192), "the width of a token's vector")
    kernel_sizes: Any = _textcnn((3, 4, 5), _several(_whole(1, 64)), "the filters' widths")
    num_filters: Any = _textcnn(100, _several(_whole(1, 16384)), "filters of each width")
    padding: int = _textcnn(0, _whole(0, 63), "how far a filter may overhang a text's start")
    linear_share: float = _textcnn(0.0, _SHARE, "a linear term's share of the logits; 0 is none")
    init: str = _textcnn("torch", _one_of("torch", "small", "xavier", "kim"), "the first weights")

    epochs: int = _setting(20, _COUNT, "the most passes over the data")
    batch_size: int = _setting(50, _COUNT, "rows in a step, over all processes")
    optimizer: str = _setting("adam", _one_of("adam", "adamw", "adadelta", "muon"), "the optimizer")
    learning_rate: float = _setting(1e-3, _RATE, "the optimizer's rate")
    embedding_learning_rate: float = _textcnn(0.05, _RATE, "with adamw, the table's Adagrad rate")
    schedule: str = _setting(
        "constant", _one_of("constant", "linear"), "linear warms up, then decays"
    )
    epoch_decay: float = _setting(1.0, _RATE, "the rate's factor after each epoch")
    dropout: float = _setting(0.5, _SHARE, "the share of features dropped")
    token_dropout: float = _textcnn(0.0, _SHARE, "the share of tokens blanked")
    pair_dropout: float = _textcnn(0.0, _SHARE, "the share of pairs read as their first token")
    label_smoothing: float = _setting(0.0, _SHARE, "label smoothing")
    adversarial: float = _textcnn(0.0, _AMOUNT, "the size of an adversarial step on the vectors")
    max_norm: float = _textcnn(0.0, _AMOUNT, "a cap on the L2 norm of the classifier's rows")
    class_weight: Any = _setting(None, _WEIGHTS, "weights of the classes in the loss")

    dev_fraction: float = _setting(0.1, _SHARE, "the share held out when there is no dev set")
    check_every: int = _setting(0, _COUNT_OR_0, "steps between dev checks; 0 is each epoch")
    patience: int = _setting(0, _COUNT_OR_0, "stop after this many checks with no gain; 0 never")
    select: str = _setting("loss", _one_of("loss", "accuracy"), "what the best model is best at")
    cutoffs: str = _setting("none", _one_of("none", "f1"), "f1 tunes rare or several labels' own")
    seed: int = _setting(0, _whole(0, 2**32 - 1), "the seed of everything random")

    def as_record(self) -> dict[str, Any]:
        """The settings that are plain data. A model keeps the contents of the files itself."""
        files = ("stop_words", "user_dictionary", "encoder", "vectors", "vector_words")
        left_out = (*files, "max_unseen")  # which means nothing without its source
        record = {name: getattr(self, name) for name in SETTINGS if name not in left_out}
        if isinstance(self.class_weight, Mapping):
            record["class_weight"] = None
        if callable(self.tokenizer):
            record["tokenizer"] = None
        family = TEXTCNN if self.model == TEXTCNN else "char"
        return {k: v for k, v in record.items() if SETTINGS[k]["only"] in (None, family)}


SETTINGS = {setting.name: setting.metadata for setting in dataclasses.fields(Recipe)}


def check_names(settings: Mapping[str, Any]) -> None:
    for name in settings:
        if name not in SETTINGS:
            import difflib

            close = difflib.get_close_matches(name, SETTINGS, 1)
            raise TypeError(
                f"there is no setting {name!r}" + "".join(f"; try {c!r}" for c in close)
            )


def _plain(value: Any) -> Any:
    """Python's own numbers and tuples in place of NumPy's values and of other sequences."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(_plain, value)) if isinstance(value, list | tuple | range) else value


def _check_pretrained(given: Mapping[str, Any]) -> None:
    sources = given.keys() & {"encoder", "vectors"}
    if len(sources) > 1:
        raise ValueError("give an encoder or vectors, not both")
    for name, harmless in (("embedding", "tuned"), ("max_unseen", None)):
        if given.get(name, harmless) != harmless and not sources:
            raise ValueError(f"{name}={given[name]!r} needs pretrained vectors or an encoder")
    if "vector_words" in given and "vectors" not in given:
        raise ValueError(f"vector_words={given['vector_words']!r} needs pretrained vectors")
    if "encoder" in given and given.get("tokenizer") == "pinyin":
        raise ValueError("an encoder knows words, not pinyin's syllables; use another tokenizer")


def _checked(preset: str | None, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the user chose, by name or through the preset, checked."""
    if preset is not None and preset not in PRESETS:
        raise ValueError(f"preset must be one of {', '.join(PRESETS)}, not {preset!r}")
    given = {name: _plain(value) for name, value in settings.items() if value is not None}
    for name, value in given.items():
        if not (kind := SETTINGS[name]["kind"]).accepts(value):
            raise ValueError(f"{name} must be {kind.wanted}, not {value!r}")
    model = given.get("model", TEXTCNN)
    if preset and model != TEXTCNN:
        raise ValueError(f"the presets are TextCNNs, so {preset!r} cannot be a {model}")
    for name in given:
        if (only := SETTINGS[name]["only"]) and (only == TEXTCNN) != (model == TEXTCNN):
            raise ValueError(f"{name} does not apply to the model {model}")
    if given.get("optimizer") == "muon" and model == TEXTCNN:
        raise ValueError("the optimizer muon is for the character models")
    _check_pretrained(given)
    if isinstance(given.get("kernel_sizes"), int):
        given["kernel_sizes"] = (given["kernel_sizes"],)
    if isinstance(given.get("num_filters"), tuple) and len(given["num_filters"]) == 1:
        (given["num_filters"],) = given["num_filters"]
    base = PRESETS[preset] if preset else {} if model == TEXTCNN else CHARACTER_MODEL
    return _overridden(base, given)


def _overridden(base: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with the `given` settings, adapting those of its own that would no longer fit."""
    merged = {**base, **given}
    counts, widths = base.get("num_filters"), given.get("kernel_sizes")
    if isinstance(counts, tuple) and widths and len(counts) != len(widths):
        merged["num_filters"] = given.get("num_filters", sum(counts) // len(widths))
    # Adadelta's rate is on another scale than the other optimizers'.
    is_adadelta = merged.get("optimizer") == "adadelta"
    if is_adadelta != (base.get("optimizer") == "adadelta") and "learning_rate" not in given:
        merged["learning_rate"] = 1.0 if is_adadelta else Recipe.learning_rate
    return merged


class Choices:
    """The settings while the data is still being read. They end as one `Recipe`.

    What the user chose always stands. Without a preset, the data chooses a TextCNN's other
    settings, as its sizes become known.
    """

    def __init__(self, preset: str | None, settings: Mapping[str, Any]) -> None:
        self._settings = _checked(preset, settings)
        self._follows_data = preset is None and self["model"] == TEXTCNN
        self._given = set(self._settings)

    def is_given(self, name: str) -> bool:
        return name in self._given

    def changed_from(self, others: Mapping[str, Any]) -> list[str]:
        """The names of the given settings that have another value there."""
        given = (name for name in SETTINGS if name in self._given)
        return [name for name in given if _plain(self[name]) != _plain(others.get(name))]

    @property
    def is_pretrained(self) -> bool:
        return self.is_given("encoder") or self.is_given("vectors")

    @property
    def may_have_linear_term(self) -> bool:
        is_plain = self._settings.get("max_pairs") == 0
        return bool(self._settings.get("linear_share", self._follows_data and not is_plain))

    def __getitem__(self, name: str) -> Any:
        return self._settings.get(name, getattr(Recipe, name))

    def suit_rows(self, rows: int) -> None:
        if self._follows_data:
            self._settings.setdefault("dev_fraction", default_dev_fraction(rows))

    def suit_texts(self, rows: int, tokens: int, distinct_tokens: int, is_multi: bool) -> None:
        if self._follows_data:
            epochs = self._settings.get("epochs")
            defaults = default_settings(rows, tokens, distinct_tokens, is_multi, epochs)
            if self.is_pretrained:
                defaults = pretrained_settings(defaults, tokens / distinct_tokens)
            if self.may_have_linear_term:
                defaults["linear_share"] = default_linear_share(rows, self.is_pretrained)
            self._settings = _overridden(defaults, self._settings)

    def recipe(self, **found: Any) -> Recipe:
        """`found` are the settings that the texts or the vectors have decided."""
        return Recipe(**self._settings | found)
