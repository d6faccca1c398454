"""An ordinary PyTorch loop on THUCNews titles, with PyTorch's layers and then with fastcnn.

python examples/train_thucnews.py FOLDER    # train.txt and test.txt hold `title TAB class id`
"""

import argparse
import time
from collections import Counter
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import fastcnn

LENGTH, BATCH = 32, 128
Split = tuple[Tensor, Tensor]


def read(path: Path) -> list[list[str]]:
    with open(path, encoding="utf-8-sig") as file:
        return [line.rstrip("\n").rsplit("\t", 1) for line in file if line.strip()]


def encode(rows: list[list[str]], vocabulary: dict[str, int]) -> Split:
    unknown, pad = len(vocabulary), len(vocabulary) + 1
    texts = [[vocabulary.get(char, unknown) for char in title[:LENGTH]] for title, _ in rows]
    ids = torch.tensor([text + [pad] * (LENGTH - len(text)) for text in texts])
    return ids, torch.tensor([int(label) for _, label in rows])


def run(
    kind: type[fastcnn.reference.TextCNN], rows: int, train: Split, test: Split, epochs: int
) -> str:
    torch.manual_seed(1)
    ids, labels = train
    model = kind(rows, 300, int(labels.max()) + 1, (2, 3, 4), 256, padding_idx=rows - 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
    start = time.perf_counter()
    for _ in range(epochs):
        for batch in torch.randperm(len(ids)).split(BATCH):
            optimizer.zero_grad()
            F.cross_entropy(model(ids[batch]), labels[batch]).backward()
            optimizer.step()
    seconds = time.perf_counter() - start
    model.eval()
    with torch.no_grad():
        predicted = torch.cat([model(texts).argmax(1) for texts in test[0].split(BATCH)])
    return f"test accuracy {(predicted == test[1]).float().mean():.2%}, trained in {seconds:.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=1)
    args = parser.parse_args()
    train, test = read(args.folder / "train.txt"), read(args.folder / "test.txt")
    counts = Counter(char for title, _ in train for char in title)
    vocabulary = {char: rank for rank, (char, _) in enumerate(counts.most_common())}
    data = (len(vocabulary) + 2, encode(train, vocabulary), encode(test, vocabulary), args.epochs)
    print("PyTorch:", run(fastcnn.reference.TextCNN, *data), flush=True)
    print("fastcnn:", run(fastcnn.TextCNN, *data))


if __name__ == "__main__":
    main()
