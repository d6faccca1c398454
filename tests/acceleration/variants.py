"""Small changes to a model of the zoo, and what is fused in them."""

import torch

from tests.acceleration.harness import SIZES, assert_same, fused_calls, texts, twins
from tests.acceleration.zoo import Base


def variant(**methods):
    return type("Variant", (Base,), methods, registry=None)(SIZES)


def fusions(model, batches=None, training=True):
    """Compares some calls, and returns what each branch of the last one was fused on."""
    plain, fast = twins(model)
    with torch.no_grad():
        assert_same(plain.eval(), fast.eval(), plain.inputs(texts()))
    for ids in batches or [texts() for _ in range(3)]:
        with fused_calls() as groups:
            assert_same(plain.train(training), fast.train(training), plain.inputs(ids))
    return [type(branch.source).__name__ for group in groups for branch in group.branches]


IDS, FLOATS, NONE = ["Tokens"] * 3, ["Vectors"] * 3, []


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad
