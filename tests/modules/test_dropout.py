"""Dropout gives PyTorch's mask, and leaves its generator as PyTorch would."""

import pytest
import torch

import fastcnn
from fastcnn.modules import dropout as module
from fastcnn.modules.dropout import dropout
from tests.ops.harness import assert_identical


def assert_as_pytorch(x, p, words_drawn_before=0):
    outcomes = []
    for function in (dropout, lambda x, p: torch.dropout(x, p, True)):
        torch.manual_seed(3)
        torch.rand(words_drawn_before)
        y = function(x, p)
        outcomes.append((y, y.stride(), torch.get_rng_state(), torch.rand(700)))
    assert_identical(*outcomes)


@pytest.fixture
def drawn_natively():
    torch.manual_seed(3)
    mask = torch.empty(15_000).bernoulli_(0.5)
    torch.manual_seed(3)
    if not torch.equal(mask, (torch.rand(15_000, dtype=torch.float64) < 0.5).float()):
        pytest.skip("this build of PyTorch draws its masks in MKL")


@pytest.mark.parametrize("dtype", module._TYPES, ids=str)
@pytest.mark.parametrize("p", [0.0, 1e-20, 0.1, 0.5, 1.0])
def test_every_type_and_rate(p, dtype):
    assert_as_pytorch(torch.randn(50, 300, dtype=dtype), p)


@pytest.mark.parametrize("before", [0, 1, 623, 624, 625])
@pytest.mark.parametrize("size", [4096, 312 * 14, 5001])
def test_anywhere_in_the_generators_block(size, before):
    assert_as_pytorch(torch.randn(size), 0.3, before)


def test_any_layout():
    x = torch.randn(20, 30, 40)
    for view in (x.mT, x.permute(2, 0, 1), x[:, ::2], x.mT[:, 3:], x[:1].expand(9, -1, -1)):
        assert_as_pytorch(view, 0.3)


def test_a_draw_that_only_its_last_bits_decide():
    torch.manual_seed(3)
    draw = next(value for value in torch.rand(5000, dtype=torch.float64).tolist() if value > 0.5)
    for keep in (draw, draw + 2**-53):
        assert_as_pytorch(torch.ones(5000), 1 - keep)


def test_the_model_avoids_pytorchs_slow_draws(drawn_natively):
    with torch.profiler.profile() as profile:
        fastcnn.TextCNN(30, 8, 5).classify(torch.randn(50, 300))
    called = {event.name for event in profile.events()}
    assert "fastcnn_cpu::draw_dropout_mask" in called
    assert "aten::dropout" not in called


def test_numbers_that_another_thread_draws_are_not_used_again(drawn_natively, monkeypatch):
    x, scale = torch.ones(5000), module._scale
    dropout(x, 0.5)
    torch.manual_seed(3)
    torch.rand(1)
    expected = torch.dropout(x, 0.5, True)
    monkeypatch.setattr(module, "_scale", lambda *arguments: (torch.rand(1), scale(*arguments))[1])
    torch.manual_seed(3)
    assert_identical(dropout(x, 0.5), expected)
