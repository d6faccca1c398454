"""From padded ids to logits: what a scorer does, and a TextCNN's in plain numpy."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fastcnn.networks.architecture import TABLE, Architecture
from fastcnn.runtime.linear_term import with_linear_term
from fastcnn.text.lexicon import Ids

Floats = NDArray[np.float32]
Arrays = Mapping[str, Any]  # by their names in the state dict

_SCORES_AT_ONCE = 1 << 21


class Scorer(Protocol):
    """Takes ids [texts, length]."""

    def logits(self, ids: Ids) -> Floats: ...

    def winning_windows(self, ids: Ids) -> tuple[Floats, Floats, Ids]:
        """A TextCNN's logits, then its features and their windows as `TextCNN` gives them."""


class Layer(NamedTuple):
    """A TextCNN's filters of one width."""

    weight: Floats  # [filters, width, dim]
    bias: Floats
    padding: int


def layers_of(architecture: Architecture, arrays: Arrays) -> list[Layer]:
    paddings = np.broadcast_to(architecture["padding"], len(architecture["kernel_sizes"]))
    return [
        Layer(arrays[f"convs.{index}.weight"][:, 0], arrays[f"convs.{index}.bias"], padding)
        for index, padding in enumerate(paddings.tolist())
    ]


class NumpyScorer:
    """For where the native library was not built."""

    def __init__(self, architecture: Architecture, arrays: Arrays) -> None:
        self._arrays, self._layers = arrays, layers_of(architecture, arrays)

    def logits(self, ids: Ids) -> Floats:
        return self.winning_windows(ids)[0]

    def winning_windows(self, ids: Ids) -> tuple[Floats, Floats, Ids]:
        weight, bias = self._arrays["fc.weight"], self._arrays["fc.bias"]
        step = _SCORES_AT_ONCE // (ids.shape[1] * weight.shape[1]) + 1
        parts = [self._pool(ids[start : start + step]) for start in range(0, len(ids), step)]
        features, starts = map(np.concatenate, zip(*parts, strict=True))
        return with_linear_term(self._arrays, ids, features @ weight.T + bias), features, starts

    def _pool(self, ids: Ids) -> tuple[Floats, Ids]:
        """Projects each distinct id once. A window's score is a sum of its ids' projections."""
        distinct, places = np.unique(ids, return_inverse=True)
        vectors = np.pad(self._arrays[TABLE][distinct], ((0, 1), (0, 0)))  # zeros, for outside
        features, starts = [], []
        for weight, bias, padding in self._layers:
            width = weight.shape[1]
            sides = (padding, max(padding, width - padding - ids.shape[1]))
            rows = np.pad(places.reshape(ids.shape), ((0, 0), sides), constant_values=-1)
            count = rows.shape[1] - width + 1
            taps = ((vectors @ weight[:, t].T)[rows[:, t : t + count]] for t in range(width))
            scores = sum(taps, next(taps))
            features.append(np.maximum(scores.max(1) + bias, 0))
            starts.append(np.where(features[-1] > 0, scores.argmax(1), -1))
        return np.hstack(features), np.hstack(starts).astype(np.int32)
