"""Raw text to label: `Classifier.predict` against fastText with bigrams, on news titles."""

import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import torch

import fastcnn
from bench.timing import rotate
from bench.workloads import DATA
from fastcnn.datafiles.dataset import read_training_file
from fastcnn.text.tokenizer import Tokenizer

fasttext = pytest.importorskip("fasttext")

WORK = "Raw text to label"
BATCH = 10_000
# The speed depends on the network's size and the vocabulary, not on how long it was trained.
BRIEF = {"epochs": 1, "adversarial": 0, "batch_size": 1024, "dev_fraction": 0, "device": "cpu"}


@cache
def titles(split):
    """Texts and labels. Without the data, Zipf characters with the titles' lengths."""
    if DATA:
        rows, _ = read_training_file(DATA / "thucnews_titles" / f"{split}.txt")
        return [row.text for row in rows], [row.label for row in rows]
    count = 87_408 if split == "train" else BATCH
    random = np.random.default_rng(len(split))
    weights = 1 / (np.arange(4760) + 10)
    codes = 0x4E00 + random.choice(4760, (count, 19), p=weights / weights.sum())
    return ["".join(map(chr, row)) for row in codes], [str(row[0] % 10) for row in codes]


def spacer(tokenizer):
    """What a user of fastText must do to a title first."""
    if tokenizer == "char":
        return " ".join
    cut = pytest.importorskip(tokenizer).cut
    return lambda text: " ".join(cut(text))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("predict")
    texts, labels = titles("train")

    @cache
    def train(tokenizer):
        space = spacer(tokenizer)
        lines = (f"__label__{b} {space(a)}\n" for a, b in zip(texts, labels, strict=True))
        (folder / "train.txt").write_text("".join(lines), "utf-8")
        options = {"wordNgrams": 2, "epoch": 1, "thread": 1, "verbose": 0}
        peer = fasttext.train_supervised(str(folder / "train.txt"), **options)
        return fastcnn.Classifier(tokenizer=tokenizer, **BRIEF).fit(texts, labels), peer

    return train


@pytest.fixture
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param or before)
    yield torch.get_num_threads()
    torch.set_num_threads(before)


def callers(models, tokenizer, size):
    (ours, peer), space = models(tokenizer), spacer(tokenizer)
    texts = titles("test")[0]
    batches = [texts[start : start + size] for start in range(0, len(texts), size)]
    theirs = rotate(lambda batch: peer.predict([space(text) for text in batch]), batches)
    return rotate(ours.predict, batches), {"fastText": theirs}


@pytest.mark.parametrize("threads", [1, None], indirect=True, ids=["one thread", "all threads"])
def test_titles(compare, models, threads):
    ours, peers = callers(models, "char", BATCH)
    notes = "fastText predicts on one thread" if threads > 1 else ""
    compare(
        WORK, f"10,000 titles, threads: {threads}", ours, peers, target=2, notes=notes, turn=0.2
    )


def test_one_title(compare, models):
    compare(WORK, "one title", *callers(models, "char", 1))


@pytest.mark.parametrize("threads", [1], indirect=True)
def test_words(compare, models, threads):
    ours, peers = callers(models, "rjieba", BATCH)
    compare(WORK, "10,000 titles as rjieba words, threads: 1", ours, peers, rounds=5)


@pytest.mark.full
def test_jieba_words(compare, models):
    """The same word models, with jieba itself doing the segmenting for both."""
    (ours, peer), space, texts = models("rjieba"), spacer("jieba"), titles("test")[0]
    model = ours.fitted
    vocabulary = type(model.encoder)(Tokenizer("jieba"), model.encoder.tokens, model.encoder.pairs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model, "encoder", vocabulary)
        for warm in (space, vocabulary.tokenizer):
            warm(texts[0])
        peers = {"fastText": lambda: peer.predict([space(text) for text in texts])}
        workload = f"10,000 titles as jieba words, threads: {torch.get_num_threads()}"
        compare(WORK, workload, lambda: ours.predict(texts), peers, rounds=3)


@pytest.mark.full
def test_start_up(compare, models, tmp_path):
    ours, peer = models("char")
    ours.save(tmp_path)
    peer.save_model(str(tmp_path / "peer.bin"))
    text = titles("test")[0][0]
    script = "import fasttext, sys; fasttext.load_model(sys.argv[1]).predict([sys.argv[2]])"

    def process(*arguments):
        return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    command = process("-m", "fastcnn", "predict", tmp_path, "--text", text)
    peers = {"fastText": process("-c", script, tmp_path / "peer.bin", " ".join(text))}
    compare(WORK, "a new process labels one title", command, peers, rounds=3)
    (tmp_path / "peer.bin").unlink()  # 800 MB
