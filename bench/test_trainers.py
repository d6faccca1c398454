"""A step under Lightning and Hugging Face's Trainer, with clipping, as in docs/optimizer.md.

A trainer owns its loop, so these cannot take turns: each trains once, noting each step's time.
"""

import statistics
import time
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

import fastcnn
from bench.conftest import ROWS
from bench.test_accelerate import TITLES_WORD, build
from bench.test_step import WARM_UP_STEPS
from tests.acceleration.zoo import Tutorial

pytestmark = pytest.mark.filterwarnings("ignore", "error:fastcnn")

TIMED_STEPS = 20


class Labelled(Tutorial, registry=None):
    def forward(self, input_ids, labels):
        return {"loss": F.cross_entropy(super().forward([input_ids]), labels)}


def with_lightning(model, optimizer, rows, decay, folder):
    import lightning

    times, (kind, options) = [], optimizer

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            times.append(time.perf_counter())
            return self.model(**batch)

        def configure_optimizers(self):
            return kind(self.parameters(), weight_decay=decay, **options)

    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    settings = {"accelerator": "cpu", "default_root_dir": folder, **dict.fromkeys(quiet, False)}
    trainer = lightning.Trainer(max_epochs=1, gradient_clip_val=1.0, **settings)
    trainer.fit(Task(), torch.utils.data.DataLoader(rows, TITLES_WORD.batch))
    return times


def with_hugging_face(model, optimizer, rows, decay, folder):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    times = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            times.append(time.perf_counter())

    settings = {"use_cpu": True, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    sizes = {"num_train_epochs": 1, "per_device_train_batch_size": TITLES_WORD.batch}
    arguments = TrainingArguments(folder, weight_decay=decay, **sizes, **settings)
    parts = {"train_dataset": rows, "callbacks": [Clock()], "optimizer_cls_and_kwargs": optimizer}
    Trainer(model, arguments, **parts).train()
    return times


@pytest.mark.parametrize("decay", [0, 0.01])
@pytest.mark.parametrize("train", [with_lightning, with_hugging_face])
def test_a_step(train, decay, tmp_path):
    def seconds(fast):
        model, batches = build(Labelled, TITLES_WORD)
        steps = (WARM_UP_STEPS if fast else 3) + TIMED_STEPS + 1
        pairs = [pair for batch in batches[:steps] for pair in zip(*batch, strict=True)]
        rows = [{"input_ids": ids, "labels": label} for ids, label in pairs]
        optimizer = (torch.optim.AdamW, {"fused": True})
        if fast:
            fastcnn.accelerate(model).embedding.sparse = True
            optimizer = (fastcnn.optim.AdamW, {})
        times = train(model, optimizer, rows, decay, tmp_path)[-TIMED_STEPS - 1 :]
        return statistics.median(end - start for start, end in pairwise(times))

    work = "a step in " + ("Lightning" if train is with_lightning else "Trainer")
    row = {"work": work, "workload": TITLES_WORD.name + f", weight decay {decay}", "target": 4}
    ROWS.append(
        row | {"fastcnn": seconds(True), "peers": {"untouched": seconds(False)}, "notes": ""}
    )
