"""Calls that need what the model had no use for before, or that take another path."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.acceleration.harness import assert_same, fused_calls, texts, twins
from tests.acceleration.variants import IDS, Reversed, fusions, variant
from tests.acceleration.zoo import Base

pytestmark = pytest.mark.filterwarnings("ignore:fastcnn.accelerate fused nothing")


class Explained(Base, registry=None):
    def forward(self, ids, explain=False):
        x = self.embed(ids)
        maps = [conv(x) for conv in self.convs]
        logits = self.classify([self.pool(one) for one in maps])
        return (logits, x, maps[0]) if explain else logits


def saliency(model, ids, explain):
    logits, *inner = model(ids, explain)
    return inner, torch.autograd.grad(logits.sum(), inner)


def test_gradients_for_tensors_that_the_model_returns():
    plain, fast = (model.eval() for model in twins(Explained))
    for ids in [texts() for _ in range(3)]:
        assert_same(plain, fast, (ids,))
        assert_close(saliency(fast, ids, True), saliency(plain, ids, True))


def test_gradients_for_tensors_that_hooks_keep():
    plain, fast = (model.eval() for model in twins(Explained))
    ids, found = texts(), []
    for model in (fast, fast, plain):
        model(ids)
    for model in (fast, plain):
        kept, seen = [], []
        for layer in (model.embedding, model.convs[0]):
            layer.register_forward_hook(lambda _, __, output, kept=kept: kept.append(output))
        for layer in (model.convs[1], model.fc):
            layer.register_full_backward_hook(lambda _, *grads, seen=seen: seen.append(grads))
        grads = [torch.autograd.grad(model(ids).sum(), kept[-2:]) for _ in range(3)]
        found.append((kept, seen, grads))
    assert_close(*found)


def test_an_unforeseen_path_gives_the_right_values_and_refuses_wrong_gradients():
    plain, fast = (model.eval() for model in twins(Explained))
    ids = texts()
    fast(ids, 0)
    outputs = fast(ids, 1)
    assert_close([one.clone() for one in outputs], plain(ids, 1))
    with pytest.raises(RuntimeError, match="asks for its gradient"):
        torch.autograd.grad(outputs[0].sum(), outputs[1])
    assert_close(saliency(fast, ids, 1), saliency(plain, ids, 1))


def test_an_unforeseen_custom_function_is_refused_rather_than_cut_off():
    def embed(self, ids):
        x = self.embedding(ids).mT
        return Reversed.apply(x) if len(ids) == 2 else x

    plain, fast = twins(variant(embed=embed))
    fast(texts())
    with pytest.raises(RuntimeError, match="custom autograd function"):
        fast(texts(2))
    assert_same(plain, fast, (texts(2),))


def test_a_list_of_sizes_that_the_model_changes():
    def forward(self, ids):
        x, maps = self.embed(ids), []
        for conv in self.convs:
            maps.append(conv(F.pad(x, self.margins)))
            self.margins[0] = (self.margins[0] + 1) % 4
        pool = (lambda scores: scores.mean(2)) if len(ids) == 2 else self.pool
        return self.classify([pool(scores) for scores in maps])

    model = variant(forward=forward)
    model.margins = [0, 0]
    plain, fast = twins(model)
    with fused_calls() as groups:
        for batch in (6, 6, 6, 6, 2):
            assert_same(plain, fast, (texts(batch),))
    assert len(groups) == 3


def test_a_slice_that_ends_at_a_tensor_which_changes():
    model = variant(embed=lambda m, ids: m.embedding(ids)[:, : m.longest.add_(1)].mT)
    model.register_buffer("longest", torch.tensor(4))
    assert fusions(model, [texts() for _ in range(5)]) == IDS


def test_a_change_of_activation_between_calls():
    plain, fast = twins(variant(pool=lambda m, s: m.act(s).max(2)[0]))
    for act in (F.relu, F.relu, F.gelu, F.silu, F.tanh, F.tanh):
        plain.act = fast.act = act
        with fused_calls() as groups:
            assert_same(plain, fast, (texts(),))
    assert len(groups) == 1
