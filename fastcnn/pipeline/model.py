"""A trained network with everything that turns a text into a label."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fastcnn.datafiles.dataset import Source
from fastcnn.frozen import freeze
from fastcnn.modules.charfcn import LRNCharFCN
from fastcnn.modules.textcnn import TextCNN
from fastcnn.pipeline.labels import Labels
from fastcnn.text.alphabet import CharEncoder
from fastcnn.text.ragged import Ragged
from fastcnn.text.vocabulary import Vocabulary

TEXTCNN = "textcnn"
_CHARACTER_FAMILIES: dict[str, dict[str, Any]] = {
    "lrn-charfcn": {},
    "lrn-charfcn-large": {"large": True},
    "lrn-charcnn": {"head": "dense"},
    "charcnn": {"head": "dense", "lrn": False},
}
FAMILIES = (TEXTCNN, *_CHARACTER_FAMILIES)

_TEXTS_PER_CHUNK = 16384  # tokenised at once: enough to be worth starting jieba's workers
_POSITIONS_PER_BATCH = 1 << 17
_LOGITS_PER_BATCH = 1 << 22
_WORTH_COMPARING = 1 << 13  # positions, from which the table saves more than checking it costs


def build_network(architecture: dict[str, Any], weights: dict[str, Tensor] | None = None) -> Any:
    """The network that `architecture` describes: newly initialised, or holding `weights`."""
    options = dict(architecture)
    family = options.pop("family")
    kind = TextCNN if family == TEXTCNN else LRNCharFCN
    options |= {} if family == TEXTCNN else _CHARACTER_FAMILIES[family]
    if weights is None:
        return kind(**options)
    if family == TEXTCNN:
        options["pretrained"] = weights["embedding.weight"]  # spares drawing a random table
    with torch.random.fork_rng(devices=[]):
        network = kind(**options)
    network.load_state_dict(weights)
    return network.eval().requires_grad_(False)


def padding_margin(architecture: dict[str, Any]) -> int:
    """The padding after a text beyond which more changes nothing."""
    if architecture["family"] == TEXTCNN:
        return max(architecture["kernel_sizes"])
    return architecture["length"]


def encode_characters(encoder: CharEncoder, texts: Sequence[str], counting: bool = True) -> Ragged:
    """The ids of each text without its blank tail and, if `counting`, how many were cut."""
    parts = []
    for start in range(0, max(len(texts), 1), 1024):
        ids = encoder.encode(texts[start : start + 1024], torch.int32).numpy()
        live = np.logical_or.accumulate(ids[:, ::-1] != 0, axis=1)[:, ::-1]
        parts.append((ids[live], live.sum(1, dtype=np.int32)))
    ids, lengths = map(np.concatenate, zip(*parts, strict=True))
    # Only a long text can have been cut, so only those are converted a second time.
    rows = np.flatnonzero(lengths > encoder.length // 2).tolist() if counting else ()
    longer = replace(encoder, length=encoder.length + 1) if len(rows) else encoder
    return Ragged(
        ids, lengths, sum(len(longer.normalize(texts[row])) > encoder.length for row in rows)
    )


def padded_batches(
    texts: Ragged, max_length: int, margin: int, classes: int
) -> Iterator[tuple[slice, Tensor]]:
    """Consecutive rows and their ids, in batches with a bounded number of ids and of logits."""
    width = min(texts.longest + margin, max_length)
    step = min(_POSITIONS_PER_BATCH // width, _LOGITS_PER_BATCH // classes) + 1
    for start in range(0, len(texts), step):
        rows = slice(start, start + step)
        batch = texts if step >= len(texts) else texts.part(rows)
        yield rows, torch.from_numpy(batch.padded(max_length, margin))


def worker_count(workers: int | None) -> int:
    """How many processes may segment texts: by default, as many as torch has threads."""
    if workers is not None and workers < 1:
        raise ValueError(f"workers must be at least 1, not {workers}")
    return workers or torch.get_num_threads()


@dataclass
class Model:
    encoder: Vocabulary | CharEncoder
    max_length: int
    architecture: dict[str, Any]
    module: nn.Module  # for fastcnn's own use, which never changes it; users get `network`
    labels: Labels
    settings: dict[str, Any]
    history: list[dict[str, float]]
    source: Source = field(default_factory=Source)
    device: torch.device = field(default=torch.device("cpu"))
    tabulates: bool = True  # if False, skip building the table: faster start, slower predictions
    _may_be_edited: bool = False

    @property
    def network(self) -> nn.Module:
        """The TextCNN or LRNCharFCN itself. Predictions follow any later change to it."""
        if not self._may_be_edited:
            self._may_be_edited = True
            vars(self).pop("_frozen", None)
        return self.module

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("_frozen", "_checked")
        }

    @cached_property
    def margin(self) -> int:
        return padding_margin(self.architecture)

    @cached_property
    def _on_cpu(self) -> bool:
        return self.device.type == "cpu"

    @cached_property
    def _frozen(self) -> Callable[[Tensor], Tensor]:
        return self._freeze()

    def _freeze(self) -> Callable[[Tensor], Tensor]:
        counts = self.encoder.commonness() if isinstance(self.encoder, Vocabulary) else None
        return freeze(
            self.module, token_counts=None if counts is None else torch.from_numpy(counts)
        )

    def _checked_table(self) -> Callable[[Tensor], Tensor]:
        """Frozen from the weights as they are now. Edits through `.data` leave no other trace."""
        weights = self.module.state_dict()
        frozen_from, table = vars(self).get("_checked", ({}, None))
        if frozen_from.keys() != weights.keys() or not all(
            torch.equal(frozen_from[name], tensor) for name, tensor in weights.items()
        ):
            frozen_from, table = {name: t.clone() for name, t in weights.items()}, self._freeze()
            vars(self)["_checked"] = frozen_from, table
        return table

    @contextmanager
    def _evaluating(self) -> Iterator[nn.Module]:
        """The module, without dropout or gradients whatever mode its user left it in."""
        was_training = self.module.training
        try:
            with torch.no_grad():
                yield self.module.eval() if was_training else self.module
        finally:
            if was_training:
                self.module.train()

    def batches(
        self, texts: Sequence[str], workers: int = 1, cut: Callable[[int], None] | None = None
    ) -> Iterator[tuple[slice, Tensor]]:
        """Consecutive rows of `texts`, with their ids. `cut` is told how many were too long."""
        sizes = (self.max_length, self.margin, len(self.labels.classes))
        for start in range(0, len(texts), _TEXTS_PER_CHUNK):
            chunk = texts[start : start + _TEXTS_PER_CHUNK]
            if isinstance(self.encoder, Vocabulary):
                encoded = self.encoder.encode(chunk, self.max_length, workers)
            else:
                encoded = encode_characters(self.encoder, chunk, counting=cut is not None)
            if cut:
                cut(encoded.cut)
            for rows, ids in padded_batches(encoded, *sizes):
                first = start + rows.start
                yield slice(first, first + ids.shape[0]), ids

    def logits(
        self, texts: Sequence[str], workers: int | None, cut: Callable[[int], None] | None = None
    ) -> Iterable[NDArray[np.float32]]:
        """The logits of `texts`, a batch at a time and at least once."""
        if len(texts) == 1 and cut is None and isinstance(self.encoder, Vocabulary):
            # Batching would cost more than the network does on one short text.
            ids = self.encoder.encode_one(texts[0], self.max_length, self.margin)
            return (self._run(torch.from_numpy(ids)),)
        if not texts:
            return (np.empty((0, len(self.labels.classes)), np.float32),)
        return (self._run(ids) for _, ids in self.batches(texts, worker_count(workers), cut))

    def _run(self, ids: Tensor) -> NDArray[np.float32]:
        if not self._on_cpu:
            ids = ids.to(self.device)
        if self.tabulates and not self._may_be_edited:
            logits = self._frozen(ids)
        elif self.tabulates and ids.numel() >= _WORTH_COMPARING:
            logits = self._checked_table()(ids)
        else:
            with self._evaluating() as network:
                logits = network(ids)
        return (logits if self._on_cpu else logits.cpu()).numpy()

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.labels.is_multi else logits.softmax(1)
