"""Train on a small sample, predict, and check and time fastcnn against the PyTorch layers."""

import argparse
import time
from pathlib import Path

import numpy as np
import torch

import fastcnn
from fastcnn import backends
from fastcnn.classifier import Classifier
from fastcnn.cli.comparison import compare
from fastcnn.datafiles.dataset import read_training_file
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


def _devices() -> dict[str, torch.device]:
    """By name, those on which the backend chosen for this process can run."""
    devices = {f"{torch.get_num_threads()} CPU threads": torch.device("cpu")}
    if torch.cuda.is_available():
        devices[torch.cuda.get_device_name()] = torch.device("cuda")
    usable = {name: device for name, device in devices.items() if backends.takes(device.type)}
    return usable or devices  # with none, the first call says why


def _compare(texts: list[str], classes: int, devices: dict[str, torch.device]) -> None:
    recipe = Recipe(**PRESETS["thucnews"])
    corpus = Corpus.read(Tokenizer("english"), texts, recipe.max_length, 1)
    random = np.random.default_rng(0)
    rows = [random.permutation(len(texts))[: recipe.batch_size] for _ in range(_ROUNDS + 1)]
    lengths = (recipe.max_length, recipe.max_length)
    batches = [torch.from_numpy(corpus.texts.take(some).padded(*lengths)).long() for some in rows]
    sizes = (len(corpus.tokens), recipe.embed_dim, classes, recipe.kernel_sizes, recipe.num_filters)
    for name, device in devices.items():
        print(
            f"\nThe thucnews network on {recipe.batch_size} x {recipe.max_length} tokens of the "
            f"sample, {name}:",
            flush=True,
        )
        if not compare(sizes, batches, device):
            raise ValueError(
                f"the kernels' results are wrong on this {device.type} device. Set "
                "FASTCNN_BACKEND=reference, and please report this with the output of fastcnn info"
            )


def run(arguments: argparse.Namespace) -> None:
    rows, _ = read_training_file(SAMPLE)
    texts, labels = [row.text for row in rows], [row.label for row in rows]
    print(f"Training on {len(rows)} model-written headlines in Chinese and English...", flush=True)
    start, devices = time.perf_counter(), _devices()
    device = next(iter(devices.values())).type  # so small a job is done before a GPU has compiled
    classifier = Classifier(tokenizer="english", dev_fraction=0, device=device).fit(texts, labels)
    print(f"Done in {time.perf_counter() - start:.1f} s. Texts it has not seen:")
    for text, found in zip(_NEW_TEXTS, classifier.explain(_NEW_TEXTS), strict=True):
        because = found.phrases[0].text
        print(f"  {found.label:<11}{found.probability:4.0%}  {text}  [{because}]", flush=True)
    _compare(texts, len(classifier.classes_), devices)
