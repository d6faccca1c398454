"""Train on a small sample, predict, and time fastcnn against the PyTorch layers."""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import fastcnn
from fastcnn.classifier import Classifier
from fastcnn.text.dataset import read_training_file
from fastcnn.text.tokenizer import Tokenizer
from fastcnn.text.vocabulary import Corpus
from fastcnn.training.presets import PRESETS
from fastcnn.training.recipe import Recipe

SAMPLE = Path(fastcnn.__file__).parent / "data" / "sample.tsv"
_NEW_TEXTS = (
    "球队在决赛中逆转夺冠",
    "银行股下跌 投资者观望",
    "How to cook chicken soup with garlic",
    "A software update makes the phone faster",
)
_ROUNDS = 5


def _milliseconds(calls: list[Callable[[Tensor], object]], batches: list[Tensor]) -> list[float]:
    """Each call's median time. They take turns, and the first batch only warms them up."""
    times: list[list[float]] = [[] for _ in calls]
    for ids in batches:
        for call, measured in zip(calls, times, strict=True):
            start = time.perf_counter()
            call(ids)
            measured.append(time.perf_counter() - start)
    return [1e3 * statistics.median(measured[1:]) for measured in times]


def _compare(texts: list[str], classes: int) -> None:
    recipe = Recipe(**PRESETS["thucnews"])
    corpus = Corpus.read(Tokenizer("english"), texts, recipe.max_length, 1)
    random = np.random.default_rng(0)
    rows = [random.permutation(len(texts))[: recipe.batch_size] for _ in range(_ROUNDS + 1)]
    lengths = (recipe.max_length, recipe.max_length)
    batches = [torch.from_numpy(corpus.texts.take(some).padded(*lengths)).long() for some in rows]
    sizes = (len(corpus.tokens), recipe.embed_dim, classes, recipe.kernel_sizes, recipe.num_filters)
    plain, fused = fastcnn.reference.TextCNN(*sizes), fastcnn.TextCNN(*sizes)
    fused.load_state_dict(plain.state_dict())

    def backward(model: nn.Module) -> Callable[[Tensor], None]:
        def call(ids: Tensor) -> None:
            model.zero_grad()
            nn.functional.cross_entropy(model(ids), ids[:, 0] % classes).backward()

        return call

    timings = {"forward + backward": _milliseconds([backward(plain), backward(fused)], batches)}
    with torch.no_grad():
        calls: list[Any] = [plain.eval(), fused.eval(), fastcnn.freeze(fused)]
        slow, *fast = _milliseconds(calls, batches)
        difference = max((call(batches[0]) - plain(batches[0])).abs().max() for call in calls)
    timings |= {"inference": [slow, fast[0]], "inference, frozen": [slow, fast[1]]}
    print(
        f"\nThe thucnews network on {recipe.batch_size} x {recipe.max_length} tokens of the sample,"
        f" {torch.get_num_threads()} CPU threads:\n{'PyTorch layers':>36}{'fastcnn':>12}"
    )
    for name, (theirs, ours) in timings.items():
        print(f"  {name:<22}{theirs:9.2f} ms{ours:9.2f} ms{theirs / ours:8.1f}x")
    print(f"The logits differ by at most {difference:.1e}.")


def run(arguments: argparse.Namespace) -> None:
    rows, _ = read_training_file(SAMPLE)
    texts, labels = [row.text for row in rows], [row.label for row in rows]
    print(f"Training on {len(rows)} model-written headlines in Chinese and English...", flush=True)
    start = time.perf_counter()
    classifier = Classifier(tokenizer="english", dev_fraction=0).fit(texts, labels)
    print(f"Done in {time.perf_counter() - start:.1f} s. Texts it has not seen:")
    for text, found in zip(_NEW_TEXTS, classifier.explain(_NEW_TEXTS), strict=True):
        because = found.phrases[0].text
        print(f"  {found.label:<11}{found.probability:4.0%}  {text}  [{because}]", flush=True)
    _compare(texts, len(classifier.classes_))
