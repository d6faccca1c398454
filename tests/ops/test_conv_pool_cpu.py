"""What only sizes too large for an interpreter reach: chunks, groups, threads, 64-bit offsets."""

import mmap
import subprocess
import sys
import weakref

import pytest
import torch

from fastcnn import functional, reference
from fastcnn.backends.support import pages
from tests.ops.harness import assert_as_accurate, assert_exact, assert_identical, make_case

LARGE = {
    "several-chunks": {"batch": 150, "length": 1000, "rows": 3000, "dim": 4},
    "several-float-chunks": {"batch": 50, "length": 130, "floats": True},
    "several-groups": {"batch": 300, "widths": (9, 3), "filters": (200, 130), "sparse": True},
    "mapped-gradient": {"rows": 600_000, "dim": 16, "batch": 20},
    "layers-beyond-the-cache": {"dim": 300, "widths": (1, 2, 3, 2), "filters": (9, 200, 256, 40)},
    "few-winners": {"length": 900, "rows": 700, "padding": 3, "padding_idx": 2, "conv1d": True},
    "many-texts-scored-directly": {"batch": 70, "length": 5, "dim": 70, "floats": True},
}


@pytest.mark.parametrize("shape", LARGE)
def test_large_inputs(cpu_target, threads, shape):
    threads(2)
    assert_exact(make_case(**LARGE[shape]), cpu_target)


needs_recycling = pytest.mark.skipif(
    sys.platform != "linux", reason="only Linux recycles gradients"
)


@needs_recycling
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_large_gradient_is_reused_only_once_freed(dtype):
    case = make_case(rows=150_000, dim=128).to("cpu", dtype)
    case.table.requires_grad_()

    def gradient(ops, first_row):
        case.ids = torch.arange(27).view(3, 9) + first_row
        return torch.autograd.grad(case.forward(ops), case.table, case.grad)[0]

    held = gradient(functional, 0).view(-1).detach()
    scribbled = gradient(functional, 70_000)
    address = scribbled.data_ptr()
    scribbled.data.fill_(7)
    del scribbled
    reused = gradient(functional, 140_000)
    assert torch.equal(reused, gradient(reference, 140_000))
    assert torch.equal(held, gradient(reference, 0).view(-1))
    assert reused.data_ptr() == address
    assert not reused.untyped_storage().resizable()
    spares = weakref.ref(pages._spares[case.table.untyped_storage()])
    case.table = reused = held = None
    assert spares() is None


@pytest.mark.parametrize(
    "shape",
    [{"rows": 60_000, "dim": 128}, {"batch": 600, "length": 128, "dim": 128, "floats": True}],
    ids=["an embedding under 32 MB", "a larger float input"],
)
def test_other_gradients_are_ordinary_tensors(shape):
    case = make_case(**shape, draw=torch.randn)
    case.table.requires_grad_()
    case.forward(functional).backward(case.grad)
    assert case.table.grad.untyped_storage().resizable()


@needs_recycling
def test_a_gradient_alive_at_exit_is_not_reused():
    program = """
import atexit
atexit.register(lambda: print(gradient(1).data_ptr() != first.data_ptr()))
import torch, fastcnn
model = fastcnn.TextCNN(140_000, 64, 2)
def gradient(row):
    return torch.autograd.grad(model(torch.full((1, 5), row)).sum(), model.embedding.weight)[0]
first = gradient(0)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True\n"


def test_enormous_padding_is_refused():
    with pytest.raises((ValueError, RuntimeError), match=r"padding 1152921504606846976 is over"):
        functional.conv_pool(torch.ones(1, 5, 4), [torch.ones(2, 4, 3)], padding=2**60)


def test_the_first_nan_wins(cpu_target):
    x = torch.randn(1, 6, 4)
    x[0, 1] = x[0, 4] = torch.nan
    assert functional.conv_pool_windows(None, x, [torch.ones(1, 4, 1)], None, None, 0)[1] == 1


def test_accuracy_at_the_size_of_a_real_model(cpu_target):
    case = make_case(32, 32, 300, 300, (2, 3, 4), (64, 64, 64), draw=torch.randn)
    truth = case.run(reference, dtype=torch.float64)
    assert_as_accurate(case.run(functional), case.run(reference), truth)


def test_table_of_more_than_two_billion_elements(cpu_target):
    rows, dim = 2**25 + 8, 64
    case = make_case(rows=8, dim=dim, sparse=True).to("cpu", torch.bfloat16)
    expected = case.run(reference, dtype=torch.float64)
    memory = mmap.mmap(-1, 2 * rows * dim, flags=mmap.MAP_PRIVATE)  # untouched pages cost nothing
    table = torch.frombuffer(memory, dtype=torch.bfloat16).view(rows, dim)
    table[-8:] = case.table
    case.table, case.ids = table.requires_grad_(), case.ids + rows - 8
    features = case.forward(functional)
    grad = torch.autograd.grad(features, table, case.grad)[0].coalesce()
    assert_identical(features.double(), expected["features"])
    assert_identical(grad.values().double(), expected["table"][grad.indices()[0] - rows + 8])
