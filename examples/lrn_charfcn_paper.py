"""The LRN-CharFCN paper's experiment: three variants on AG News, and the full model elsewhere.

    python examples/lrn_charfcn_paper.py --data DATA --out results

DATA holds ag_news/, dbpedia_sample/ and thucnews_titles/. Each run is saved as it ends, and a run
that is already saved is not repeated. Needs scikit-learn and matplotlib.
docs/lrn-charfcn-experiment.md explains the recipe and gives the results.
"""

import argparse
import json
import os
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.metrics import accuracy_score, precision_recall_fscore_support
from torch import Tensor, nn
from tqdm import tqdm

import fastcnn
from fastcnn.datafiles.layout import ReadOptions
from fastcnn.datafiles.reader import Reader
from fastcnn.text.alphabet import CharEncoder
from fastcnn.text.pinyin import PinyinStyle
from fastcnn.training.characters import augment, make_optimizers

VARIANTS: dict[str, dict[str, Any]] = {
    "CharCNN": {"lrn": False, "head": "dense"},
    "LRN-CharCNN": {"lrn": True, "head": "dense"},
    "LRN-CharFCN": {"lrn": True, "head": "conv"},
}


@dataclass(frozen=True)
class Recipe:
    batch: int = 128
    adam_lr: float = 5e-4
    warm_up: float = 0.04  # share of the steps; the rates then fall linearly to 0


@dataclass(frozen=True)
class Run:
    variant: str
    train: str
    test: str
    epochs: float
    seed: int = 0
    pinyin: PinyinStyle | None = None

    @property
    def name(self) -> str:
        return f"{Path(self.train).parent} {self.variant}"


AG_NEWS = ("ag_news/train_large.csv", "ag_news/test.csv", 5)
RUNS = [
    # At 1,014 characters both heads compute the same function, so with the same seed this run
    # would repeat LRN-CharCNN's. With another, it shows how much the seed matters.
    Run("LRN-CharFCN", *AG_NEWS, seed=1),
    Run("CharCNN", *AG_NEWS),
    Run("LRN-CharCNN", *AG_NEWS),
    Run("LRN-CharFCN", "dbpedia_sample/train.csv", "dbpedia_sample/test.csv", 8),
    Run("LRN-CharFCN", "thucnews_titles/train.txt", "thucnews_titles/test.txt", 3, pinyin="plain"),
]


def train(
    model: nn.Module, ids: Tensor, labels: Tensor, epochs: float, recipe: Recipe, bfloat16: bool
) -> list[float]:
    """Return the loss of each step."""
    order = torch.cat([torch.randperm(len(ids)) for _ in range(int(epochs) + 1)])
    batches = order[: round(epochs * len(ids))].split(recipe.batch)

    def rate(step: int) -> float:
        done = step / len(batches)
        return min((done + 1 / len(batches)) / recipe.warm_up, (1 - done) / (1 - recipe.warm_up))

    optimizers = make_optimizers(model, recipe.adam_lr)
    schedules = [torch.optim.lr_scheduler.LambdaLR(optimizer, rate) for optimizer in optimizers]
    losses = []
    for rows in tqdm(batches, disable=None, leave=False):
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=bfloat16):
            loss = F.cross_entropy(model(augment(ids[rows])[:, : ids.shape[1]]), labels[rows])
        loss.backward()
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        losses.append(loss.item())
    return losses


@torch.no_grad()
def score(model: nn.Module, ids: Tensor, labels: Tensor) -> dict[str, float]:
    """Percentages, in float32. Precision, recall and F1 are means over the classes."""
    model.eval()
    predicted = torch.cat([model(batch).argmax(dim=1) for batch in ids.split(256)])
    pair = (labels.cpu(), predicted.cpu())
    rates = precision_recall_fscore_support(*pair, average="macro", zero_division=0)[:3]
    names = ("accuracy", "precision", "recall", "f1")
    values = (accuracy_score(*pair), *rates)
    return {name: round(100 * value, 2) for name, value in zip(names, values, strict=True)}


def load(run: Run, data: Path, device: str) -> list[tuple[Tensor, Tensor]]:
    """Ids and labels of the training and the test file."""
    encoder = CharEncoder(pinyin=run.pinyin)
    splits = [list(Reader(data / name, ReadOptions())) for name in (run.train, run.test)]
    classes = sorted({str(row.label) for row in splits[0]})
    return [
        (
            encoder.encode((row.text for row in rows), torch.int32).to(device),
            torch.tensor([classes.index(str(row.label)) for row in rows], device=device),
        )
        for rows in splits
    ]


def perform(run: Run, data: Path, device: str, bfloat16: bool) -> dict[str, Any]:
    (ids, labels), test = load(run, data, device)
    torch.manual_seed(run.seed)
    model = fastcnn.LRNCharFCN(int(labels.max()) + 1, **VARIANTS[run.variant]).to(device)
    recipe, start = Recipe(), time.process_time()
    losses = torch.tensor(train(model, ids, labels, run.epochs, recipe, bfloat16))
    return {
        "run": asdict(run),
        "recipe": {**asdict(recipe), "bfloat16": bfloat16, "device": device},
        "cpu_minutes": round((time.process_time() - start) / 60, 1),
        "rows": {"train": len(ids), "test": len(test[0])},
        "scores": score(model, *test),
        "loss": [
            round(float(part.mean()), 4) for part in losses.tensor_split(min(40, len(losses)))
        ],
    }


def plot(results: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    ag_news, others = figure.subplots(1, 2)
    for name, result in sorted(results.items()):
        losses, epochs = result["loss"], result["run"]["epochs"]
        middles = [(part + 0.5) / len(losses) * epochs for part in range(len(losses))]
        (ag_news if name.startswith("ag_news") else others).plot(middles, losses, label=name)
    for axes in (ag_news, others):
        axes.set(xlabel="epoch", ylabel="training loss", ylim=0)
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend()
    figure.savefig(path, dpi=100)


def table(results: dict[str, Any]) -> str:
    lines = ["| Run | Accuracy | Precision | Recall | F1 |", "|---|---|---|---|---|"]
    for name, result in sorted(results.items()):
        lines.append(f"| {name} | {' | '.join(f'{s:.2f}' for s in result['scores'].values())} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    data = os.environ.get("FASTCNN_DATA")
    parser.add_argument("--data", type=Path, default=data, required=data is None)
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--float32", action="store_true", help="for processors without bfloat16")
    options = parser.parse_args()

    options.out.mkdir(parents=True, exist_ok=True)
    saved = options.out / "lrn-charfcn-experiment.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    for run in RUNS:
        if run.name not in results:
            results[run.name] = perform(run, options.data, options.device, not options.float32)
            lines = (
                f"{json.dumps(name)}: {json.dumps(result)}" for name, result in results.items()
            )
            draft = saved.with_suffix(".tmp")
            draft.write_text("{\n" + ",\n".join(lines) + "\n}\n")
            draft.replace(saved)
            print(run.name, results[run.name]["scores"], flush=True)
    plot(results, saved.with_suffix(".png"))
    print(table(results))


if __name__ == "__main__":
    main()
