"""Products in bfloat16. PyTorch's runs on any processor, so these pretend that it has the units."""

import platform

import pytest
import torch

from fastcnn import functional, reference
from fastcnn.backends.support import matrix_units as detection
from fastcnn.ops.char_conv import convolve
from tests.ops.cpu_routes import AMX, routes_taken, skip_unless_screening
from tests.ops.harness import assert_as_accurate, assert_identical, make_case, poisoned_outputs

BOTH_PASSES = {"bfloat16", "product gradients"}


def signs(*shape):
    """Sums of a few of these are exact in bfloat16."""
    return torch.randint(-1, 2, shape).float()


def under_autocast(case, ops):
    with torch.autocast("cpu", torch.bfloat16):
        return case.run(ops)


SHAPES = {
    "plain": {},
    "conv1d": {"conv1d": True, "bias": False, "widths": (1, 4), "dim": 33},
    "floats": {"floats": True, "padding": 2},
    "sparse": {"sparse": True, "padding_idx": 3, "padding": "same"},
    "masked": {"lengths": torch.tensor([0, 9, 4]), "padding_idx": 0},
    "short": {"length": 1},
    "two channels": {"static_table": torch.ones(11, 6)},
    "several blocks": {"filters": (70, 130), "dim": 40},
    "several products": {"batch": 4, "length": 900, "rows": 5000},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_small_integers_match_bit_for_bit(cpu_target, shape):
    case = make_case(**SHAPES[shape], draw=signs)
    expected = case.run(reference, dtype=torch.float64)
    with routes_taken("bfloat16") as taken, poisoned_outputs():
        assert_identical(case.run(functional, dtype=torch.bfloat16), expected)
        assert_identical(under_autocast(case, functional), expected)
    assert taken == BOTH_PASSES


@pytest.mark.parametrize("floats", [False, True], ids=["ids", "floats"])
@pytest.mark.parametrize("autocast", [False, True], ids=["stored", "autocast"])
def test_error_is_at_most_twice_pytorchs(floats, autocast):
    case = make_case(32, 20, 100, 128, (2, 3, 4), (48, 48, 48), floats=floats, draw=torch.randn)
    case = case if autocast else case.to("cpu", torch.bfloat16)
    run = under_autocast if autocast else type(case).run
    with routes_taken("bfloat16") as taken:
        ours = run(case, functional)
    assert taken == BOTH_PASSES
    assert_as_accurate(ours, run(case, reference), case.run(reference, dtype=torch.float64))


@pytest.mark.parametrize("floats", [False, True], ids=["ids", "floats"])
def test_results_do_not_depend_on_the_thread_count(threads, floats):
    case = make_case(24, 50, 900, 96, (2, 5), (70, 20), floats=floats, draw=torch.randn)
    results = []
    for count in (1, 2, 7):
        threads(count)
        with routes_taken("bfloat16"):
            results.append(under_autocast(case, functional))
        assert torch.get_num_threads() == count
        assert_identical(results[-1], results[0])


def test_an_infinity_stays_out_of_gradients_that_it_has_no_part_in():
    case = make_case(draw=signs, lengths=torch.tensor([4, 4, 4])).to("cpu", torch.bfloat16)
    case.ids.clamp_(min=1)[:, 4:] = 0
    case.table[0] = torch.inf
    with routes_taken("bfloat16"):
        assert all(result.isfinite().all() for result in case.run(functional).values())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 screens")
def test_the_librarys_product_sums_in_float32():
    """The bound of screening rests on that. In bfloat16, 256 + 1 is 256."""
    a = torch.ones(64, 4096, dtype=torch.bfloat16)
    a[:, 0], a[:, -1] = 2**16, -(2**16)
    assert (a @ torch.ones_like(a).T == torch.tensor(4094).bfloat16()).all()


def test_a_long_sum_errs_little_more_than_one_rounding():
    x, weight = (torch.randn(size).bfloat16() for size in [(64, 1, 4096), (32, 4096, 1)])
    truth = x.double() @ weight[..., 0].double().T
    with routes_taken("bfloat16") as taken:
        error = convolve(x, weight, None) - truth
    assert taken == {"bfloat16"}
    assert error.norm() < 1.6 * (truth.bfloat16() - truth).norm()


@pytest.mark.parametrize(
    ("dtype", "speedup", "expected"),
    [
        (torch.bfloat16, AMX, BOTH_PASSES),
        (torch.bfloat16, 0, {"projected"}),
        (torch.float16, AMX, {"projected"}),
        (torch.float32, AMX, {"projected"}),
    ],
    ids=lambda value: "+".join(sorted(value)) if isinstance(value, set) else str(value),
)
def test_the_cost_model_rounds_only_bfloat16_and_only_with_units(dtype, speedup, expected):
    case = make_case(512, 20, 300, 256, (3,), (64,), draw=torch.randn)
    with routes_taken(speedup=speedup) as taken:
        case.run(functional, dtype=dtype)
    assert taken == expected


WORK = {
    "short texts": {"batch": 64, "length": 32, "rows": 600, "dim": 300},
    "long texts": {"batch": 2, "length": 600, "rows": 5000, "dim": 300},
    "encoder": {"batch": 4, "length": 128, "dim": 768, "floats": True},
    "one text": {"batch": 1, "length": 12, "dim": 300},
}


@pytest.mark.parametrize(
    ("work", "speedup", "dtype", "takes_units"),
    [
        ("short texts", AMX, torch.bfloat16, True),
        ("short texts", AMX, torch.float32, False),
        ("short texts", 1, torch.bfloat16, False),
        ("long texts", AMX, torch.bfloat16, True),
        ("long texts", AMX, torch.float32, True),
        ("encoder", AMX, torch.bfloat16, True),
        ("encoder", AMX, torch.float32, True),
        # Units that only double the speed gain nothing over screening in int16.
        ("long texts", 2, torch.float32, False),
        ("encoder", 2, torch.bfloat16, False),
        ("encoder", 2, torch.float32, False),
        ("one text", 2, torch.bfloat16, False),
        ("one text", AMX, torch.float32, False),
    ],
    ids=str,
)
def test_the_cost_model_follows_the_units_speed(cpu_target, work, speedup, dtype, takes_units):
    skip_unless_screening(cpu_target)
    case = make_case(**WORK[work], widths=(3,), filters=(256,), draw=torch.randn).to("cpu", dtype)
    with routes_taken(speedup=speedup) as taken, torch.no_grad():
        case.forward(functional)
    assert any("bfloat16" in route for route in taken) == takes_units


def test_small_work_does_not_repay_a_call_to_the_library():
    with routes_taken() as taken:
        make_case().run(functional, dtype=torch.bfloat16)
    assert not taken & BOTH_PASSES


@pytest.mark.parametrize(
    ("features", "level", "permitted", "expected"),
    [
        ("amx_bf16 avx512_bf16", "avx512", True, AMX),
        ("amx_bf16 avx512_bf16", "avx512", False, 0),
        ("amx_bf16 avx512_bf16", "avx2", True, 0),
        ("avx512_bf16 sse4a", "avx512", False, 2),
        ("avx512_bf16 avx512_fp16", "avx512", False, 0),
        ("neon bf16", "portable", False, 2),
        ("avx512_vnni", "avx512", False, 0),
    ],
)
def test_units_are_found_by_features(monkeypatch, features, level, permitted, expected):
    found = dict.fromkeys(features.split(), True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: found, raising=False)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(detection, "may_use_amx", lambda: permitted)
    assert detection.bfloat16_speedup(level) == expected
