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


@pytest.mark.parametrize("work", ["eval()", "frozen"])
@pytest.mark.parametrize("name", ZOO)
def test_inference(compare, name, work):
    plain, fast, inputs = prepare(ZOO[name])
    ours = inference(fast if work == "eval()" else fastcnn.freeze(plain))
    peers = {"untouched": inference(plain)}
    assert_agree(ours, peers, inputs[0])
    contest(compare, f"accelerate, {work}", name, ours, peers, inputs)


@pytest.mark.parametrize("work", ["eval()", "frozen"])
@pytest.mark.parametrize("name", ["Tutorial", "Average"])
def test_one_text(compare, name, work):
    plain, fast, _ = prepare((ZOO | LOOKALIKES)[name])
    inputs = [plain.inputs(ids[:1]) for ids, _ in build(type(plain), TITLES_CHAR)[1][:32]]
    ours = inference(fast if work == "eval()" else fastcnn.freeze(plain))
    contest(compare, f"one text, {work}", name, ours, {"untouched": inference(plain)}, inputs)


@pytest.mark.parametrize("name", ["Average", "Gelu", "TrainingNorm", "Strided"])
def test_where_nothing_fuses(compare, name):
    plain, fast, inputs = prepare(LOOKALIKES[name])
    calls = (gradients(fast.train()), {"untouched": gradients(plain.train())})
    contest(compare, "nothing fuses, training", name, *calls, inputs, target=0.9)


class Rewritten(ZOO["Tutorial"], registry=None):
    def forward(self, batch):
        features = fastcnn.fused_features(batch[0], self.embedding, self.convs)
        return self.fc(self.dropout(features))


@pytest.mark.parametrize("work", ["training", "eval()"])
@pytest.mark.parametrize("workload", REAL, ids=lambda workload: workload.name)
def test_against_fused_features(compare, workload, work):
    _, fast, inputs = prepare(ZOO["Tutorial"], workload)
    timed = gradients if work == "training" else inference
    models = (fast, build(Rewritten, workload)[0])
    ours, theirs = (timed(model.train(work == "training")) for model in models)
    row = (f"by hand, {work}", workload.name)
    contest(compare, *row, ours, {"fused_features": theirs}, inputs, target=0.9, rounds=15)
