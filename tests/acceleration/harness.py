"""Runs a model and its accelerated copy side by side."""

import copy
from contextlib import contextmanager
from unittest import mock

import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import fastcnn
from fastcnn.acceleration.fusion import Kernels
from tests.acceleration.zoo import Sizes

SIZES = Sizes()


def texts(batch=6, length=SIZES.length, tokens=SIZES.tokens):
    """Padded with 0. The first is full, and the second shorter than most filters."""
    lengths = torch.randint(1, length + 1, (batch, 1))
    lengths[:2, 0] = torch.tensor([length, 2])[:batch]
    return torch.randint(1, tokens, (batch, length)) * (torch.arange(length) < lengths)


def twins(kind, dtype=torch.float64, device="cpu", **options):
    plain = (kind(SIZES) if isinstance(kind, type) else kind).to(device, dtype)
    return plain, fastcnn.accelerate(copy.deepcopy(plain), **options)


def outcome(model, inputs, call=None, seed=5):
    """Everything that a forward and a backward pass leave behind."""
    floats = [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad]
    leaves = dict(model.named_parameters()) | dict(enumerate(floats))
    for leaf in leaves.values():
        leaf.grad = None
    torch.manual_seed(seed)
    output = (model if call is None else call)(*inputs)
    assert type(output) is torch.Tensor
    if output.requires_grad:
        output.backward(torch.randn(output.shape).to(output))
    return {
        "output": output.detach(),
        "gradients": {name: leaf.grad for name, leaf in leaves.items()},
        "state": model.state_dict(),
        "buffers": dict(model.named_buffers()),
        "next draw": torch.rand(4, device=output.device),
    }


def assert_same(plain, fast, inputs, tolerance=1e-11):
    found, expected = (outcome(model, inputs) for model in (fast, plain))
    for result in (found, expected):
        grads = result["gradients"]
        result["sparse"] = {name: g is not None and g.is_sparse for name, g in grads.items()}
        grads.update({name: g.to_dense() for name, g in grads.items() if g is not None})
    assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


@contextmanager
def fused_calls():
    """The groups of branches that reach the fused op."""
    groups, features = [], Kernels.features

    def recorded(kernels, group):
        groups.append(group)
        return features(kernels, group)

    with mock.patch.object(Kernels, "features", recorded):
        yield groups


class Operators(TorchDispatchMode):
    """The names of the operators that really run."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))
