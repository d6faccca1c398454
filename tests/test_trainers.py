"""Sparse gradients and fastcnn's optimizer under the trainers that clip gradients themselves."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fastcnn
from tests.acceleration.harness import SIZES, fused_calls, texts
from tests.acceleration.zoo import ByName

pytestmark = [
    pytest.mark.usefixtures("small_tables_by_rows"),
    pytest.mark.filterwarnings("ignore", "error:fastcnn"),
]

STEPS, BATCH = 6, 4


class Labelled(ByName, registry=None):
    def forward(self, input_ids, labels):
        return {"loss": F.cross_entropy(super().forward(input_ids), labels)}


def rows():
    """With a column that the model does not take, which Trainer must find out by its signature."""
    return [
        {"input_ids": ids, "labels": index % SIZES.classes, "source": 0}
        for index, ids in enumerate(texts(STEPS * BATCH))
    ]


def compare(train):
    """The untouched model under PyTorch's AdamW, against the way that docs/optimizer.md gives."""
    plain, data = Labelled(SIZES), rows()
    start, fast = copy.deepcopy(plain.state_dict()), copy.deepcopy(plain)
    fast.embedding.sparse = True
    fastcnn.accelerate(fast)
    train(plain, torch.optim.AdamW, data)
    with fused_calls() as groups:
        optimizer = train(fast, fastcnn.optim.AdamW, data)
    assert len(groups) == STEPS - 1
    assert "idle_rows" in optimizer.state[fast.embedding.weight]
    assert_close(fast.state_dict(), plain.state_dict(), rtol=0, atol=1e-5)
    assert all((plain.state_dict()[key] - start[key]).abs().max() > 1e-3 for key in start)


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_lightning(algorithm, tmp_path):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self, model, kind):
            super().__init__()
            self.model, self.kind = model, kind

        def training_step(self, batch):
            return self.model(batch["input_ids"], batch["labels"])

        def configure_optimizers(self):
            return self.kind(self.parameters(), lr=1e-2, eps=1e-4)  # so that clipping shows

    def train(model, kind, data):
        quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
        trainer = lightning.Trainer(
            max_epochs=1,
            accelerator="cpu",
            gradient_clip_val=0.01,
            gradient_clip_algorithm=algorithm,
            default_root_dir=tmp_path,
            **dict.fromkeys(quiet, False),
        )
        torch.manual_seed(0)
        trainer.fit(Task(model, kind), torch.utils.data.DataLoader(data, BATCH))
        return trainer.optimizers[0]

    compare(train)


@pytest.mark.parametrize("max_grad_norm", [0.01, 0])
def test_hugging_face_trainer(max_grad_norm, tmp_path):
    from transformers import Trainer, TrainingArguments

    def train(model, kind, data):
        arguments = TrainingArguments(
            tmp_path,
            num_train_epochs=1,
            per_device_train_batch_size=BATCH,
            weight_decay=0.1,
            max_grad_norm=max_grad_norm,
            use_cpu=True,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        chosen = (kind, {"lr": 1e-2, "eps": 1e-4})
        trainer = Trainer(model, arguments, train_dataset=data, optimizer_cls_and_kwargs=chosen)
        trainer.train()
        return trainer.optimizer

    compare(train)


@pytest.mark.parametrize("foreach", [None, False])
@pytest.mark.parametrize(
    "clip",
    [
        lambda params, **options: nn.utils.clip_grad_norm_(params, 0.5, **options),
        lambda params, **options: nn.utils.clip_grad_norm_(params, 0.5, torch.inf, **options),
        lambda params, **options: nn.utils.clip_grad_value_(params, 0.5, **options),
    ],
    ids=["norm", "largest", "value"],
)
def test_pytorchs_own_clipping_takes_sparse_gradients_even_if_they_share_memory(clip, foreach):
    found = []
    for sparse in (True, False):
        torch.manual_seed(0)
        tables = nn.ModuleList(nn.Embedding(9, 4, sparse=sparse) for _ in range(3))
        head, ids = nn.Linear(4, 2), torch.tensor([1, 5, 1, 1])
        params = [*tables.parameters(), *head.parameters()]
        fastcnn.optim.Adam(params)
        loss = head(tables[0](ids) + tables[1](ids)).square().sum() + tables[2](ids[:0]).sum()
        loss.backward()
        found.append((clip(params, foreach=foreach), [p.grad.to_dense() for p in params]))
        assert tables[0].weight.grad.is_sparse == sparse
    assert_close(*found)
