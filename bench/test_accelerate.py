"""`accelerate` and `freeze` on the zoo of tests/acceleration, against each model untouched."""

import copy

import pytest
import torch

import fastcnn
from bench.timing import assert_agree, rotate
from bench.workloads import CLASSES, REAL
from tests.acceleration.lookalikes import LOOKALIKES
from tests.acceleration.zoo import ZOO, Sizes

pytestmark = pytest.mark.filterwarnings("ignore:fastcnn.accelerate fused nothing")

TITLES_CHAR, _, TITLES_WORD = REAL


def build(kind, workload):
    """The zoo pads with 0, and the workloads with their last id."""
    torch.manual_seed(0)
    shape = (workload.vocab_size, workload.embed_dim, workload.widths, workload.filters)
    model = kind(Sizes(*shape, CLASSES, workload.length))
    batches = [((ids + 1) % workload.vocab_size, labels) for ids, labels in workload.batches()]
    return model, batches


def gradients(model):
    def run(inputs):
        model.zero_grad()
        model(*inputs).sum().backward()
        for x in inputs:
            if isinstance(x, torch.Tensor):
                x.grad = None

    return run


def inference(model):
    return torch.no_grad()(lambda inputs: model(*inputs))


def contest(compare, work, name, ours, theirs, inputs, **options):
    for one in inputs[:5]:  # the first calls watch the model
        ours(one)
    peers = {peer: rotate(call, inputs) for peer, call in theirs.items()}
    return compare(work, name, rotate(ours, inputs), peers, **options)


def prepare(kind, workload=TITLES_CHAR):
    plain, batches = build(kind, workload)
    inputs = [plain.inputs(ids) for ids, _ in batches[:32]]
    fast = fastcnn.accelerate(copy.deepcopy(plain))
    assert_agree(inference(fast.eval()), {"untouched": inference(plain.eval())}, inputs[0])
    return plain, fast, inputs


@pytest.mark.parametrize("name", ZOO)
def test_training(compare, name):
    plain, fast, inputs = prepare(ZOO[name])
    target = 0.9 if not plain.fuses_in_training else 2 if name == "EmbeddingDropout" else 4
    calls = (gradients(fast.train()), {"untouched": gradients(plain.train())})
    contest(compare, "accelerate, training", name, *calls, inputs, target=target)


@pytest.mark.parametrize("name", ZOO)
def test_inference(compare, name):
    plain, fast, inputs = prepare(ZOO[name])
    peers = {"untouched": inference(plain)}
    contest(compare, "accelerate, eval()", name, inference(fast), peers, inputs)
    serving = fastcnn.freeze(plain)
    assert_agree(inference(serving), peers, inputs[0])
    contest(compare, "accelerate, frozen", name, inference(serving), peers, inputs)


@pytest.mark.parametrize("name", ["Average", "Gelu", "TrainingNorm", "Strided"])
def test_where_nothing_fuses(compare, name):
    plain, fast, inputs = prepare(LOOKALIKES[name])
    calls = (gradients(fast.train()), {"untouched": gradients(plain.train())})
    contest(compare, "nothing fuses, training", name, *calls, inputs, target=0.9)
    texts = [(ids[:1],) for (ids,) in inputs]
    calls = (inference(fast.eval()), {"untouched": inference(plain.eval())})
    contest(compare, "nothing fuses, one text", name, *calls, texts)


class Rewritten(ZOO["Tutorial"], registry=None):
    def forward(self, batch):
        features = fastcnn.fused_features(batch[0], self.embedding, self.convs)
        return self.fc(self.dropout(features))


@pytest.mark.parametrize("workload", REAL, ids=lambda workload: workload.name)
def test_against_fused_features(compare, workload):
    _, fast, inputs = prepare(ZOO["Tutorial"], workload)
    rewritten, _ = build(Rewritten, workload)
    for work, timed in (("training", gradients), ("eval()", inference)):
        ours, theirs = (timed(model.train(work == "training")) for model in (fast, rewritten))
        peers = {"fused_features": theirs}
        contest(
            compare, f"by hand, {work}", workload.name, ours, peers, inputs, target=0.9, rounds=15
        )
