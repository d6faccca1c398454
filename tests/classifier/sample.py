"""The packaged sample, and settings that train on it in a blink."""

import csv
import io

import numpy as np

from fastcnn.cli.demo import SAMPLE
from fastcnn.datafiles.dataset import read_training_file

_, TEXTS, LABELS = map(list, zip(*read_training_file(SAMPLE)[0], strict=True))
SMALL = {
    **{"tokenizer": "english", "embed_dim": 16, "num_filters": 16, "device": "cpu"},
    **{"epochs": 8, "batch_size": 16, "learning_rate": 0.01, "embedding_learning_rate": 0.1},
}
OPTIONS = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]


def same_weights(first, second):
    """Taking `fitted.network` would move a shared model's predictions to torch."""
    ours, theirs = (classifier.fitted.weights() for classifier in (first, second))
    return all(np.array_equal(ours[name], theirs[name]) for name in ours)


def rows_of(output):
    return list(csv.DictReader(io.StringIO(output, newline="")))


def topics(rows, classes, seed=0, shares=None, telling=0.3):
    """Texts of 12 words, each of which is from its class's own 60 with the chance `telling`."""
    random = np.random.default_rng(seed)
    labels = random.choice(classes, rows, p=shares)
    own = 60 * labels[:, None] + random.integers(60, size=(rows, 12))
    words = np.where(
        random.random(own.shape) < telling, own, random.integers(60 * classes, size=own.shape)
    )
    return [" ".join(f"w{word}" for word in row) for row in words], labels.tolist()
