"""Long texts of rare tokens are screened in 16 bits first. That must never change a result."""

from contextlib import contextmanager

import pytest
import torch

import fastcnn
from fastcnn import functional, reference
from tests.ops.cpu_routes import ROUTES, routes_taken, skip_unless_screening
from tests.ops.harness import assert_as_accurate, assert_exact, assert_identical, make_case


@pytest.fixture(params=[route for route in ROUTES if "screened" in route])
def screening(request, cpu_target):
    """Forces screening, and checks that it served, or that it left blocks to the direct route."""
    skip_unless_screening(cpu_target)

    @contextmanager
    def forced(gives_way=False):
        with routes_taken(request.param) as taken:
            yield
        assert ("direct" in taken) == gives_way
        assert gives_way or request.param in taken

    return forced


def screened_case(**options):
    return make_case(2, 300, 5000, options.pop("dim", 64), (1, 3, 4), (70, 37, 16), **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dim": 77, "conv1d": True, "padding": 2},
        {"floats": True, "bias": False},
        {"lengths": torch.tensor([300, 170])},
    ],
    ids=lambda options: "-".join(options),
)
def test_small_integers_match_bit_for_bit(screening, cpu_target, options):
    with screening():
        assert_exact(screened_case(**options), cpu_target)


def test_error_is_at_most_twice_pytorchs(screening):
    case = screened_case(draw=torch.randn, dim=300)
    truth = case.run(reference, dtype=torch.float64)
    with screening():
        assert_as_accurate(case.run(functional), case.run(reference), truth)


@pytest.mark.parametrize("share", [0.02, 1.0], ids=["a few", "all"])
def test_differences_too_small_for_int16_still_decide(screening, cpu_target, share):
    case = screened_case(floats=True)
    case.table[..., 0] = torch.where(torch.rand(2, 300) < share, 100_000.0, 0.0)
    for weight in case.weights:
        weight[..., 0] = 1
    with screening(gives_way=share == 1):
        assert_exact(case, cpu_target)


def first_tap_of_ones():
    return torch.ones(64, 256, 2) * torch.tensor([1, 0])


def test_worst_case_rounding_cannot_hide_the_best_window(screening):
    # Scaled to the length 32,000, every element of the best row rounds down and its rival's up.
    x, weight = torch.zeros(1, 400, 256), first_tap_of_ones()
    x[0, :, 1] = torch.arange(400.0) - 30_000  # the other windows are far behind
    x[0, [100, 200], 0], weight[:, 0] = 32_000, 0
    x[0, 100, 1:] = 31 / 64
    x[0, 200, 1:240] = 33 / 64
    with screening():
        assert_identical(functional.conv_pool(x, [weight]), torch.full((1, 64), 255 * 31 / 64))


def test_worst_case_rounding_to_bfloat16_cannot_hide_the_best_window(screening):
    # Scaled to the length 32,000, the best row's elements all round down by nearly half a step.
    # Nearly all of its rival's round up, and the filter lies along both.
    x, weight = torch.zeros(1, 400, 256), first_tap_of_ones()
    x[0, :, 1:] = -1 - torch.arange(400.0)[:, None]
    x[0, 100, 1:], x[0, 200, 1:], weight[:, 0] = 1024 + 3.875, 1024 + 4.125, 0
    x[0, 200, 240:] = 1024
    x[0, :, 0] = (32_000**2 - x[0].double().square().sum(1)).sqrt()
    with screening():
        assert_identical(functional.conv_pool(x, [weight]), torch.full((1, 64), 255 * 1027.875))


def test_real_numbers_give_the_direct_routes_bits(screening):
    case = screened_case(draw=torch.randn, dim=300)
    case.table[:, :3] += 5  # as an encoder's vectors do, they share a few large elements
    with routes_taken("direct"):
        expected = case.run(functional)
    with screening():
        assert_identical(case.run(functional), expected)


@pytest.mark.parametrize("width", [2, 3, 4, 5])
def test_near_copies_of_the_best_window_are_told_apart(screening, width):
    case = make_case(2, 61, 0, 64, (width,), (70,), floats=True, draw=torch.randn)
    case.table = case.table.repeat(1, 3, 1) + 1e-5 * torch.randn(2, 183, 64)
    arguments = (None, case.table, case.weights, case.biases, None, 0)
    with routes_taken("direct"):
        expected = functional.conv_pool_windows(*arguments)
    with screening():
        assert_identical(functional.conv_pool_windows(*arguments), expected)


@pytest.mark.parametrize("scale", [0.0, 2.0**-100, 2.0**-30, 2.0**30, 2.0**60])
def test_any_magnitude(screening, cpu_target, scale):
    case = screened_case(bias=False)
    case.table *= scale
    with screening(gives_way=not 2.0**-30 <= scale <= 2.0**30):
        assert_exact(case, cpu_target)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("place", ["row", "weight", "bias"])
def test_nan_and_infinity_reach_the_output(screening, place, value):
    case = screened_case()
    row, weight = case.table[case.ids[0, 9]], case.weights[1][2, 0, 1]
    {"row": row, "weight": weight, "bias": case.biases[0]}[place][3] = value
    with screening(gives_way=place != "bias"):
        assert_identical(case.forward(functional), case.forward(reference))


def test_frozen_model_with_almost_nothing_tabulated(screening):
    model, ids = fastcnn.TextCNN(5000, 64, 3, padding=1).eval(), torch.randint(5000, (2, 300))
    frozen = fastcnn.freeze(model, 50_000)
    with screening():
        logits = frozen(ids)
    torch.testing.assert_close(logits, model(ids))
