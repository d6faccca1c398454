"""The benchmarks' models and batches: real text from FASTCNN_DATA, or else Zipf ids like it."""

import csv
import os
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import fastcnn
from fastcnn.backends import cpu
from fastcnn.backends.support.matrix_units import bfloat16_speedup
from fastcnn.datafiles.dataset import read_training_file

DATA = Path(os.environ["FASTCNN_DATA"]) if os.environ.get("FASTCNN_DATA") else None
SOURCE = "real text" if DATA else "Zipf ids (FASTCNN_DATA is not set)"
HAS_MATRIX_UNITS = bfloat16_speedup(cpu.level) > 0
CLASSES = 10
TITLES = "thucnews_titles"
FILES = {
    TITLES: ("train.txt", "test.txt"),
    "cnews": ("train.txt", "test.txt"),
    "ag_news": ("train_large.csv", "test.csv"),
    "dbpedia_sample": ("train.csv", "test.csv"),
}
_CACHE = Path(__file__).parent.parent / ".benchmarks"


@dataclass(frozen=True)
class Workload:
    name: str
    vocab_size: int
    embed_dim: int
    widths: tuple[int, ...]
    filters: int
    batch: int
    length: int
    corpus: str | None  # None: uniform random ids
    words: bool = True
    distinct: int = 0  # in a real batch
    filled: float = 1.0  # the share of a real batch that is not padding

    def model(self, **options: Any) -> fastcnn.TextCNN:
        torch.manual_seed(0)
        sizes = (self.vocab_size, self.embed_dim, CLASSES, self.widths, self.filters)
        return fastcnn.TextCNN(*sizes, padding_idx=self.vocab_size - 1, **options)

    def batches(self, batch: int | None = None) -> list[tuple[Tensor, Tensor]]:
        """Shuffled (ids, labels). Ids are in order of frequency, and the last one is padding."""
        return _split(_texts(self), batch or self.batch, CLASSES)


REAL = [
    Workload("titles-char", 4762, 300, (2, 3, 4), 256, 128, 32, "thucnews_titles", False, 965, 0.6),
    Workload("articles-word", 100_000, 300, (2, 3, 4), 256, 32, 256, "cnews", True, 2676, 0.88),
    Workload(
        "titles-word", 249_925, 150, (3, 4, 5), 100, 50, 75, "thucnews_titles", True, 423, 0.14
    ),
]
WORST_CASE = Workload("worst-case", 100_000, 300, (2, 3, 4), 256, 32, 256, None)


def encoder_head() -> fastcnn.TextCNN:
    """Convolutions over the vectors of a BERT-sized encoder."""
    torch.manual_seed(0)
    return fastcnn.TextCNN(None, 768, CLASSES, (2, 3, 4), 256)


def encoder_batches() -> list[tuple[Tensor, Tensor]]:
    """(random vectors [32, 128, 768] that need a gradient, labels)."""
    torch.manual_seed(0)
    return [
        (torch.randn(32, 128, 768, requires_grad=True), torch.randint(CLASSES, (32,)))
        for _ in range(4)
    ]


def character_batches(full: bool, batch: int = 128) -> list[tuple[Tensor, Tensor]]:
    """(ids [batch, 1014], labels of 4 classes): AG News, or random text at every position."""
    random = np.random.default_rng(0)
    ids = random.integers(1, 70, (max(2048, 2 * batch), 1014))
    if DATA and not full:
        from fastcnn.text.alphabet import CharEncoder

        with open(DATA / "ag_news" / "test.csv", newline="", encoding="utf-8") as file:
            ids = np.asarray(CharEncoder().encode([" ".join(row[1:]) for row in csv.reader(file)]))
    elif not full:
        ids *= np.arange(1014) < random.normal(0.23 * 1014, 60, (len(ids), 1))
    return _split(torch.from_numpy(ids).long(), batch, 4)


@cache
def examples(name: str, split: str) -> tuple[list[str], list[str]]:
    """Texts and labels. Without the data, Zipf characters with the titles' lengths."""
    if DATA:
        rows, _ = read_training_file(DATA / name / FILES[name][split == "test"])
        return [row.text for row in rows], [row.label for row in rows]
    count = 87_408 if split == "train" else 10_000
    random = np.random.default_rng(len(split))
    weights = 1 / (np.arange(4760) + 10)
    codes = 0x4E00 + random.choice(4760, (count, 19), p=weights / weights.sum())
    return ["".join(map(chr, row)) for row in codes], [str(row[0] % 10) for row in codes]


def zipf_ids(
    random: np.random.Generator, vocab_size: int, shape: tuple[int, int], exponent: float = 1.0
) -> Tensor:
    weights = np.arange(1, vocab_size + 1.0) ** -exponent
    return torch.from_numpy(random.choice(vocab_size, shape, p=weights / weights.sum()))


def _split(ids: Tensor, batch: int, classes: int) -> list[tuple[Tensor, Tensor]]:
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(len(ids), generator=generator)[: min(len(ids) // batch, 2000) * batch]
    labels = torch.randint(classes, order.shape, generator=generator)
    return list(zip(ids[order].split(batch), labels.split(batch), strict=True))


@cache
def _texts(workload: Workload) -> Tensor:
    random = np.random.default_rng(0)
    if workload.corpus is None:
        return torch.from_numpy(random.integers(workload.vocab_size, size=(2048, workload.length)))
    if DATA is None:
        return _lookalike(workload, random)
    path = DATA / workload.corpus / "train.txt"
    saved = _CACHE / f"{workload.name}-{path.stat().st_size}.npy"
    if not saved.exists():
        _CACHE.mkdir(exist_ok=True)
        np.save(saved, _encode(workload, path))
    return torch.from_numpy(np.load(saved)).long()


def _encode(workload: Workload, path: Path) -> np.ndarray:
    import jieba

    with open(path, encoding="utf-8") as file:
        lines = [max(line.rstrip("\n").split("\t"), key=len) for line in file]
    texts = [jieba.lcut(line) if workload.words else list(line) for line in lines]
    unknown, pad = workload.vocab_size - 2, workload.vocab_size - 1
    common = Counter(token for text in texts for token in text).most_common(unknown)
    vocabulary = {token: rank for rank, (token, _) in enumerate(common)}
    ids = np.full((len(texts), workload.length), pad, dtype=np.int32)
    for row, text in zip(ids, texts, strict=True):
        row[: len(text)] = [vocabulary.get(token, unknown) for token in text[: workload.length]]
    return ids


def _lookalike(workload: Workload, random: np.random.Generator) -> Tensor:
    """Zipf ids, with the exponent that gives a batch the real number of distinct ones."""
    draws = workload.batch * workload.length * workload.filled
    ranks, low, high = np.arange(1.0, workload.vocab_size), 0.0, 2.0
    for _ in range(20):
        exponent = (low + high) / 2
        weights = ranks**-exponent
        expected = (1 - np.exp(-draws * weights / weights.sum())).sum()
        low, high = (exponent, high) if expected > workload.distinct else (low, exponent)
    shape = (256 * workload.batch, workload.length)
    ids = zipf_ids(random, workload.vocab_size - 1, shape, exponent)
    lengths = torch.from_numpy(random.binomial(workload.length, workload.filled, (shape[0], 1)))
    return ids.masked_fill(torch.arange(workload.length) >= lengths, workload.vocab_size - 1)
