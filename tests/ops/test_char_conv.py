"""The character net's CPU convolutions are Conv1d, at sizes that span several tiles."""

import pytest
import torch
import torch.nn.functional as F

from fastcnn.ops.char_conv import convolve, look_up
from tests.ops.cpu_routes import AMX, routes_taken
from tests.ops.harness import assert_identical, poisoned_outputs, small_integers


def with_gradients(scores, leaves):
    generator = torch.Generator().manual_seed(1)
    upstream = torch.randint(-3, 3, scores.shape, generator=generator).relu().to(scores)
    return [scores, *torch.autograd.grad(scores, leaves, upstream)]


@pytest.mark.parametrize(
    ("batch", "length", "channels", "filters", "width"),
    [
        (2, 300, 5, 7, 7),
        (300, 1, 530, 290, 1),
        (5, 70, 270, 33, 3),
        (1, 4, 1, 1, 4),
        (2, 9, 35, 70, 6),
    ],
)
def test_convolve(cpu_target, batch, length, channels, filters, width):
    shapes = [(batch, length, channels), (filters, channels, width), (filters,)]
    x, weight, bias = leaves = [small_integers(*shape).requires_grad_() for shape in shapes]
    expected = with_gradients(F.conv1d(x.mT, weight, bias).mT, leaves)
    with poisoned_outputs():
        assert_identical(with_gradients(convolve(x, weight, bias), leaves), expected)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "sizes", [(4, 300, 5, 7, 7), (40, 1, 290, 270, 1), (2, 9, 135, 33, 3), (1, 4, 1, 1, 4)], ids=str
)
def test_convolve_on_matrix_units(cpu_target, sizes, stored):
    batch, length, channels, filters, width = sizes
    shapes = [(batch, length, channels), (filters, channels, width), (filters,)]
    # Sums of these signs stay under 256, and so are exact in bfloat16.
    leaves = [torch.randint(-1, 2, shape).float().requires_grad_() for shape in shapes]
    x, weight, bias = leaves
    expected = with_gradients(F.conv1d(x.mT, weight, bias).mT, leaves)
    with routes_taken("bfloat16") as taken, poisoned_outputs(), torch.autocast("cpu"):
        assert_identical(with_gradients(convolve(x, weight.to(stored), bias), leaves), expected)
    assert taken == {"bfloat16", "product gradients"}


@pytest.mark.parametrize(
    ("autocast", "speedup", "expected"),
    [
        (True, AMX, {"bfloat16", "product gradients"}),
        (True, 2, {"bfloat16"}),  # skipping the gradient's zeros gains more
        (True, 0, set()),
        (False, AMX, set()),
    ],
    ids=["amx", "slow units", "no units", "float32"],
)
def test_matrix_units_are_taken_where_they_pay(autocast, speedup, expected):
    x, weight = (torch.randn(size, requires_grad=True) for size in [(1, 258, 256), (256, 256, 3)])
    with routes_taken(speedup=speedup) as taken, torch.autocast("cpu", enabled=autocast):
        (convolve(x, weight, None) * (torch.rand(256, 256) < 0.2)).sum().backward()
    assert taken == expected


@pytest.mark.parametrize(("batch", "length", "filters", "width"), [(9, 500, 37, 7), (1, 1, 3, 1)])
def test_look_up(cpu_target, batch, length, filters, width):
    ids = torch.randint(13, (batch, length))
    shapes = [(filters, 12, width), (filters,)]
    weight, bias = leaves = [small_integers(*shape).requires_grad_() for shape in shapes]
    one_hot = F.one_hot(ids, 13)[..., 1:].float()
    expected = with_gradients(F.conv1d(one_hot.mT, weight, bias).mT, leaves)
    with poisoned_outputs():
        assert_identical(with_gradients(look_up(ids, weight, bias), leaves), expected)


def test_mismatched_layer_is_refused():
    with pytest.raises(ValueError, match=r"\[4, 6, 3\] cannot follow .* 5 torch.float32 channels"):
        convolve(torch.ones(2, 9, 5), torch.ones(4, 6, 3), None)
