"""Raw text to label: the default model, plain and compressed, against fastText with bigrams.

Training the models takes minutes. FASTCNN_MODELS may name a folder that keeps them between runs.
"""

import os
import subprocess
import sys
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest

import fastcnn
from bench.timing import rotate
from bench.workloads import DATA, TITLES, examples
from fastcnn.text.tokenizer import Tokenizer
from fastcnn.text.vocabulary import Vocabulary

fasttext = pytest.importorskip("fasttext")

WORK = "Raw text to label"
# What a user of fastText must do to a text first. English goes in as it is, which favours fastText.
SPACERS = {TITLES: " ".join, "cnews": " ".join, "ag_news": str, "dbpedia_sample": str}
# Ends a new process by printing its peak memory in KB.
PEAK = "; print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"

both_forms = pytest.mark.parametrize("form", ["plain", "compressed"])
needs_data = pytest.mark.skipif(DATA is None, reason="needs FASTCNN_DATA")


def long_texts(name):
    """The test articles; or for English, test texts of one class joined until they pass 3 KB."""
    texts, labels = examples(name, "test")
    if name == "cnews":
        return texts
    joined = []
    for _, rows in groupby(sorted(zip(labels, texts, strict=True)), lambda row: row[0]):
        parts = [text for _, text in rows]
        np.random.default_rng(0).shuffle(parts)
        article = ""
        for part in parts:
            article += f"{part} "
            if len(article) > 3300:
                joined.append(article)
                article = ""
    np.random.default_rng(0).shuffle(joined)
    return joined


class Models:
    """The paths of saved models, each trained when it is first asked for."""

    def __init__(self, folder):
        self.folder = folder

    def ours(self, name, form="plain"):
        path = self.folder / (name if form == "plain" else f"{name}-{form}")
        if path.exists():
            return path
        if form == "compressed":
            fastcnn.load(self.ours(name)).compress().save(path)
        else:
            # The speed of a model of words does not depend on how long it was trained.
            settings = {"tokenizer": "rjieba", "epochs": 1} if form == "words" else {}
            fastcnn.Classifier(device="cpu", **settings).fit(*examples(name, "train")).save(path)
        return path

    def peer(self, name, form="plain", space=None):
        path, lines = self.folder / f"{name}-{form}.fasttext", self.folder / f"{name}.txt"
        if path.exists():
            return path
        space = space or SPACERS[name]
        rows = zip(*examples(name, "train"), strict=True)
        lines.write_text("".join(f"__label__{b} {space(a)}\n" for a, b in rows), "utf-8")
        model = fasttext.train_supervised(str(lines), wordNgrams=2, lr=0.5, thread=1, verbose=0)
        if form == "compressed":
            model.quantize(str(lines), cutoff=30_000, retrain=True)
        model.save_model(str(path))
        return path


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    kept = os.environ.get("FASTCNN_MODELS")
    models = Models(Path(kept) if kept else tmp_path_factory.mktemp("predict"))
    models.folder.mkdir(exist_ok=True)
    yield models
    if not kept:
        for path in models.folder.glob("*.fasttext"):
            path.unlink()  # 800 MB each


def predictor_of_peer(path, space):
    peer = fasttext.load_model(str(path))
    return lambda texts: peer.predict([space(text) for text in texts])[0]


def callers(models, name, form, batches, workers):
    """Ours and the peer's, both having seen every batch. fastText is fastest unquantised."""
    ours = fastcnn.load(models.ours(name, form), workers=workers).predict
    theirs = predictor_of_peer(models.peer(name), SPACERS[name])
    for batch in batches:
        ours(batch), theirs(batch)
    return rotate(ours, batches), {"fastText": rotate(theirs, batches)}


@both_forms
def test_one_title(compare, models, form):
    batches = [[text] for text in examples(TITLES, "test")[0]]
    compare(WORK, f"one title, {form}", *callers(models, TITLES, form, batches, None), target=1.5)


@both_forms
@pytest.mark.parametrize("workers", [1, 2])
def test_titles(compare, models, form, workers):
    contenders = callers(models, TITLES, form, [examples(TITLES, "test")[0]], workers)
    workload, target = f"10,000 titles, {form}, threads: {workers}", {2: 6}.get(workers)
    compare(WORK, workload, *contenders, target=target, turn=0.2)


@both_forms
def test_titles_on_a_model_just_loaded(compare, models, form):
    """Every token is new, so its projections must be computed. Loading is timed on both sides."""
    texts, paths = (
        examples(TITLES, "test")[0],
        (models.ours(TITLES, form), models.peer(TITLES, form)),
    )
    compare(
        WORK,
        f"load, then 10,000 titles, {form}, threads: 2",
        lambda: fastcnn.load(paths[0], workers=2).predict(texts),
        {"fastText": lambda: predictor_of_peer(paths[1], SPACERS[TITLES])(texts)},
    )


@needs_data
@both_forms
@pytest.mark.parametrize("name", ["cnews", "ag_news", "dbpedia_sample"])
def test_long_texts(compare, models, name, form):
    texts = long_texts(name)
    contenders = callers(models, name, form, [texts], 1)
    row = compare(WORK, f"long texts, {name}, {form}, threads: 1", *contenders, target=2, turn=0.2)
    if row:
        megabytes = sum(len(text.encode()) for text in texts) / 1e6
        ours, theirs = megabytes / row["fastcnn"], megabytes / row["peers"]["fastText"]
        row["notes"] = f"{ours:.0f} MB/s; fastText {theirs:.0f} MB/s"


@pytest.mark.full
@pytest.mark.parametrize(("tokenizer", "workers"), [("rjieba", 1), ("jieba", 2)])
def test_words(compare, models, tokenizer, workers):
    """One model of words for each side, with either package doing the segmenting for both."""
    rjieba, segmenter = (pytest.importorskip(package) for package in ("rjieba", tokenizer))
    peer = models.peer(TITLES, "words", lambda text: " ".join(rjieba.cut(text)))
    theirs = predictor_of_peer(peer, lambda text: " ".join(segmenter.cut(text)))
    ours, texts = (
        fastcnn.load(models.ours(TITLES, "words"), workers=workers),
        examples(TITLES, "test")[0],
    )
    words = ours.fitted.encoder
    vocabulary = Vocabulary(Tokenizer(tokenizer), words.tokens, words.pairs)
    ours.model_ = replace(ours.fitted, encoder=vocabulary)
    theirs(texts[:1])  # reads the dictionary
    workload = f"10,000 titles as {tokenizer} words, threads: {workers}"
    compare(WORK, workload, lambda: ours.predict(texts), {"fastText": lambda: theirs(texts)})


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@both_forms
@pytest.mark.parametrize("interface", ["Python", "command"])
def test_start_up(compare, models, form, interface, monkeypatch, tmp_path):
    """With each side's memory, saved size and accuracy. The peer is quantised if ours is."""
    (texts, labels), space = examples(TITLES, "test"), SPACERS[TITLES]
    folder, file = models.ours(TITLES, form), models.peer(TITLES, form)
    # Both sides run from bytecode, as installed packages do.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path))
    peaks = {}

    def process(side, code, *arguments):
        command = [sys.executable, "-c", f"import sys; {code}{PEAK}", *map(str, arguments)]
        return lambda: peaks.update({side: int(subprocess.check_output(command).split()[-1])})

    use = "import {0}; {0}.{1}(sys.argv[1]).predict(sys.argv[2:])".format
    ours = process("ours", use("fastcnn", "load"), folder, texts[0])
    if interface == "command":
        main = "from fastcnn.cli import main; main()"
        ours = process("ours", main, "predict", folder, "--text", texts[0])
    peers = {"fastText": process("peer", use("fasttext", "load_model"), file, space(texts[0]))}
    ours(), peers["fastText"]()
    workload = f"a new process labels one title, {form}, {interface}"
    row = compare(WORK, workload, ours, peers, target={"compressed": 1}.get(form), rounds=15)
    found = [label.removeprefix("__label__") for (label,) in predictor_of_peer(file, space)(texts)]
    sizes = sum(path.stat().st_size for path in folder.iterdir()), file.stat().st_size
    accuracies = fastcnn.load(folder).score(texts, labels), np.mean(np.equal(found, labels))
    row["notes"] = "; fastText: ".join(
        f"peak {peaks[side] / 1024:.0f} MB, saved {size / 1e6:.1f} MB, accuracy {accuracy:.2%}"
        for side, size, accuracy in zip(("ours", "peer"), sizes, accuracies, strict=True)
    )
