"""Raw texts to a model: `Classifier.fit` against fastText with bigrams, on news titles.

Both use every thread. fastText reads a file that is already split into characters and, of the
settings tried, has the quickest that come within 0.3 points of its best accuracy.
"""

import pytest
import torch

import fastcnn
from bench.workloads import DATA, TITLES, examples

fasttext = pytest.importorskip("fasttext")

pytestmark = [pytest.mark.full, pytest.mark.skipif(not DATA, reason="needs FASTCNN_DATA")]
PEER = {"wordNgrams": 2, "lr": 0.5, "epoch": 5, "verbose": 0}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    paths = {split: tmp_path_factory.mktemp("fit") / split for split in ("train", "test")}
    for split, path in paths.items():
        rows = zip(*examples(TITLES, split), strict=True)
        path.write_text("".join(f"__label__{b} {' '.join(a)}\n" for a, b in rows), "utf-8")
    return {split: str(path) for split, path in paths.items()}


@pytest.mark.parametrize(
    ("name", "epochs", "target"), [("one epoch", 1, 1), ("by default", None, 1 / 3.5)]
)
def test_fit(compare, files, name, epochs, target):
    ours, theirs = [], []

    def fit():
        classifier = fastcnn.Classifier(epochs=epochs, device="cpu", seed=len(ours))
        ours.append(classifier.fit(*examples(TITLES, "train")))

    def fit_peer():
        theirs.clear()  # a model takes 800 MB
        threads = torch.get_num_threads()
        theirs.append(fasttext.train_supervised(files["train"], thread=threads, **PEER))

    workload = f"87,408 titles, {name}"
    row = compare("Fit", workload, fit, {"fastText": fit_peer}, target=round(target, 3), rounds=3)
    accuracy = sum(classifier.score(*examples(TITLES, "test")) for classifier in ours) / len(ours)
    row["notes"] = f"accuracy {accuracy:.2%}; fastText {theirs[0].test(files['test'])[1]:.2%}"
