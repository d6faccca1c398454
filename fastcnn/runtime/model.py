"""A trained network's arrays, with everything that turns a text into a label."""

import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from fastcnn.datafiles.source import Source
from fastcnn.networks.architecture import TABLE, Architecture, padding_margin
from fastcnn.packages import require
from fastcnn.runtime.labels import Labels
from fastcnn.runtime.predictor import NativePredictor, PaddingPredictor, Predictor
from fastcnn.runtime.scorer import Arrays, Floats, NumpyScorer, Scorer
from fastcnn.text.alphabet import CharEncoder
from fastcnn.text.lexicon import extension
from fastcnn.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from torch import nn

    from fastcnn.networks.scorer import ModuleScorer

MEMORY_BUDGET = 512 << 20
_TEXTS_PER_CHUNK = 16384  # tokenised at once: enough to be worth starting jieba's workers
_LOGITS_PER_BATCH = 1 << 22


@functools.cache
def _usable_cpus() -> int:
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(asked):
        return int(asked)
    return extension().usable_cpus() if extension() else os.cpu_count() or 1


def worker_count(workers: int | None) -> int:
    """How many threads or processes may share a job: by default, torch's count if it is loaded."""
    if workers is None:
        return getattr(sys.modules.get("torch"), "get_num_threads", _usable_cpus)()
    if not isinstance(workers, int | np.integer) or not 1 <= workers <= sys.maxsize:
        raise ValueError(f"workers must be at least 1, and a whole number, not {workers!r}")
    return int(workers)


def texts_per_batch(classes: int) -> int:
    """The most texts to score at once, so that memory does not grow with texts times classes."""
    return min(_LOGITS_PER_BATCH // classes + 1, _TEXTS_PER_CHUNK)


@dataclass(frozen=True, eq=False)
class Model:
    encoder: Vocabulary | CharEncoder
    max_length: int
    architecture: Architecture
    arrays: Arrays = field(repr=False)  # as trained or loaded; `weights` follows later edits
    labels: Labels
    settings: dict[str, Any]
    history: list[dict[str, float]]
    source: Source = field(default_factory=Source)
    device: str | None = None  # by default the CPU for a TextCNN, and otherwise a GPU if any
    memory_budget: int = MEMORY_BUDGET  # bytes, for a TextCNN's table of projections
    # Under "arrays" or "module", by what it computes from. The module's is used once it exists.
    _predictors: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        if isinstance(self.encoder, Vocabulary):
            self.encoder.tokenizer.load_dictionaries()
        if isinstance(self.encoder, CharEncoder):
            self._module_scorer("a character model", self.device)
        elif self.device not in (None, "cpu"):
            self._module_scorer(f"the device {self.device!r}", self.device)
        elif extension():  # made now, so that processes forked later share its table
            self._predictors["arrays"] = NativePredictor(
                self.encoder, self.max_length, self.architecture, self.arrays, self.memory_budget
            )
        else:
            self._predictors["arrays"] = self._through(NumpyScorer(self.architecture, self.arrays))

    def _through(self, scorer: Scorer) -> Predictor:
        return PaddingPredictor(self.encoder, self.max_length, self.margin, scorer)

    def _module_scorer(self, purpose: str, device: str | None) -> "ModuleScorer":
        if "module" not in self._predictors:
            require("torch", purpose)
            from fastcnn.networks.scorer import ModuleScorer

            counts = self.encoder.commonness() if isinstance(self.encoder, Vocabulary) else None
            made = ModuleScorer(self.architecture, self.arrays, device, self.memory_budget, counts)
            self._predictors.setdefault("module", self._through(made))  # the first thread's wins
        return self._predictors["module"].scorer

    @property
    def predictor(self) -> Predictor:
        return self._predictors.get("module") or self._predictors["arrays"]

    @property
    def network(self) -> "nn.Module":
        """The TextCNN or LRNCharFCN, made on first use. Predictions follow any change to it."""
        return self._module_scorer("fitted.network", "cpu").lend()

    def weights(self) -> Arrays:
        """`arrays`, with any edits of `network`."""
        module = self._predictors.get("module")
        if module is None or not module.scorer.may_be_edited:
            return self.arrays
        edited = module.scorer.arrays()
        if TABLE in self.arrays and np.array_equal(edited.get(TABLE), self.arrays[TABLE]):
            edited[TABLE] = self.arrays[TABLE]  # which may be compressed
        return edited

    @property
    def margin(self) -> int:
        return padding_margin(self.architecture)

    def logits(
        self, texts: Sequence[str], workers: int | None, cut: Callable[[int], None] | None = None
    ) -> Iterable[Floats]:
        """The logits, a batch at a time and at least once. `cut` is told of texts too long."""
        if len(texts) == 1 and cut is None:  # batching would take longer than a short text does
            return self.predictor.logits(texts, 1, False)[:1]
        return self._batches_of_logits(texts, worker_count(workers), cut)

    def _batches_of_logits(
        self, texts: Sequence[str], workers: int, cut: Callable[[int], None] | None
    ) -> Iterator[Floats]:
        classes = len(self.labels.classes)
        if not texts:
            yield np.empty((0, classes), np.float32)
        for start in range(0, len(texts), step := texts_per_batch(classes)):
            logits, count = self.predictor.logits(texts[start : start + step], workers, bool(cut))
            if cut:
                cut(count)
            yield logits
