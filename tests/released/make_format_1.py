"""How format-1/ was made: this script, with commit ada663b on PYTHONPATH."""

import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
from models import FOLDER, answers, cut_in_twos

import fastcnn

SAMPLE = Path(fastcnn.__file__).parent / "data" / "sample.tsv"
ROWS = [line.split("\t") for line in SAMPLE.read_text("utf-8").splitlines()[1:]]
LABELS, TEXTS = map(list, zip(*ROWS, strict=True))
CLASSES = sorted(set(LABELS))
SCRATCH = tempfile.TemporaryDirectory()
VECTORS = Path(SCRATCH.name, "vectors.txt")

TINY = {
    **{"embed_dim": 4, "num_filters": 3, "max_tokens": 150},
    **{"epochs": 50, "learning_rate": 0.03, "dev_fraction": 0},
}
PRETRAINED = {**TINY, "tokenizer": "char", "vectors": VECTORS}
CHARACTERS = {"max_length": 150, "epochs": 1, "optimizer": "adam"}
SETTINGS = {
    "char": {**TINY, "tokenizer": "char"},
    "char-short-no-pairs": {**TINY, "tokenizer": "char", "max_pairs": 0, "max_length": 6},
    "english": {**TINY, "tokenizer": "english", "stop_words": ["The", "a", "'s"]},
    "whitespace": {**TINY, "tokenizer": "whitespace"},
    "jieba": {**TINY, "tokenizer": "jieba"},
    "jieba-dictionary": {
        **TINY,
        "user_dictionary": ["自研芯片", "银行股 20000 n", "球队 0"],
        "stop_words": ["的", "在", "，"],
    },
    "rjieba": {**TINY, "tokenizer": "rjieba"},
    "pinyin": {**TINY, "tokenizer": "pinyin"},
    "function": {**TINY, "tokenizer": cut_in_twos},
    "two-channel": {**PRETRAINED, "embedding": "two-channel"},
    "frozen-vectors": {**PRETRAINED, "embedding": "frozen"},
    "preset-kim": {**TINY, "preset": "kim", "optimizer": "adam"},
    "preset-thucnews": {**TINY, "preset": "thucnews", "num_filters": (4, 3, 2)},
    "label-sets": {**TINY, "tokenizer": "english"},
    "label-matrix": {**TINY, "tokenizer": "char"},
    "label-numbers": {**TINY, "tokenizer": "english"},
    "lrn-charfcn": {**CHARACTERS, "model": "lrn-charfcn", "pinyin": "plain"},
    "lrn-charfcn-large": {**CHARACTERS, "model": "lrn-charfcn-large", "max_length": 123},
    "lrn-charcnn": {**CHARACTERS, "model": "lrn-charcnn", "pinyin": "tones"},
    "charcnn": {**CHARACTERS, "model": "charcnn"},
}


def examples(name):
    if name in ("charcnn", "lrn-charfcn-large"):  # English alone, so that they have no pinyin
        return zip(*((text, label) for label, text in ROWS if text.isascii()), strict=True)
    if name == "label-sets":  # some are empty
        return TEXTS, [[c] * (c != "food") + ["english"] * t.isascii() for c, t in ROWS]
    if name == "label-matrix":
        return TEXTS, np.array([[*(c == x for x in CLASSES), t.isascii()] for c, t in ROWS], int)
    if name == "label-numbers":
        return TEXTS, [10 * CLASSES.index(label) for label in LABELS]
    return TEXTS, LABELS


@torch.no_grad()
def repeat_weights(network):
    """A character network has 10 MB of weights or more. Made periodic, they pack into little."""
    for weight in network.parameters():
        if weight.dim() > 1:
            period = torch.randn(509) * (2 / weight[0].numel()) ** 0.5
            weight.view(-1).copy_(period.repeat(weight.numel() // 509 + 1)[: weight.numel()])
        else:
            weight.copy_(torch.randn(len(weight)).mul(2).round() / 32)


def write_answers(folder, model, tokenizer=None, explains=True):
    found = answers(fastcnn.load(model, tokenizer=tokenizer), explains)
    rounded = json.loads(json.dumps(found), parse_float=lambda text: float(f"{float(text):.7g}"))
    (folder / "expected.json").write_text(json.dumps(rounded, ensure_ascii=False) + "\n", "utf-8")


def make(name, settings):
    folder = FOLDER / name
    folder.mkdir(parents=True)
    classifier = fastcnn.Classifier(**settings).fit(*examples(name))
    if "model" not in settings:
        classifier.save(folder)
        write_answers(folder, folder, cut_in_twos if name == "function" else None)
        return
    repeat_weights(classifier.fitted.network)
    with tempfile.TemporaryDirectory() as model:
        classifier.save(model)
        write_answers(folder, model, explains=False)
        with tarfile.open(folder / "model.tar.xz", "w:xz") as archive:
            for path in sorted(Path(model).iterdir()):
                archive.add(path, path.name)


def make_by_command():
    """A model that remembers its training file's columns and the names of its numbered classes."""
    folder, data = FOLDER / "from-file", Path(SCRATCH.name)
    lines = [f"{text};{CLASSES.index(label)};row {len(text)}\n" for label, text in ROWS]
    (data / "train.csv").write_text("headline;kind;note\n" + "".join(lines), "utf-8")
    (data / "class.txt").write_text("\n".join(CLASSES))
    command = [sys.executable, "-m", "fastcnn"]
    options = [f"--{name.replace('_', '-')}={value}" for name, value in TINY.items()]
    options += ["--text-column=headline", "--label-column=kind"]
    subprocess.run([*command, "train", data / "train.csv", "--out", folder, *options], check=True)
    write_answers(folder, folder)
    (folder / "test.csv").write_text("headline;kind;note\n" + "".join(lines[::10]), "utf-8")
    with open(folder / "report.json", "wb") as report:
        evaluate = [*command, "evaluate", folder, folder / "test.csv", "--json"]
        subprocess.run(evaluate, stdout=report, check=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    vectors = {symbol: torch.randn(4).tolist() for symbol in "球队银行股手机肉汤abcdeft"}
    VECTORS.write_text("".join(f"{s} {' '.join(map(str, v))}\n" for s, v in vectors.items()))
    for name, settings in SETTINGS.items():
        make(name, settings)
    make_by_command()
