"""embed_conv_pool and conv_pool give the reference's results on every backend."""

import random
from types import SimpleNamespace

import pytest
import torch

from fastcnn import functional, reference
from fastcnn.ops import conv_pool as ops
from tests.ops.harness import (
    assert_as_accurate,
    assert_exact,
    assert_identical,
    make_case,
    small_integers,
)

SHAPES = {
    "plain": {},
    "conv1d": {"conv1d": True},
    "float-input": {"floats": True},
    "no-bias": {"bias": False},
    "width-1": {"widths": (1,), "filters": (1,), "dim": 1},
    "many-filters": {"widths": (3, 5), "filters": (70, 33), "dim": 37},
    "many-filters-conv1d": {"widths": (3, 1), "filters": (70, 33), "dim": 37, "conv1d": True},
    "wide-embedding": {"dim": 333},
    "long": {"batch": 2, "length": 300, "rows": 200},
    "few-windows": {
        "batch": 9,
        "rows": 200,
        "widths": (8, 9),
        "filters": (32, 30),
        "padding": [0, 1],
    },
    "shorter-than-filter": {"length": 2, "widths": (2, 5)},
    "length-0": {"length": 0},
    "length-0-floats": {"length": 0, "floats": True},
    "batch-0": {"batch": 0},
    "batch-0-sparse": {"batch": 0, "sparse": True},
    "padding": {"padding": 2},
    "padding-per-width": {"padding": [0, 4]},
    "padding-same": {"padding": "same", "widths": (4, 3), "conv1d": True},
    "padding-idx": {"padding_idx": 1, "rows": 4},
    "negative-padding-idx": {"padding_idx": -1, "rows": 4},
    "sparse": {"sparse": True, "padding_idx": 0},
    "mask": {"batch": 6, "lengths": torch.tensor([0, 1, 2, 5, 9, 40])},
    "mask-and-padding": {"lengths": torch.tensor([0, 4, 9]), "padding": 1},
    "mask-floats": {"lengths": torch.tensor([1, 4, 9], dtype=torch.int32), "floats": True},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_small_integers_match_bit_for_bit(target, shape):
    assert_exact(make_case(**SHAPES[shape]), target)


def random_case(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    batch, length, rows = draw.randint(1, 6), draw.randint(0, 24), draw.choice([1, 2, 5, 60])
    layers = range(draw.randint(1, 3))
    options = {"padding": [draw.choice([0, 0, 1, 3, "same"]) for _ in layers]}
    if draw.random() < 0.5:
        options["lengths"] = torch.randint(length + 2, (batch,))
    floats, dim = draw.random() < 0.2, draw.choice([1, 3, 8, 17, 40])
    if not floats:
        options |= {"padding_idx": draw.choice([None, 0]), "sparse": draw.random() < 0.3}
        options["static_table"] = draw.choice([None, None, small_integers(rows, dim)])
    widths = [draw.randint(1, 9) for _ in layers]
    filters = [draw.choice([1, 3, 16, 21, 35]) for _ in layers]
    flags = {"conv1d": draw.random() < 0.5, "bias": draw.random() < 0.8, "floats": floats}
    case = make_case(batch, length, rows, dim, widths, filters, **flags, **options)
    for text in [] if floats else case.ids:
        start = draw.randint(0, length)
        text[start : start + draw.randint(0, length)] = draw.randrange(rows)
    return case


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes(target, seed):
    assert_exact(random_case(seed), target)


def test_many_random_shapes_on_the_cpu(cpu_target):
    for seed in range(100, 300):
        assert_exact(random_case(seed), cpu_target)


@pytest.mark.parametrize("side", ["left", "right", "middle", "whole"])
def test_runs_of_a_nonzero_pad_row(target, side):
    case = make_case(length=30, widths=(1, 2, 5), filters=(9, 9, 9), padding_idx=0)
    run = {"left": slice(20), "right": slice(4, 30), "middle": slice(3, 25), "whole": slice(30)}
    case.ids[:, run[side]] = 0
    case.table[0] = 2
    assert_exact(case, target)


def test_first_of_tied_windows_gets_the_gradient(target):
    x = torch.ones(1, 200, 2, device=target.device, requires_grad=True)
    functional.conv_pool(x, [torch.ones(1, 2, 3, device=target.device)]).sum().backward()
    assert x.grad[0, :, 0].tolist() == [1] * 3 + [0] * 197


def test_biases_on_some_widths_only(target):
    case = make_case()
    case.biases[0] = None
    assert_exact(case, target)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("floats", [False, True], ids=["ids", "floats"])
def test_error_is_at_most_twice_pytorchs(target, dtype, floats):
    case = make_case(8, 20, 50, 72, (2, 4), (40, 24), floats=floats, draw=torch.randn)
    case = case.to("cpu", dtype)
    truth = case.run(reference, dtype=torch.float64)
    theirs = case.run(reference, target.device)
    if target.tf32 and dtype == torch.float32:  # cuDNN may decline TF32, and the CPU has none
        theirs = case.in_tf32().run(reference)
    assert_as_accurate(case.run(functional, target.device), theirs, truth)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_autocast_gives_its_dtype_and_float32_gradients(target, dtype, sparse):
    case = make_case(sparse=sparse)
    expected = case.run(reference)
    with torch.autocast(target.device, dtype):
        assert case.to(target.device).forward(functional).dtype == dtype
        assert_identical(case.run(functional, target.device), expected)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize("place", ["row", "weight", "bias", "unused row"])
@pytest.mark.parametrize("dim", [6, 19])
def test_nan_and_infinity_reach_the_output(target, value, place, dim):
    case = make_case(rows=40, dim=dim)
    case.ids.clamp_(max=38)
    poisoned = {
        "row": case.table[case.ids[0, 4]],
        "weight": case.weights[1][2, 0, 1],
        "bias": case.biases[0],
        "unused row": case.table[39],
    }
    poisoned[place][3] = value
    actual = case.to(target.device).forward(functional).cpu()
    assert_identical(actual, case.forward(reference))


def test_strided_inputs_and_int32_ids(target):
    case = make_case(conv1d=True).to(target.device)
    case.grad = case.grad[:1].expand_as(case.grad)
    expected = case.run(reference, dtype=torch.float64)
    case.ids = case.ids.int().t().contiguous().t()
    case.table = case.table.repeat_interleave(2, dim=1)[:, ::2]
    case.weights = [w.permute(2, 1, 0).contiguous().permute(2, 1, 0) for w in case.weights]
    case.biases = [b.repeat_interleave(2)[::2] for b in case.biases]
    assert_identical(case.run(functional, target.device), expected)


@pytest.mark.parametrize("trained", ["table", "weights[1]", "biases[0]"])
def test_only_trained_tensors_get_a_gradient(target, trained):
    case = make_case().to(target.device)
    expected = case.run(reference)[trained]
    leaf = {"table": case.table, "weights[1]": case.weights[1], "biases[0]": case.biases[0]}[
        trained
    ]
    leaf.requires_grad_()
    features = case.forward(functional)
    with torch.no_grad():
        computed = features.grad_fn.apply(case.grad, None)
    assert sum(grad is not None for grad in computed) == (2 if trained == "biases[0]" else 1)
    features.backward(case.grad)
    assert_identical(leaf.grad.cpu().double(), expected)


def test_sparse_gradient_is_sparse(target):
    case = make_case(rows=1000, sparse=True).to(target.device)
    case.table.requires_grad_()
    case.forward(functional).sum().backward()
    assert set(case.table.grad.coalesce().indices()[0].tolist()) == set(case.ids.flatten().tolist())


def test_saves_neither_embedded_text_nor_feature_maps(target):
    case = make_case(length=50).to(target.device)
    case.table.requires_grad_()
    inputs = {tensor.data_ptr() for tensor in (case.ids, case.table, *case.weights)}
    features = case.forward(functional)
    saved = [t for t in features.grad_fn.saved_tensors if t is not None]
    assert [t.shape for t in saved if t.data_ptr() not in inputs] == [case.grad.shape]


def test_deterministic_gradients(target):
    case = make_case(16, 20, 5, 24, draw=torch.randn)
    torch.use_deterministic_algorithms(True)
    try:
        assert_identical(case.run(functional, target.device), case.run(functional, target.device))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("floats", [False, True], ids=["ids", "floats"])
def test_gradcheck(cpu_target, floats):
    case = make_case(floats=floats, draw=torch.randn, padding=1).to("cpu", torch.float64)

    def features(table, *parameters):
        case.table, case.weights, case.biases = table, parameters[:2], parameters[2:]
        return case.forward(functional)

    leaves = [tensor.requires_grad_() for tensor in (case.table, *case.weights, *case.biases)]
    assert torch.autograd.gradcheck(features, leaves)


def test_opcheck(target):
    case = make_case().to(target.device)
    inputs = (case.ids, case.table, None, case.weights, [0, 0, 1, 1])
    forward = (target.backend, case.biases, None, torch.float32, True, *inputs)
    windows = ops.forward_op(*forward)[1]
    backward = (target.backend, case.grad, windows, "dense", 0, [True] * 2, True, *inputs)
    assert set(torch.library.opcheck(ops.forward_op, forward).values()) == {"SUCCESS"}
    assert set(torch.library.opcheck(ops.backward_op, backward).values()) == {"SUCCESS"}


@pytest.mark.parametrize("floats", [False, True])
def test_second_derivatives(target, floats):
    def penalised(ops):
        case = original.to(target.device)
        leaves = [tensor.requires_grad_() for tensor in (case.table, *case.weights, *case.biases)]
        grads = torch.autograd.grad(case.forward(ops).square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(grad.abs().sum() for grad in grads), leaves)

    original = make_case(floats=floats, **{} if floats else {"padding_idx": 2})
    torch.testing.assert_close(penalised(functional), penalised(reference), rtol=2e-3, atol=0.1)


@pytest.mark.parametrize("activation", [None, "leaky_relu", torch.nn.Hardtanh(-9, 9)], ids=str)
@pytest.mark.parametrize("floats", [False, True])
def test_other_activations_equal_the_layers_in_their_written_order(target, activation, floats):
    def as_written(x, weights, biases, lengths, activation):
        act = getattr(torch.nn.functional, activation) if type(activation) is str else activation
        maps = [torch.conv1d(x.mT, w, b) for w, b in zip(weights, biases, strict=True)]
        maps = [one if act is None else act(one) for one in maps]
        last = [lengths[:, None, None] - w.shape[2] for w in weights]
        hidden = [torch.arange(m.shape[2]) > end for m, end in zip(maps, last, strict=True)]
        maps = [m.masked_fill(h, -torch.inf) for m, h in zip(maps, hidden, strict=True)]
        return torch.cat([one.max(2)[0] for one in maps], 1)

    layers = SimpleNamespace(
        conv_pool=as_written,
        embed_conv_pool=lambda ids, table, *rest, **more: as_written(table[ids], *rest, **more),
    )
    options = {"lengths": torch.tensor([9, 3, 5]), "activation": activation}
    case = make_case(floats=floats, conv1d=True, **options)
    expected = case.run(layers)
    assert (expected["features"] < 0).any()
    tolerance = {"rtol": 0, "atol": 2e-2 if target.tf32 else 1e-5}
    torch.testing.assert_close(case.run(functional, target.device), expected, **tolerance)
    torch.testing.assert_close(case.run(reference), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("activation", ["gelu", torch.nn.SiLU(), torch.abs, torch.nn.PReLU()])
def test_an_activation_that_may_decrease_is_refused(activation):
    with pytest.raises(ValueError, match="decrease"):
        make_case(activation=activation).forward(functional)


@pytest.mark.parametrize("floats", [False, True])
def test_more_leading_dimensions(floats):
    lengths = torch.randint(10, (6,))
    case = make_case(batch=6, floats=floats, lengths=lengths)
    expected = case.forward(functional).view(2, 3, -1)
    case.options["lengths"] = lengths.view(2, 3)
    source = "table" if floats else "ids"
    setattr(case, source, getattr(case, source).unflatten(0, (2, 3)))
    for package in (functional, reference):
        assert_identical(case.forward(package), expected)
