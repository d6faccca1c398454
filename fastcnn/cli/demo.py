"""Train on a small sample, predict, and check and time fastcnn against the PyTorch layers."""

import argparse
import time
from pathlib import Path

import fastcnn
from fastcnn.classifier import Classifier
from fastcnn.datafiles.dataset import read_training_file
from fastcnn.packages import require

SAMPLE = Path(fastcnn.__file__).parent / "data" / "sample.tsv"
_NEW_TEXTS = (
    "球队在决赛中逆转夺冠",
    "银行股下跌 投资者观望",
    "How to cook chicken soup with garlic",
    "A software update makes the phone faster",
)


def run(arguments: argparse.Namespace) -> None:
    require("torch", "the demo")
    from fastcnn.cli import comparison

    rows, _ = read_training_file(SAMPLE)
    texts, labels = [row.text for row in rows], [row.label for row in rows]
    print(f"Training on {len(rows)} model-written headlines in Chinese and English...", flush=True)
    start, devices = time.perf_counter(), comparison.usable_devices()
    device = next(iter(devices.values())).type  # so small a job is done before a GPU has compiled
    classifier = Classifier(tokenizer="english", dev_fraction=0, device=device).fit(texts, labels)
    print(f"Done in {time.perf_counter() - start:.1f} s. Texts it has not seen:")
    for text, found in zip(_NEW_TEXTS, classifier.explain(_NEW_TEXTS), strict=True):
        because = found.phrases[0].text
        print(f"  {found.label:<11}{found.probability:4.0%}  {text}  [{because}]", flush=True)
    comparison.compare_on_texts(texts, len(classifier.classes_), devices)
