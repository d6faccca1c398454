"""freeze() serves what eval() computes."""

import copy
import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.utils import prune
from torch.nn.utils.parametrizations import spectral_norm

import fastcnn
from fastcnn import reference
from tests.ops.cpu_routes import AMX, routes_taken
from tests.ops.harness import assert_identical, poisoned_outputs, small_integers


def integer_model(kind=reference.TextCNN, **options):
    model = kind(60, 7, 19, (1, 2, 5), (70, 9, 17), **options)
    for parameter in model.parameters():
        parameter.data = small_integers(*parameter.shape)
    return model


OPTIONS = {
    "plain": {},
    "mask": {"mask_padding": True, "padding_idx": 0},
    "padding": {"padding": (0, 3, 1), "mask_padding": True},
    "two-channels": {"two_channel": True, "bias": False},
}


@pytest.mark.parametrize("budget", [0, 20_000, 1 << 20])
@pytest.mark.parametrize("options", OPTIONS)
def test_matches_eval_whatever_the_budget(target, options, budget):
    model = integer_model(**OPTIONS[options])
    with poisoned_outputs():
        serving = fastcnn.freeze(copy.deepcopy(model).to(target.device), budget)
        for batch, length in [(5, 21), (1, 2), (2, 0), (0, 4)]:
            ids, lengths = torch.randint(60, (batch, length)), torch.randint(length + 1, (batch,))
            ids[:, 12:] = 0
            actual = serving((ids.to(target.device), lengths)).cpu()
            assert_identical(actual, model.eval()((ids, lengths)))


def test_a_large_batch(cpu_target):
    model, ids = integer_model().eval(), torch.randint(60, (700, 60))
    assert_identical(fastcnn.freeze(model, 20_000)(ids), model(ids))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_scores_depend_on_neither_the_budget_nor_the_batch(cpu_target, dtype):
    model, ids = fastcnn.TextCNN(300, 40, 5).eval(), torch.randint(300, (20, 30))
    whole, partial = (fastcnn.freeze(model, budget, dtype) for budget in (1 << 30, 200_000))
    assert whole.tabulated_rows == 300
    assert 0 < partial.tabulated_rows * 1200 * dtype.itemsize <= 200_000
    assert_identical(partial(ids), whole(ids))
    assert_identical(torch.cat([whole(text[None]) for text in ids]), whole(ids))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_table_errs_by_less_than_its_epsilon(target, dtype):
    model = fastcnn.TextCNN(50, 40, 5, num_filters=32).eval().to(target.device)
    ids = torch.randint(50, (4, 20), device=target.device)
    error = fastcnn.freeze(model, table_dtype=dtype)(ids) - model(ids)
    assert error.abs().max() < torch.finfo(dtype).eps * model(ids).abs().max()


def test_on_matrix_units_scores_depend_on_neither_budget_batch_nor_threads(cpu_target, threads):
    model = fastcnn.TextCNN(300, 75, 5, num_filters=70).bfloat16().float().eval()
    ids = torch.randint(300, (6, 30))
    in_float32 = fastcnn.freeze(model, table_dtype=torch.bfloat16)(ids)
    with routes_taken("bfloat16") as building:
        whole, partial = (fastcnn.freeze(model, size, torch.bfloat16) for size in (1 << 30, 50_000))
    with routes_taken() as serving:
        expected = whole(ids)
        for count in (1, 3):
            threads(count)
            assert_identical(partial(ids), expected)
            assert_identical(torch.cat([partial(text[None]) for text in ids]), expected)
    assert building == serving == {"bfloat16"}
    truth = model(ids)
    assert (expected - truth).norm() < 1.1 * (in_float32 - truth).norm()
    with routes_taken(speedup=0) as elsewhere:
        torch.testing.assert_close(
            pickle.loads(pickle.dumps(partial))(ids), expected, atol=1e-3, rtol=0
        )
    assert not elsewhere


@pytest.mark.parametrize(
    ("model_dtype", "table_dtype", "speedup", "expected"),
    [
        (torch.bfloat16, torch.bfloat16, AMX, {"bfloat16"}),
        (torch.bfloat16, torch.bfloat16, 2, set()),
        (torch.bfloat16, torch.float32, AMX, set()),
        (torch.float32, torch.bfloat16, AMX, set()),
    ],
    ids=["bfloat16", "slow units", "float32 table", "float32 model"],
)
def test_matrix_units_build_only_what_they_round_no_further(
    model_dtype, table_dtype, speedup, expected
):
    model = fastcnn.TextCNN(20, 300, 5, num_filters=128).to(model_dtype)
    with routes_taken(speedup=speedup) as taken:
        fastcnn.freeze(model, table_dtype=table_dtype)
    assert taken == expected


def test_nan_in_a_used_row_reaches_the_logits(target):
    model = integer_model().to(target.device)
    model.embedding.weight.data[3, 0] = float("nan")
    logits = fastcnn.freeze(model)(torch.tensor([[1, 3, 2], [1, 4, 2]], device=target.device))
    assert logits.isnan().all(dim=1).tolist() == [True, False]


def test_token_counts_choose_the_rows():
    model, ids = integer_model().eval(), torch.tensor([[40, 41, 7]])
    serving = fastcnn.freeze(model, 3000, token_counts=torch.bincount(ids[0], minlength=60))
    assert (serving._table.tensors[2][ids] >= 0).all()
    assert_identical(serving(ids), model(ids))


MODELS = {
    "words": lambda: (fastcnn.TextCNN(60, 8, 3), torch.randint(60, (4, 12))),
    "float64": lambda: (fastcnn.TextCNN(60, 8, 3).double(), torch.randint(60, (4, 12))),
    "vectors": lambda: (reference.TextCNN(None, 8, 3), torch.randn(4, 12, 8)),
    "characters": lambda: (
        reference.LRNCharFCN(3, layers=[(8, 3, 2)], hidden=8, length=20),
        torch.randint(70, (4, 12)),
    ),
}


@pytest.mark.parametrize("kind", MODELS)
def test_is_an_immutable_snapshot_for_any_thread(kind):
    model, inputs = MODELS[kind]()
    serving = fastcnn.freeze(model, 100_000)
    assert model.training
    expected = model.eval()(inputs).detach()
    for parameter in model.parameters():
        parameter.data.zero_()
    with pytest.raises(dataclasses.FrozenInstanceError):
        serving.tabulated_rows = 1
    copies = [serving] * 30 + [copy.deepcopy(serving), pickle.loads(pickle.dumps(serving))]
    with ThreadPoolExecutor(4) as pool:
        for logits in pool.map(lambda snapshot: snapshot(inputs), copies):
            assert not logits.requires_grad
            torch.testing.assert_close(logits, expected)


def test_a_subclass_keeps_its_own_computation():
    class Scaled(fastcnn.TextCNN):
        def classify(self, features):
            return 3 * super().classify(features)

    model, ids = integer_model(Scaled).eval(), torch.randint(60, (2, 9))
    with pytest.warns(RuntimeWarning, match="own classify"):
        assert_identical(fastcnn.freeze(model)(ids), model(ids))


@pytest.mark.filterwarnings("ignore:fastcnn is calling the layers")
@pytest.mark.parametrize(
    "change", [lambda conv: prune.l1_unstructured(conv, "weight", 0.5), spectral_norm]
)
def test_computed_weights_are_frozen_as_in_eval_and_left_alone(change):
    model, ids = fastcnn.TextCNN(60, 8, 3), torch.randint(60, (2, 9))
    change(model.convs[0])
    before = copy.deepcopy(model.state_dict())
    serving = fastcnn.freeze(model)
    assert_identical(model.state_dict(), before)
    torch.testing.assert_close(serving(ids), model.eval()(ids))


@pytest.mark.parametrize(
    ("layer", "name", "value", "message"),
    [
        ("fc", "weight", torch.ones(500, 96), "500 classes but 19 biases"),
        ("static_embedding", "weight", torch.ones(1, 7), r"\[1, 7\]"),
        ("embedding", "weight", torch.full((60, 7), 1e6), "overflow float16"),
        ("", "classify", print, "classify is replaced"),
    ],
)
def test_a_model_that_cannot_be_served_rightly_is_refused(layer, name, value, message):
    model = integer_model(two_channel=True)
    value = value if callable(value) else torch.nn.Parameter(value)
    setattr(model.get_submodule(layer), name, value)
    with pytest.raises(ValueError, match=message):
        fastcnn.freeze(model, table_dtype=torch.float16)


def test_bad_input_is_named():
    serving = fastcnn.freeze(integer_model())
    with pytest.raises(IndexError, match="id 60 "):
        serving(torch.tensor([[60]]))
    with pytest.raises(TypeError, match="float32"):
        serving(torch.ones(1, 3))
    with pytest.raises(TypeError, match="Linear"):
        fastcnn.freeze(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="int8"):
        fastcnn.freeze(integer_model(), table_dtype=torch.int8)
