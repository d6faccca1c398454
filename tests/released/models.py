"""Tiny models that commit ada663b saved, and the questions put to them.

make_format_1.py made them once, from model-written text. Never make them again.
"""

import functools
import json
import tarfile
import tempfile
from pathlib import Path

import fastcnn

FOLDER = Path(__file__).parent / "format-1"
NAMES = sorted(path.name for path in FOLDER.glob("*"))
TEXTS = [
    "球队在决赛中夺冠，银行股午后大涨。",
    "The bank's shares fall; ＡＩ chips don’t\tspeed up the final game",
    "红烧肉的做法 😀 in 10 minutes!",
    "Café cafe\u0301 Straße İ ㎏ zero\u200bwidth",
    "新款手机搭载自研芯片 the new phone has a chip, " * 30,
    "汤",
    "",
]


def cut_in_twos(text):
    """The tokenizer of the model named "function"."""
    return [text[start : start + 2] for start in range(0, len(text), 2)]


@functools.cache
def _unpacked(archive):
    scratch = tempfile.TemporaryDirectory()
    with tarfile.open(archive) as files:
        for file in files:
            Path(scratch.name, file.name).write_bytes(files.extractfile(file).read())
    return scratch  # kept by the cache, and removed when the process ends


def folder_of(name):
    archive = FOLDER / name / "model.tar.xz"
    return Path(_unpacked(archive).name) if archive.exists() else FOLDER / name


def load(name, folder=None):
    """The model `name`, or a copy of it that was saved in `folder`."""
    tokenizer = cut_in_twos if name == "function" else None
    return fastcnn.load(folder or folder_of(name), tokenizer=tokenizer, device="cpu")


def expected(name):
    return json.loads((FOLDER / name / "expected.json").read_text("utf-8"))


def answers(classifier, explains):
    labels = classifier.predict(TEXTS)
    return {
        "classes": classifier.classes_.tolist(),
        "labels": labels if isinstance(labels, list) else labels.tolist(),
        "logits": classifier.predict_logits(TEXTS).tolist(),
        "probabilities": classifier.predict_proba(TEXTS).tolist(),
        "explanations": [
            {
                "label": explanation.label,
                "bias": explanation.bias,
                "phrases": {f"{p.start}:{p.end}": p.contribution for p in explanation.phrases},
            }
            for explanation in (classifier.explain(TEXTS[:4]) if explains else ())
        ],
    }
