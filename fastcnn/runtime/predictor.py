"""From texts to logits: a TextCNN's in one native call, and any network's through a scorer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fastcnn.networks.architecture import LINEAR, PRIOR, TABLE, Architecture
from fastcnn.runtime.scorer import Arrays, Floats, Scorer, layers_of
from fastcnn.text.alphabet import CharEncoder
from fastcnn.text.composition import compose
from fastcnn.text.lexicon import Ids, extension
from fastcnn.text.tokenizer import RULES
from fastcnn.text.vocabulary import Vocabulary


class Predictor(Protocol):
    def logits(self, texts: Sequence[str], workers: int, counting: bool) -> tuple[Floats, int]:
        """The logits of one or more texts and, if `counting`, how many of those were cut."""

    def winning_windows(self, ids: Ids) -> tuple[Floats, Floats, Ids]:
        """As `Scorer.winning_windows`."""


@dataclass(frozen=True)
class PaddingPredictor:
    """Encodes the texts, and hands a scorer padded batches of their ids."""

    encoder: Vocabulary | CharEncoder
    max_length: int
    margin: int
    scorer: Scorer

    def logits(self, texts: Sequence[str], workers: int, counting: bool) -> tuple[Floats, int]:
        if isinstance(self.encoder, Vocabulary):
            encoded = self.encoder.encode(texts, self.max_length, workers)
        else:
            encoded = self.encoder.encode_ragged(texts, counting)
        batches = encoded.batches(self.max_length, self.margin, len(texts))
        return np.concatenate([self.scorer.logits(ids) for _, ids in batches]), encoded.cut

    def winning_windows(self, ids: Ids) -> tuple[Floats, Floats, Ids]:
        return self.scorer.winning_windows(ids)


class NativePredictor:
    """csrc/core/predict. Only a tokenizer from another package runs in Python first."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        max_length: int,
        architecture: Architecture,
        arrays: Arrays,
        memory_budget: int,
    ) -> None:
        tokenizer, table, layers = (
            vocabulary.tokenizer,
            arrays[TABLE],
            layers_of(architecture, arrays),
        )
        if not isinstance(table, np.ndarray):
            # A compressed row is coefficients @ basis. With the basis moved into the filters, the
            # coefficients serve as the row. Unlike `@`, einsum starts no threads of its own.
            layers = [
                layer._replace(weight=np.einsum("fwd,cd->fwc", layer.weight, table.basis))
                for layer in layers
            ]
        self._segmenter = None if tokenizer.name in RULES else tokenizer
        self._max_length = max_length
        self._native = extension().Predictor(
            lexicon=vocabulary.lexicon,
            pairs=vocabulary.pair_table,
            compose=compose if tokenizer.composes and not self._segmenter else None,
            max_length=max_length,
            table=table,
            layers=layers,
            class_weight=arrays["fc.weight"],
            class_bias=arrays["fc.bias"],
            linear_weight=arrays.get(LINEAR),
            prior=arrays.get(PRIOR),
            memory_budget=min(memory_budget, 1 << 62),
        )

    @property
    def tabulated_rows(self) -> int:
        """How many ids have their projections kept, by any process that shares the table."""
        return self._native.tabulated_rows

    def logits(self, texts: Sequence[str], workers: int, counting: bool) -> tuple[Floats, int]:
        if self._segmenter:
            texts = self._segmenter.prepare(texts, self._max_length + 1, workers)
        return self._native.logits(texts, workers)

    def winning_windows(self, ids: Ids) -> tuple[Floats, Floats, Ids]:
        return self._native.winning_windows(ids)
