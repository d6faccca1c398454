"""Clipping sparse gradients, against PyTorch's on their dense form."""

import math

import pytest
import torch
from torch import nn

from fastcnn.optim import clip_grad_norm_, clip_grad_value_
from tests.test_optim import sparse


@pytest.mark.parametrize("rows", [[], [4, 1, 7], [4, 1, 4, 4, 7, 1]])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("norm", (1.0,)),
        ("norm", (1e3,)),
        ("norm", (1.0, 1)),
        ("norm", (0.5, math.inf)),
        ("value", (0.5,)),
    ],
)
def test_clipping_equals_torch_on_dense_gradients(rows, name, arguments):
    ours, theirs = ([nn.Parameter(torch.zeros(9, 5)) for _ in range(3)] for _ in range(2))
    ours[0].grad, ours[1].grad = sparse(rows, torch.randn(len(rows), 5), (9, 5)), torch.randn(9, 5)
    theirs[0].grad, theirs[1].grad = ours[0].grad.to_dense(), ours[1].grad.clone()
    clip = clip_grad_norm_ if name == "norm" else clip_grad_value_
    expected = getattr(nn.utils, f"clip_grad_{name}_")(theirs, *arguments)
    torch.testing.assert_close(clip(iter(ours), *arguments), expected)
    assert ours[0].grad.is_sparse
    torch.testing.assert_close([p.grad.to_dense() for p in ours[:2]], [p.grad for p in theirs[:2]])


@pytest.mark.parametrize("coalesced", [False, True])
def test_clipping_gradients_that_share_their_values(coalesced):
    tables, values = [nn.Parameter(torch.zeros(9, 4)) for _ in range(2)], torch.full((3, 4), 5.0)
    for table in tables:
        table.grad = sparse([1, 4, 6], values, table.shape)._coalesced_(coalesced)
    clip_grad_norm_(tables, 1.0, foreach=False)
    assert clip_grad_norm_(tables, 1.0).item() == pytest.approx(1.0)
    assert values.eq(5).all()
