"""LRN and the ReLU + max-pool + LRN block on every backend.

Activations and alpha are large: at the usual constants a kernel that did nothing would pass.
"""

import pytest
import torch
import torch.nn.functional as F

import fastcnn
from fastcnn import functional, reference
from fastcnn.ops import lrn as ops
from tests.ops.harness import assert_as_accurate, assert_identical, poisoned_outputs, small_integers


def run(function, x, device="cpu", dtype=None):
    x = x.detach().to(device, dtype).requires_grad_()
    y = function(x)
    upstream = torch.randint(-8, 9, y.shape, generator=torch.Generator().manual_seed(1))
    (grad,) = torch.autograd.grad(y, x, upstream.to(y))
    return {"output": y.detach().cpu().double(), "gradient": grad.cpu().double()}


def check(target, name, x, *arguments):
    def call(module):
        return lambda x: getattr(module, name)(x, *arguments)

    with poisoned_outputs():
        ours = run(call(functional), x, target.device)
    truth = run(call(reference), x, dtype=torch.float64)
    assert_as_accurate(ours, run(call(reference), x, target.device), truth)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


LAYOUTS = pytest.mark.parametrize("layout", [torch.clone, channels_last], ids=["first", "last"])


@LAYOUTS
@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((2, 40, 37), 9),
        ((2, 19, 21), 4),
        ((3, 19, 5), 2),
        ((9, 33, 1), 1),
        ((2, 3, 50), 12),
        ((2, 1, 70), 3),
        ((2, 17, 4, 5), 5),
        ((2, 6, 2, 3, 4), 3),
        ((2, 5, 2, 2, 3, 2), 6),
        ((1, 300, 3), 101),
    ],
)
def test_shapes_and_window_sizes(target, layout, shape, size):
    check(target, "local_response_norm", layout(50 * torch.randn(shape)), size, 0.3, 0.75, 2.0)


@LAYOUTS
@pytest.mark.parametrize(
    ("beta", "k"), [(0.5, 1.0), (1.0, 1.0), (0.37, 2.0), (2.2, 1e-3), (-0.6, 1.0), (0.6, 0.0)]
)
def test_any_beta(target, layout, beta, k):
    check(target, "local_response_norm", layout(30 * torch.randn(2, 35, 18)), 5, 0.1, beta, k)


@LAYOUTS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_types_whose_squares_overflow(target, layout, dtype):
    x = layout(300 * torch.randn(2, 35, 18)).to(dtype)
    check(target, "local_response_norm", x, 9, 1e-3, 0.75, 1.0)


@LAYOUTS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_many_tiles(cpu_target, layout, dtype):
    x = layout(50 * torch.randn(3, 70, 2700)).to(dtype)
    check(cpu_target, "local_response_norm", x, 6, 0.3, 0.75, 1.0)
    check(cpu_target, "relu_pool_lrn", x, 7, 6, 0.3, 0.75, 1.0)


@LAYOUTS
def test_small_values_beside_a_huge_one(target, layout):
    x = torch.rand(1, 64, 20) + 0.5
    x[:, 10] = 1e7
    actual = functional.local_response_norm(layout(x).to(target.device), 5, 1.0).cpu()
    expected = F.local_response_norm(x.double(), 5, 1.0)
    torch.testing.assert_close(actual.double(), expected, rtol=1e-6, atol=0)


@LAYOUTS
@pytest.mark.parametrize("beta", [0.75, 0.6])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_nan_and_infinity_stay_inside_their_window(target, layout, value, beta):
    x = torch.randn(2, 20, 20)
    x[0, 19, 3] = value
    ours = run(lambda x: functional.local_response_norm(x, 4, 1.0, beta), layout(x), target.device)
    theirs = run(lambda x: F.local_response_norm(x, 4, 1.0, beta), x)
    torch.testing.assert_close(ours["output"].float(), theirs["output"].float(), equal_nan=True)
    assert ours["gradient"][0, :, 4:].isfinite().all()


@LAYOUTS
def test_keeps_the_layout_and_saves_only_the_input(target, layout):
    x = layout(torch.randn(2, 8, 3, 5, device=target.device)).requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()), id):
        y = fastcnn.LocalResponseNorm(3)(x)
    assert y.stride() == x.stride()
    assert saved == [x.data_ptr()]


def test_module_has_pytorchs_defaults_and_takes_strided_input(target):
    x = (100 * torch.randn(4, 12, 10))[::2, 1::2, ::3]
    torch.testing.assert_close(
        fastcnn.LocalResponseNorm(4)(x.to(target.device)).cpu(), torch.nn.LocalResponseNorm(4)(x)
    )


@pytest.mark.parametrize("shape", [(0, 4, 5), (2, 4, 0)])
def test_empty_input(target, shape):
    results = run(lambda x: functional.local_response_norm(x, 3), torch.ones(shape), target.device)
    assert results["output"].shape == results["gradient"].shape == shape


@LAYOUTS
@pytest.mark.parametrize(("pool", "length"), [(1, 7), (3, 12), (3, 14), (2, 5)])
def test_block(target, layout, pool, length):
    x = layout(40 * small_integers(3, 37, length))
    check(target, "relu_pool_lrn", x, pool, 9, 0.3, 0.75, 1.0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_block_without_normalisation_is_exact_on_ties(target, dtype):
    x = small_integers(3, 21, 14).to(dtype)
    x[0, 0, 4] = float("nan")
    expected = run(lambda x: reference.relu_pool_lrn(x, 3, 0), x)
    with poisoned_outputs():
        assert_identical(
            run(lambda x: functional.relu_pool_lrn(x, 3, 0), x, target.device), expected
        )


@LAYOUTS
@pytest.mark.parametrize("beta", [0.75, 0.4])
def test_gradcheck(cpu_target, layout, beta):
    x = layout(3 * torch.randn(2, 5, 7, dtype=torch.float64)).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: functional.local_response_norm(x, 4, 0.5, beta), x)
    assert torch.autograd.gradcheck(lambda x: functional.relu_pool_lrn(x, 2, 3, 0.5, beta), x)


def test_opcheck(target):
    x, options = torch.randn(2, 7, 5, device=target.device), (True, 3, 3, 0.5, 0.75, 1.0)
    grad = torch.randn(2, 2, 5, device=target.device)
    for op, tensors in ((ops.forward_op, (x,)), (ops.backward_op, (grad, x))):
        results = torch.library.opcheck(op, (target.backend, *tensors, *options))
        assert set(results.values()) == {"SUCCESS"}
