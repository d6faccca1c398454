"""The packaged sample, and settings that train on it in a blink."""

import torch

from fastcnn.cli.demo import SAMPLE
from fastcnn.text.dataset import read_training_file

_, TEXTS, LABELS = map(list, zip(*read_training_file(SAMPLE)[0], strict=True))
SMALL = {
    **{"tokenizer": "english", "embed_dim": 16, "num_filters": 16, "device": "cpu"},
    **{"epochs": 8, "batch_size": 16, "learning_rate": 0.01, "embedding_learning_rate": 0.1},
}


def same_weights(first, second):
    ours, theirs = (classifier.fitted.network.state_dict() for classifier in (first, second))
    return all(torch.equal(ours[name], theirs[name]) for name in ours)
