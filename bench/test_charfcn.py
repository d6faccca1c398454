"""LRN and LRN-CharFCN on the CPU."""

import timeit

import pytest
import torch

import fastcnn
from bench import peers
from bench.timing import assert_agree, forward_backward, rotate
from bench.workloads import character_batches

CONSTANTS = (9, 1e-3, 0.75, 1.0)


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "forward-backward"])
def test_lrn(compare, backward):
    inputs = [(30 * torch.randn(128, 256, 336)).requires_grad_(backward) for _ in range(3)]
    upstream = torch.randn_like(inputs[0])

    def run(layer):
        return (lambda x: torch.autograd.grad(layer(x), x, upstream)[0]) if backward else layer

    plain = torch.nn.LocalResponseNorm(*CONSTANTS)
    ours = run(fastcnn.LocalResponseNorm(*CONSTANTS))
    others = {peers.TUTORIAL: run(plain), "torch.compile": run(peers.compiled(plain))}
    assert_agree(ours, others, inputs[0])
    row = compare(
        "LRN forward + backward" if backward else "LRN forward",
        "128 x 256 x 336",
        rotate(ours, inputs),
        {name: rotate(other, inputs) for name, other in others.items()},
        target=6 if backward else 2.5,
    )
    if row:
        clone = min(timeit.repeat(rotate(torch.clone, inputs), number=3, repeat=5)) / 3
        row["notes"] = f"{row['fastcnn'] / clone:.2f} times `x.clone()`"


@pytest.fixture
def twins():
    torch.manual_seed(0)
    model, plain = fastcnn.LRNCharFCN(4), fastcnn.reference.LRNCharFCN(4)
    plain.load_state_dict(model.state_dict())
    return model, plain


LENGTHS = pytest.mark.parametrize("full", [False, True], ids=["ag-news", "full-length"])


@LENGTHS
def test_charfcn_forward_backward(compare, twins, full):
    model, plain = twins
    batches = character_batches(full)
    with torch.no_grad():
        assert_agree(model.eval(), {"plain": plain.eval()}, batches[0][0][:16])
    forms = {peers.TUTORIAL: plain.train(), **peers.compiled_form(plain)}
    compare(
        "LRN-CharFCN forward + backward",
        "full-length" if full else "AG News",
        rotate(forward_backward(model.train()), batches),
        {name: rotate(forward_backward(form), batches) for name, form in forms.items()},
        target=2 if full else 8,
        rounds=3,
    )


@LENGTHS
@torch.no_grad()
def test_charfcn_inference(compare, twins, full):
    model, plain = (twin.eval() for twin in twins)
    texts = [ids for ids, _ in character_batches(full)]
    forms = {peers.TUTORIAL: plain, **peers.compiled_form(plain)}
    forms |= peers.runtimes(plain, texts[0])
    assert_agree(model, forms, texts[0])
    compare(
        "LRN-CharFCN inference",
        "full-length" if full else "AG News",
        rotate(model, texts),
        {name: rotate(form, texts) for name, form in forms.items()},
        target=1.5 if full else 6,
        rounds=3,
    )
