"""Train on the titles from one seed, in float32 and with every product in bfloat16.

python -m bench.bfloat16_accuracy    # needs FASTCNN_DATA; slow without bfloat16 units
"""

from collections import Counter

import torch

import fastcnn
from bench.workloads import DATA, TITLES
from examples.train_thucnews import encode, read, run
from tests.ops.cpu_routes import routes_taken


def main() -> None:
    train, test = (read(DATA / TITLES / f"{split}.txt") for split in ("train", "test"))
    counts = Counter(char for title, _ in train for char in title)
    vocabulary = {char: rank for rank, (char, _) in enumerate(counts.most_common())}
    data = (len(vocabulary) + 2, encode(train, vocabulary), encode(test, vocabulary), 1)
    print("float32:", run(fastcnn.TextCNN, *data), flush=True)
    # A cached cast of the classifier's weights would outlive the optimizer's steps.
    with routes_taken("bfloat16") as taken, torch.autocast("cpu", cache_enabled=False):
        outcome = run(fastcnn.TextCNN, *data)
    print(f"bfloat16, by {sorted(taken)}:", outcome)


if __name__ == "__main__":
    main()
