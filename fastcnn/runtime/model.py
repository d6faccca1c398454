"""A trained network's arrays, with everything that turns a text into a label."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from fastcnn.datafiles.dataset import Source
from fastcnn.networks.architecture import TABLE, Architecture, padding_margin
from fastcnn.packages import require
from fastcnn.runtime.labels import Labels
from fastcnn.runtime.scorer import Arrays, Floats, NumpyScorer, Scorer
from fastcnn.text.alphabet import CharEncoder
from fastcnn.text.lexicon import Ids
from fastcnn.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from torch import nn

    from fastcnn.networks.scorer import ModuleScorer

MEMORY_BUDGET = 512 << 20
_TEXTS_PER_CHUNK = 16384  # tokenised at once: enough to be worth starting jieba's workers
_LOGITS_PER_BATCH = 1 << 22


def worker_count(workers: int | None) -> int:
    """How many threads or processes may share a job: by default, as many as torch would use."""
    if workers is not None and workers < 1:
        raise ValueError(f"workers must be at least 1, not {workers}")
    if workers:
        return workers
    if torch := sys.modules.get("torch"):
        return torch.get_num_threads()
    return os.cpu_count() or 1


def texts_per_batch(classes: int) -> int:
    """The most texts to score at once, so that memory does not grow with texts times classes."""
    return _LOGITS_PER_BATCH // classes + 1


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
    _scorers: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        if isinstance(self.encoder, CharEncoder):
            self._module_scorer("a character model", self.device)
        elif self.device not in (None, "cpu"):
            self._module_scorer(f"the device {self.device!r}", self.device)
        else:
            self._scorers["arrays"] = NumpyScorer(self.architecture, self.arrays)

    def _module_scorer(self, purpose: str, device: str | None) -> "ModuleScorer":
        if "module" not in self._scorers:
            require("torch", purpose)
            from fastcnn.networks.scorer import ModuleScorer

            counts = self.encoder.commonness() if isinstance(self.encoder, Vocabulary) else None
            made = ModuleScorer(self.architecture, self.arrays, device, self.memory_budget, counts)
            self._scorers.setdefault("module", made)  # of two racing threads, the first wins
        return self._scorers["module"]

    @property
    def scorer(self) -> Scorer:
        return self._scorers.get("module") or self._scorers["arrays"]

    @property
    def network(self) -> "nn.Module":
        """The TextCNN or LRNCharFCN, made on first use. Predictions follow any change to it."""
        return self._module_scorer("fitted.network", "cpu").lend()

    def weights(self) -> Arrays:
        """`arrays`, with any edits of `network`."""
        scorer = self._scorers.get("module")
        if scorer is None or not scorer.may_be_edited:
            return self.arrays
        edited = scorer.arrays()
        if TABLE in self.arrays and np.array_equal(edited.get(TABLE), self.arrays[TABLE]):
            edited[TABLE] = self.arrays[TABLE]  # which may be compressed
        return edited

    @property
    def margin(self) -> int:
        return padding_margin(self.architecture)

    def batches(
        self, texts: Sequence[str], workers: int = 1, cut: Callable[[int], None] | None = None
    ) -> Iterator[tuple[slice, Ids]]:
        """Consecutive rows of `texts`, with their ids. `cut` is told how many were too long."""
        sizes = (self.max_length, self.margin, texts_per_batch(len(self.labels.classes)))
        for start in range(0, len(texts), _TEXTS_PER_CHUNK):
            chunk = texts[start : start + _TEXTS_PER_CHUNK]
            if isinstance(self.encoder, Vocabulary):
                encoded = self.encoder.encode(chunk, self.max_length, workers)
            else:
                encoded = self.encoder.encode_ragged(chunk, counting=cut is not None)
            if cut:
                cut(encoded.cut)
            for rows, ids in encoded.batches(*sizes):
                first = start + rows.start
                yield slice(first, first + len(ids)), ids

    def logits(
        self, texts: Sequence[str], workers: int | None, cut: Callable[[int], None] | None = None
    ) -> Iterable[Floats]:
        """The logits of `texts`, a batch at a time and at least once."""
        if not texts:
            return (np.empty((0, len(self.labels.classes)), np.float32),)
        batches = self.batches(texts, worker_count(workers), cut)
        return (self.scorer.logits(ids) for _, ids in batches)
