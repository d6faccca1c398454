"""What is particular to the GPU backends and shows without a GPU too: routes, tiles, TF32."""

import copy
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import fastcnn
from fastcnn import backends, functional, reference
from fastcnn.backends.support import gpu
from tests.ops.harness import assert_identical, make_case, small_integers
from tests.ops.test_lrn import LAYOUTS, check

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def tf32(gpu_target, monkeypatch):
    """PyTorch's default, which the shared suite turns off."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)


def assert_exact_by_default(case, target, dtype=None):
    expected = case.run(reference, dtype=torch.float64)
    assert_identical(case.run(functional, target.device, dtype), expected)


SHAPES = {
    "many-tiles": {"batch": 5, "length": 35, "dim": 70, "widths": (2, 1), "filters": (130, 3)},
    "long": {"batch": 2, "length": 200, "rows": 150, "padding": 1},
    "long-sparse": {"batch": 2, "length": 200, "sparse": True, "padding_idx": 2},
    "many-texts": {"batch": 133, "length": 2, "widths": (2,), "filters": (3,), "padding_idx": 0},
    "floats": {"floats": True, "conv1d": True, "padding": [3, 0]},
    "two-tables": {"static_table": torch.arange(66.0).view(11, 6) % 3, "padding": "same"},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_small_integers_are_exact_on_tensor_cores(gpu_target, tf32, shape):
    assert_exact_by_default(make_case(**SHAPES[shape]), gpu_target)


@pytest.mark.parametrize("side", ["left", "right"])
def test_tiles_of_padding_are_skipped_without_loss(gpu_target, tf32, side):
    case = make_case(batch=8, length=50, widths=(3,), filters=(20,))
    # The last live id is the first position of a segment, and so is the first one.
    case.ids[:, slice(48) if side == "left" else slice(17, None)] = 0
    assert_exact_by_default(case, gpu_target)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_table_gets_a_dense_gradient_without_its_pad_row(gpu_target, dtype):
    assert_exact_by_default(make_case(rows=4, padding_idx=1), gpu_target, dtype)


def test_tf32_follows_pytorchs_setting_and_rounds_to_nearest(gpu_target, tf32):
    def error(precise):
        actual = case.to(gpu_target.device).forward(functional).cpu()
        return (actual - precise.to("cpu", torch.float64).forward(reference)).abs().max()

    if gpu_target.device == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")
    case = make_case(dim=40, draw=torch.randn)
    in_tf32 = case.in_tf32()
    assert error(in_tf32) < 1e-4 < error(case)
    torch.backends.cudnn.allow_tf32 = False
    assert error(case) < 1e-4 < error(in_tf32)


def test_table_of_more_than_2_to_the_31_elements(gpu_target):
    case = make_case(dim=8, sparse=True).to(gpu_target.device, torch.float16)
    expected = case.run(reference, dtype=torch.float64)
    table = case.table.new_empty(2**28 + 11, 8)  # the host backs only the pages that are touched
    table[2**28 :] = case.table
    large = replace(case, ids=case.ids + 2**28, table=table.requires_grad_())
    features = large.forward(functional)
    (grad,) = torch.autograd.grad(features, table, case.grad)
    sums = torch.zeros_like(case.table).index_add_(0, grad._indices()[0] - 2**28, grad._values())
    assert_identical(features.detach().cpu().double(), expected["features"])
    assert_identical(sums.cpu().double(), expected["table"])


def test_a_batch_past_the_limit_is_refused_at_once():
    with pytest.raises(ValueError, match="not 32,768 x 32,768"):
        gpu.check_size(2**15, 2**15, 10)


def run_on_bad_input(backend, device, fault):
    model = fastcnn.TextCNN(11, 6, 2, num_filters=4, mask_padding=True).to(device)
    ids, lengths = torch.ones(3, 9, dtype=torch.long), torch.tensor([2, 2, 2])
    if fault == "length":
        lengths[1] = BAD_VALUES[fault]
    else:
        ids[2, 8] = BAD_VALUES[fault]  # past the text's length, where no window reads it
    with fastcnn.use_backend(backend):
        serving = fastcnn.freeze(model, 1000) if fault == "frozen" else model
        serving((ids.to(device), lengths)).cpu()


BAD_VALUES = {"negative": -37, "large": 2**32 + 1, "length": -41, "frozen": 5311}


@pytest.mark.parametrize("fault", BAD_VALUES)
def test_bad_value_is_named(gpu_target, fault):
    arguments, value = (gpu_target.backend, gpu_target.device, fault), str(BAD_VALUES[fault])
    if gpu_target.device == "cpu":
        with pytest.raises((IndexError, ValueError, RuntimeError), match=value):
            run_on_bad_input(*arguments)
        return
    # An assertion on the device ends its process's use of CUDA.
    code = f"import {__name__} as tests; tests.run_on_bad_input{arguments}"
    root = Path(__file__).parents[2]
    code = f"import sys; sys.path[:0] = {[str(root), str(root / 'kernels')]}; {code}"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "device-side assert" in result.stderr
    assert value in result.stdout


@pytest.mark.parametrize(
    ("channels", "dtype"),
    [(72, torch.bfloat16), (72, torch.float32), (12, torch.float16), (10, torch.float32)],
)
def test_lrn_with_each_width_of_load(gpu_target, channels, dtype):
    x = (40 * small_integers(2, 8, channels)).to(dtype).transpose(1, 2)
    check(gpu_target, "relu_pool_lrn", x, 3, 9, 0.3, 0.75, 1.0)


@LAYOUTS
def test_lrn_over_several_blocks(gpu_target, layout):
    x = layout(50 * torch.randn(3, 33, 240))
    check(gpu_target, "local_response_norm", x, 4, 0.3, 0.75, 1.0)


@pytest.mark.parametrize("size", [gpu.MAX_LRN_WINDOW, gpu.MAX_LRN_WINDOW + 1])
def test_block_at_and_past_the_widest_window(gpu_target, size):
    x = 40 * small_integers(2, 70, 7)
    check(gpu_target, "relu_pool_lrn", x, 2, size, 0.3, 0.75, 1.0)


def test_frozen_scores_do_not_depend_on_the_budget(gpu_target, tf32):
    model = fastcnn.TextCNN(400, 8, 17, (2,), 5).to(gpu_target.device).eval()
    ids = torch.randint(400, (9, 130), device=gpu_target.device)  # two programs claim rows
    counts = torch.randperm(400)
    partial, whole = (fastcnn.freeze(model, size, token_counts=counts) for size in (6400, 1 << 20))
    if gpu_target.backend == "triton":
        assert (partial.tabulated_rows, whole.tabulated_rows) == (100, 400)
    assert_identical(pickle.loads(pickle.dumps(partial))(ids), copy.deepcopy(whole)(ids))
    torch.testing.assert_close(whole(ids[:2]), model(ids[:2]).detach())


@pytest.mark.parametrize(("cuda_reason", "used"), [(None, "cuda"), ("not built", "reference")])
def test_without_triton_the_next_backend_runs_and_says_why(monkeypatch, cuda_reason, used):
    def no_compiler():
        raise RuntimeError("Failed to find C compiler")

    triton = backends.get("triton")
    monkeypatch.setattr(gpu, "why_not", lambda *_: None)
    monkeypatch.setattr(pytest.importorskip("fastcnn_kernels.runtime"), "probe", no_compiler)
    monkeypatch.setattr(triton, "_launch_failure", triton._launch_failure.__wrapped__)
    monkeypatch.setattr(backends.get("cuda"), "why_not", lambda *_: cuda_reason)
    with pytest.warns(RuntimeWarning, match=f"{used}.*Failed to find.*needs a C compiler"):
        chosen = backends._best.__wrapped__("cuda", torch.float32)
    assert chosen == (backends.GUARDED if used == "cuda" else used)
