"""What only sizes too large for an interpreter reach: chunks, groups, threads, 64-bit offsets."""

import mmap

import pytest
import torch

from fastcnn import functional, reference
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
    "lazily-zeroed-gradient": {"rows": 300_000, "dim": 16, "batch": 20},
}


@pytest.mark.parametrize("shape", LARGE)
def test_large_inputs(cpu_target, threads, shape):
    threads(2)
    assert_exact(make_case(**LARGE[shape]), cpu_target)


def test_results_do_not_depend_on_the_thread_count(cpu_target, threads):
    case = make_case(40, 30, 100, 50, (2, 5), (70, 20), draw=torch.randn)
    threads(1)
    expected = case.run(functional)
    for count in (2, 7):
        threads(count)
        assert_identical(case.run(functional), expected)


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
