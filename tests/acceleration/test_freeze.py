"""`freeze` serves a user's own module from tables."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastcnn
from fastcnn.modules import layers
from tests.acceleration.harness import SIZES, fused_calls, texts, twins
from tests.acceleration.lookalikes import Average
from tests.acceleration.zoo import ZOO, Base, ByName, Tutorial

pytestmark = pytest.mark.filterwarnings("error:fastcnn", "ignore:Using padding='same'")

ON_FLOATS = {"Positions", "EncoderHead", "AfterLstm", "Stacked"}


def check(model, serving, device="cpu", tolerance=1e-5):
    """Returns how often the ordinary op ran instead of a table."""
    with fused_calls() as groups, torch.no_grad():
        for length in (12, 12 if model.fixed_length else 19):
            inputs = model.inputs(texts(4, length).to(device))
            assert_close(serving(*inputs), model.eval()(*inputs), rtol=tolerance, atol=tolerance)
    return len(groups)


@pytest.mark.parametrize("name", ZOO)
def test_the_zoo(name):
    model = ZOO[name](SIZES)
    serving = fastcnn.freeze(model)
    assert model.training
    assert "forward" not in vars(model)
    untabulated = check(model, serving)
    assert (serving.tabulated_rows, untabulated) == ((0, 2) if name in ON_FLOATS else (23, 0))


@pytest.mark.parametrize(("name", "budget"), [("Tutorial", 1 << 20), ("FilledMask", 4000)])
def test_on_every_backend(name, budget, target):
    model = ZOO[name](SIZES).to(target.device)
    serving = fastcnn.freeze(model, budget)
    check(model, serving, target.device, 2e-2 if target.tf32 else 1e-4)
    if target.backend in ("cpu", "triton"):
        assert 0 < serving.tabulated_rows <= budget // (4 * SIZES.filters * sum(SIZES.widths))


def test_textcnn_with_another_activation(target):
    model = fastcnn.reference.TextCNN(23, 6, 3, activation=nn.Tanh()).to(target.device).eval()
    serving, ids = fastcnn.freeze(model), texts().to(target.device)
    assert_close(serving(ids), model(ids), rtol=0, atol=2e-2 if target.tf32 else 1e-5)
    assert serving.tabulated_rows == 23 * (target.backend in ("cpu", "triton"))


def test_a_batch_that_bypasses_the_table_keeps_negative_maxima():
    model = ByName(type(SIZES)(tokens=20_000, dim=128, filters=64)).eval()
    for conv in model.convs.values():
        nn.init.constant_(conv.bias, -3)
    ids = torch.randint(20_000, (4, 2000))
    assert_close(fastcnn.freeze(model, 0)(ids), model(ids))


def test_is_a_snapshot_for_any_thread_and_can_be_copied():
    plain, fast = twins(ByName, torch.float32)
    serving, ids = fastcnn.freeze(fast), texts()
    expected = plain.eval()(ids).detach()
    for parameter in fast.parameters():
        parameter.data.zero_()
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(serving, [ids] * 24))
    for twin in (copy.deepcopy(serving), pickle.loads(pickle.dumps(serving))):
        with fused_calls() as untabulated:
            found.append(twin(ids))
        assert (twin.tabulated_rows, untabulated) == (SIZES.tokens, [])
    assert serving.tabulated_rows == SIZES.tokens
    assert serving.nbytes > sum(parameter.nbytes for parameter in plain.parameters())
    assert_close(found, [expected] * len(found))


class Drifting(Base, registry=None):
    def forward(self, ids):
        self.convs[0].weight.data.mul_(0.5)
        return super().forward(ids)


class FiltersFromTheText(Base, registry=None):
    def forward(self, ids):
        x, gain = self.embed(ids), ids.float().mean()
        return self.classify([self.pool(torch.conv1d(x, c.weight * gain)) for c in self.convs])


@pytest.mark.parametrize("kind", [Drifting, FiltersFromTheText])
def test_filters_that_change_between_calls_are_not_served_from_an_old_table(kind):
    model = kind(SIZES)
    check(model, fastcnn.freeze(model), tolerance=1e-4)


class Rewritten(ZOO["SummedTables"], registry=None):
    def forward(self, ids):
        options = {"lengths": (ids != 0).sum(1), "static_embedding": self.static}
        parts = (self.embedding, iter(self.convs))
        return self.fc(fastcnn.fused_features(ids, *parts, activation="tanh", **options))


def test_a_module_that_calls_fused_features():
    model = Rewritten(SIZES)
    serving = fastcnn.freeze(model)
    for _ in range(3):
        assert check(model, serving) == 0
    assert serving.tabulated_rows == SIZES.tokens
    with mock.patch.object(layers, "fused_windows", side_effect=AssertionError):
        serving(texts())
    assert_close(serving(short := texts(2, 2)), model(short))


def test_a_model_with_nothing_to_fuse_is_served_as_written_with_a_warning():
    model = Average(SIZES)
    with pytest.warns(RuntimeWarning, match="fused nothing"):
        check(model, fastcnn.freeze(model))


def test_options_reach_the_table():
    model = Tutorial(SIZES)
    inputs = model.inputs(texts())
    rows = []
    for dtype in (torch.float32, torch.bfloat16):
        serving = fastcnn.freeze(model, 2000, dtype)
        serving(*inputs)
        rows.append(serving.tabulated_rows)
    assert 0 < 2 * rows[0] <= rows[1] < SIZES.tokens
    with pytest.raises(ValueError, match="token_counts"):
        fastcnn.freeze(model, token_counts=torch.ones(5))(*inputs)
    with pytest.raises(IndexError, match="id 23"):
        serving((torch.full((1, 5), 23), None))
