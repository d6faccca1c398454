"""Making room in a model for new tokens and classes, without changing what it makes of a text."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastcnn.networks.architecture import LINEAR, PRIOR, TABLE
from fastcnn.runtime.labels import INDICATOR, Label, Labels
from fastcnn.runtime.model import Model
from fastcnn.text.lexicon import UNKNOWN
from fastcnn.text.vocabulary import Vocabulary

_OLD_PLACES_PER_NEW = 4


def merged_labels(old: Labels, rows: Sequence[list[Label]], columns: list[Label]) -> Labels:
    found = columns or dict.fromkeys(label for row in rows for label in row)
    classes = [*old.classes, *(label for label in found if label not in old.index)]
    if len({isinstance(label, str) for label in classes}) > 1:
        raise ValueError(
            f"the model's labels are like {classes[0]!r}, but a new one is {classes[-1]!r}; "
            "use one kind"
        )
    classes = classes if old.form == INDICATOR else sorted(classes)
    by_label = dict(zip(old.classes, old.cutoffs or (), strict=False))
    cutoffs = old.cutoffs and [by_label.get(label, 0.0) for label in classes]
    return Labels(classes, old.form, old.may_be_empty or not all(rows), cutoffs)


def _interleaved[Item: Hashable](old: Sequence[Item], new: Sequence[Item]) -> list[Item]:
    """Both lists are commonest first, and so is the result, roughly."""
    places = {item: _OLD_PLACES_PER_NEW * place for place, item in enumerate(new)}
    for place, item in enumerate(old):
        places[item] = min(place, places.get(item, place))
    return sorted(places, key=places.__getitem__)


def _spelled_pairs(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    tokens = vocabulary.tokens
    return [(tokens[first], tokens[second]) for first, second in vocabulary.pairs.tolist()]


def _merged_vocabulary(old: Vocabulary, new: Vocabulary) -> tuple[Vocabulary, NDArray[np.int64]]:
    """Also, for each of its ids, the old id that was read in its place."""
    old_pairs = _spelled_pairs(old)
    tokens, pairs = (
        _interleaved(old.tokens, new.tokens),
        _interleaved(old_pairs, _spelled_pairs(new)),
    )
    ids = {token: index for index, token in enumerate(tokens)}
    numbered = np.array([(ids[first], ids[second]) for first, second in pairs], np.int32)
    old_ids: dict[Any, int] = {item: index for index, item in enumerate([*old.tokens, *old_pairs])}
    origins = [old_ids.get(token, UNKNOWN) for token in tokens]
    origins += [old_ids.get(pair, origins[ids[pair[0]]]) for pair in pairs]
    return Vocabulary(old.tokenizer, tokens, numbered.reshape(-1, 2)), np.array(origins)


def widened(old: Model, new: Vocabulary, labels: Labels) -> Model:
    """It has a linear term, if only of zeros. A new class gets the mean of the old logits."""
    assert isinstance(old.encoder, Vocabulary)
    vocabulary, origins = _merged_vocabulary(old.encoder, new)
    arrays, count = (
        {name: np.asarray(array) for name, array in old.weights().items()},
        len(old.labels.classes),
    )
    columns = np.array([old.labels.index.get(label, count) for label in labels.classes])

    def with_new_classes(by_class: NDArray[Any], axis: int) -> NDArray[Any]:
        # Several labels do not compete, so there the others say nothing about a new one.
        mean = by_class.mean(axis, keepdims=True) * (not labels.is_multi)
        return np.concatenate([by_class, mean], axis).take(columns, axis)

    linear = arrays.get(LINEAR, np.zeros((len(old.encoder), count), np.float32))
    (on_nothing,) = old.logits([""], workers=1)
    arrays |= {name: with_new_classes(arrays[name], 0) for name in ("fc.weight", "fc.bias")}
    arrays[TABLE], arrays[LINEAR] = arrays[TABLE][origins], with_new_classes(linear[origins], 1)
    arrays[PRIOR] = with_new_classes(on_nothing[0], 0)
    sizes = {"vocab_size": len(vocabulary), "num_classes": len(columns), "linear": True}
    architecture = old.architecture | sizes
    return replace(
        old,
        encoder=vocabulary,
        architecture=architecture,
        arrays=arrays,
        labels=labels,
        device=None,
    )
