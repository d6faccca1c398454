"""Each of the CPU's routes, forced, and the cost model's choice among them."""

import random

import pytest
import torch

from fastcnn import functional, reference
from fastcnn.backends import cpu
from tests.ops.cpu_routes import AMX, FLOAT_ROUTES, routes_taken, skip_unless_screening
from tests.ops.harness import assert_as_accurate, assert_exact, assert_identical, make_case


def drawn_case(seed, dims=(33, 64, 130), **options):
    """Every route can take the default `dims`."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    widths = draw.sample(range(1, 8), draw.randint(1, 2))
    sizes = draw.choice([1, 2, 9]), draw.choice([7, 12, 40, 150]), draw.choice([30, 3000])
    filters = [draw.choice([1, 2, 7, 19, 70]) for _ in widths]
    options |= {"conv1d": draw.random() < 0.4, "floats": draw.random() < 0.3}
    return make_case(*sizes, draw.choice(dims), widths, filters, **options)


@pytest.fixture(params=FLOAT_ROUTES)
def forced(request, cpu_target):
    if "screened" in request.param:
        skip_unless_screening(cpu_target)
    with routes_taken(request.param) as taken:
        yield
    assert request.param in taken
    # Screening gives way to the direct route where many windows tie. Tiles suit only some widths.
    assert taken <= {request.param, "direct"} or request.param == "screened in tiles"


def test_small_integers_match_bit_for_bit(cpu_target, forced):
    for seed in range(20):
        assert_exact(drawn_case(seed, padding=seed % 3), cpu_target)


def test_error_is_at_most_twice_pytorchs(forced):
    case = make_case(8, 32, 300, 300, (2, 3, 4), (64, 64, 64), draw=torch.randn)
    truth = case.run(reference, dtype=torch.float64)
    assert_as_accurate(case.run(functional), case.run(reference), truth)


def test_without_relu_negative_features_keep_their_values_and_windows(forced):
    for seed in range(10):
        case = drawn_case(seed)
        x = case.table if case.ids is None else case.table[case.ids]
        filters = [w if w.dim() == 3 else w[:, 0].mT for w in case.weights]
        biases = [bias - 1000 * (torch.arange(len(bias)) % 2) for bias in case.biases]
        best = [torch.conv1d(x.mT, w, b).max(2) for w, b in zip(filters, biases, strict=True)]
        inputs = (case.ids, case.table, None, case.weights, biases, None, [0, 0] * len(biases))
        features, windows = cpu.call("conv_pool_forward", *inputs, torch.float32, False)
        assert_identical(features, torch.cat([found.values for found in best], 1))
        assert_identical(windows, torch.cat([found.indices for found in best], 1).int())


def test_equal_windows_tie(forced):
    for seed in range(30):
        case = drawn_case(seed, draw=torch.randn)
        texts = case.table if case.ids is None else case.ids
        texts.copy_(texts[:, torch.arange(texts.shape[1]) % 3])
        arguments = (case.ids, case.table, case.weights, case.biases, None, 0)
        assert functional.conv_pool_windows(*arguments)[1].max() < 3


@pytest.mark.parametrize("route", FLOAT_ROUTES)
def test_rows_too_short_for_a_route_take_another(cpu_target, route):
    with routes_taken(route):
        for seed in range(10):
            assert_exact(drawn_case(seed, dims=(1, 3, 5)), cpu_target)


def test_results_do_not_depend_on_the_thread_count(cpu_target, threads):
    for seed in range(40):
        case = drawn_case(seed, dims=(5, 33, 64, 130), draw=torch.randn)
        threads(1)
        expected = case.run(functional)
        for count in (2, 7):
            threads(count)
            assert_identical(case.run(functional), expected)


CLEAR_CHOICES = {
    "projected": {"batch": 64, "length": 32, "rows": 100, "dim": 128, "filters": (64, 64)},
    "direct": {"batch": 1, "length": 4, "dim": 256, "filters": (64, 64)},
    "copied": {"batch": 1, "length": 4, "dim": 256, "filters": (256, 256), "conv1d": True},
    "screened": {"batch": 2, "length": 900, "rows": 900, "dim": 256, "filters": (128, 128)},
    "screened in tiles": {"length": 500, "dim": 256, "filters": (128, 128), "floats": True},
    "screened in bfloat16": {"length": 600, "dim": 256, "filters": (64, 64), "floats": True},
}


@pytest.mark.parametrize("route", FLOAT_ROUTES)
def test_the_cost_model_takes_each_route_where_it_is_clearly_best(cpu_target, route):
    if "screened" in route:
        skip_unless_screening(cpu_target)
    with routes_taken(speedup=AMX if "bfloat16" in route else 0) as taken:
        make_case(**CLEAR_CHOICES[route], draw=torch.randn).forward(functional)
    assert taken == {route}
