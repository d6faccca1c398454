"""What only sizes too large for an interpreter reach: chunks, groups, threads, 64-bit offsets."""

import mmap
import random
import subprocess
import sys

import pytest
import torch

from fastcnn import functional, reference
from fastcnn.backends.support import pages
from tests.ops.harness import assert_as_accurate, assert_exact, assert_identical, make_case


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


LARGE = {
    "several-chunks": {"batch": 150, "length": 1000, "rows": 3000, "dim": 4},
    "several-float-chunks": {"batch": 50, "length": 130, "floats": True},
    "several-groups": {"batch": 300, "widths": (9, 3), "filters": (200, 130), "sparse": True},
    "mapped-gradient": {"rows": 300_000, "dim": 16, "batch": 20},
    "layers-beyond-the-cache": {"dim": 300, "widths": (1, 2, 3, 2), "filters": (9, 200, 256, 40)},
    "few-winners": {"length": 900, "rows": 700, "padding": 3, "padding_idx": 2, "conv1d": True},
    "many-texts-scored-directly": {"batch": 70, "length": 5, "dim": 70, "floats": True},
}


@pytest.mark.parametrize("shape", LARGE)
def test_large_inputs(cpu_target, threads, shape):
    threads(2)
    assert_exact(make_case(**LARGE[shape]), cpu_target)


def routed_case(seed, **options):
    """Sizes on both sides of where one way of scoring gives way to another."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    widths = draw.sample(range(1, 8), draw.randint(1, 2))
    sizes = draw.choice([1, 2, 9]), draw.choice([7, 12, 40, 150]), draw.choice([30, 3000])
    filters = [draw.choice([1, 2, 7, 19, 70]) for _ in widths]
    options |= {"conv1d": draw.random() < 0.4, "floats": draw.random() < 0.3}
    return make_case(*sizes, draw.choice([5, 33, 64, 130]), widths, filters, **options)


def test_every_route_matches_bit_for_bit(cpu_target):
    for seed in range(60):
        assert_exact(routed_case(seed, padding=seed % 3), cpu_target)


def test_results_do_not_depend_on_the_thread_count(cpu_target, threads):
    for seed in range(40):
        case = routed_case(seed, draw=torch.randn)
        threads(1)
        expected = case.run(functional)
        for count in (2, 7):
            threads(count)
            assert_identical(case.run(functional), expected)


def test_equal_windows_tie_on_every_route(cpu_target):
    for seed in range(60):
        case = routed_case(seed, draw=torch.randn)
        texts = case.table if case.ids is None else case.ids
        texts.copy_(texts[:, torch.arange(texts.shape[1]) % 3])
        arguments = (case.ids, case.table, case.weights, case.biases, None, 0)
        assert functional.conv_pool_windows(*arguments)[1].max() < 3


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
    if pages.suit(reused):
        assert reused.data_ptr() == address
        owners = len(pages._spares)
        case.table = None
        assert len(pages._spares) == owners - 1


def test_a_gradient_alive_at_exit_is_not_reused():
    program = """
import atexit
atexit.register(lambda: print(gradient(1).data_ptr() != first.data_ptr()))
import torch, fastcnn
model = fastcnn.TextCNN(70_000, 64, 2)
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
