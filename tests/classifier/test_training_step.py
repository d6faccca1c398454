"""One step's parts, each against plain PyTorch: the loss, the gradients and the optimizers."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fastcnn
from fastcnn.backends import cpu
from fastcnn.networks.architecture import TABLE
from fastcnn.runtime.labels import SETS, Labels
from fastcnn.text.ragged import Ragged
from fastcnn.text.tokenizer import Tokenizer
from fastcnn.text.vocabulary import Vocabulary
from fastcnn.training.machine import Machine
from fastcnn.training.muon import Muon
from fastcnn.training.objective import Objective
from fastcnn.training.recipe import ADADELTA, WEIGHT_DECAY, Recipe
from fastcnn.training.splits import Answers
from fastcnn.training.textcnn.first_weights import first_weights
from fastcnn.training.textcnn.native import NativeTextCNN
from fastcnn.training.textcnn.on_torch import TorchTextCNN
from fastcnn.training.textcnn.row_optimizers import RowAdadelta, RowAdagrad

TOKENS, PAIRS = 150, 250
NETWORKS = pytest.mark.parametrize("kind", [NativeTextCNN, TorchTextCNN])


def row_adagrad(table, squares, grad, rate):
    squares += grad.square().mean(1, keepdim=True)
    table -= rate * grad / (squares.sqrt() + 1e-10)


def make_network(kind, classes=5, **settings):
    recipe = Recipe(**{"optimizer": "adamw", "dropout": 0.0, "embed_dim": 20, **settings})
    architecture = {
        **{"family": "textcnn", "vocab_size": TOKENS + PAIRS, "num_classes": classes},
        **{name: getattr(recipe, name) for name in ("embed_dim", "kernel_sizes", "num_filters")},
        "padding": [min(recipe.padding, width - 1) for width in recipe.kernel_sizes],
        "dropout": recipe.dropout,
    }
    pairs = np.random.default_rng(0).integers(2, TOKENS, (2, PAIRS)).T.astype(np.int32, order="C")
    vocabulary = Vocabulary(Tokenizer("whitespace"), list(map(str, range(TOKENS))), pairs)
    every_token = Ragged(np.arange(TOKENS, dtype=np.int32), np.array([TOKENS], np.int32))
    weights = first_weights(recipe, architecture, vocabulary, every_token, None)
    firsts = vocabulary.first_tokens()
    static = weights[TABLE][:TOKENS].copy() if recipe.embedding == "two-channel" else None
    network = kind(recipe, architecture, weights, static, firsts, Machine(workers=2))
    return network, recipe, architecture, firsts


@NETWORKS
@pytest.mark.parametrize(
    ("classes", "texts", "length", "settings"),
    [
        (5, 100, 12, {"kernel_sizes": (1, 2, 3), "num_filters": (70, 9, 33), "padding": 1}),
        (140, 3, 90, {"kernel_sizes": (2,), "num_filters": 24, "embed_dim": 67}),
        (2, 1, 2, {"kernel_sizes": (1, 4), "num_filters": 1, "embed_dim": 3}),
        (5, 20, 9, {"num_filters": 8, "embedding": "frozen"}),
        (5, 20, 9, {"num_filters": 8, "embedding": "two-channel"}),
    ],
)
@pytest.mark.parametrize("adversarial", [0, 0.7])
def test_steps_follow_plain_pytorch(kind, classes, texts, length, settings, adversarial):
    network, recipe, sizes, firsts = make_network(
        kind, classes, adversarial=adversarial, **settings
    )
    network.may_round = False
    shape = (recipe.embed_dim, classes, recipe.kernel_sizes, recipe.num_filters, 0.0)
    plain = fastcnn.reference.TextCNN(None, *shape, padding=sizes["padding"]).double()
    start = {name: torch.tensor(array).double() for name, array in network.parameters().items()}
    rows, squares = start.pop(TABLE), torch.zeros(len(firsts), 1, dtype=torch.float64)
    static = rows.clone() * (recipe.embedding == "two-channel")
    plain.load_state_dict(start)
    adamw = torch.optim.AdamW(plain.parameters(), weight_decay=WEIGHT_DECAY)
    random, is_pair = np.random.default_rng(1), torch.arange(len(firsts))[:, None] >= TOKENS

    def both_passes(table):
        logits, gradient = network.forward(0), random.normal(size=(texts, classes))
        expected = plain(F.embedding(torch.from_numpy(ids), table, padding_idx=0))
        np.testing.assert_allclose(logits, expected.detach(), atol=2e-4)
        network.backward(gradient.astype(np.float32))
        expected.backward(torch.from_numpy(gradient), retain_graph=True)

    for factor in (1, 0.5, 2):
        ids = random.integers(len(firsts), size=(texts, length), dtype=np.int32)
        ids[random.random(ids.shape) < 0.2] = 0
        network.read(ids)
        own = rows.clone().requires_grad_()
        table = own + own[firsts] * is_pair + static[firsts]
        table.retain_grad()
        both_passes(table)
        if adversarial:
            network.move_against(adversarial)
            both_passes(table + adversarial * table.grad / (table.grad.norm() + 1e-12))
        network.step(factor)
        adamw.param_groups[0]["lr"] = factor * recipe.learning_rate
        adamw.step()
        adamw.zero_grad()
        if recipe.embedding != "frozen":
            row_adagrad(rows, squares, own.grad, factor * recipe.embedding_learning_rate)
        for name, expected in {TABLE: rows, **plain.state_dict()}.items():
            np.testing.assert_allclose(
                network.parameters()[name], expected, atol=3e-5, err_msg=name
            )


@NETWORKS
def test_dropout_drops_its_share_anew_for_each_seed_and_stops_those_gradients(kind):
    network, *_ = make_network(kind, classes=64, kernel_sizes=(1,), num_filters=64, dropout=0.3)
    network.may_round = False
    identity = {"fc.weight": np.eye(64), "fc.bias": np.zeros(64), "convs.0.bias": np.full(64, 9)}
    network.load_parameters({name: array.astype(np.float32) for name, array in identity.items()})
    network.read(np.full((300, 1), 7, np.int32))
    whole, first, again, other = (network.forward(seed) for seed in (None, 5, 5, 123456789))
    assert whole.all() and np.array_equal(first, again)
    np.testing.assert_allclose(first, whole * (first > 0) / 0.7, rtol=1e-5)
    assert (first == 0).mean() == pytest.approx(0.3, abs=0.015)
    assert ((first == 0) & (other == 0)).mean() == pytest.approx(0.09, abs=0.01)
    assert abs((first == 0).mean(0) - 0.3).max() < 0.12

    before = network.parameters()[TABLE].copy()
    network.backward((other == 0).astype(np.float32))
    network.step(1)
    np.testing.assert_array_equal(network.parameters()[TABLE], before)


@pytest.mark.skipif(cpu.level != "avx2", reason="only here are int16 products surely faster")
@pytest.mark.parametrize("dim", [32, 128, 301])
def test_training_passes_round_to_int16_and_others_do_not(dim):
    network, *_ = make_network(NativeTextCNN, embed_dim=dim, num_filters=(150, 70, 41), padding=1)
    table, random = network.parameters()[TABLE], np.random.default_rng(0)
    table *= np.exp(random.normal(size=(len(table), 1)))
    network.read(random.integers(len(table), size=(40, 15), dtype=np.int32))
    exact, rounded = network.forward(None), network.forward(0)
    assert 1e-5 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 3e-4
    network.may_round = False
    np.testing.assert_array_equal(network.forward(0), exact)


def test_a_vector_that_int16_cannot_hold_reaches_the_logits():
    network, *_ = make_network(NativeTextCNN, embed_dim=128)
    network.parameters()[TABLE][5, 0] = np.nan
    network.read(np.arange(150, dtype=np.int32).reshape(10, 15))
    assert np.isnan(network.forward(0)).any(1).tolist() == [True] + [False] * 9


def test_the_native_network_refuses_what_does_not_fit():
    network, *_ = make_network(NativeTextCNN)
    with pytest.raises(IndexError, match="outside the table"):
        network.read(np.full((1, 5), TOKENS + PAIRS, np.int32))
    network.read(np.ones((2, 5), np.int32))
    with pytest.raises(ValueError, match="logits' shape"):
        network.backward(network.forward(0)[:1])


@pytest.mark.parametrize("is_multi", [False, True])
def test_the_loss_and_its_gradient_are_pytorchs(is_multi):
    rows = [[0, 2], [], [1], [3]] if is_multi else [[0], [2], [2], [3]]
    labels = Labels([0, 1, 2, 3], *([SETS] if is_multi else []))
    answers = Answers(labels.encode(rows), np.ones(4, np.float32))
    logits = torch.tensor([[1.0], [5], [0.1], [200]]) * torch.randn(4, 4)
    value, gradient = Objective(labels, answers, 0.2, {2: 3}).loss_for(answers, 0.25)(
        logits.numpy()
    )

    logits, weights = logits.double().requires_grad_(), torch.tensor([1.0, 1, 3, 1])
    targets = 0.05 + 0.8 * torch.tensor([[c in row for c in range(4)] for row in rows]).double()
    if is_multi:
        loss = F.binary_cross_entropy_with_logits(logits, targets, None, pos_weight=weights) * 4
    else:
        loss = (
            F.cross_entropy(logits, targets, reduction="none") * weights[answers.truth.ids]
        ).mean()
    loss.backward()
    assert value == pytest.approx(loss.item(), rel=1e-5) and gradient.dtype == np.float32
    np.testing.assert_allclose(gradient, logits.grad, atol=1e-6)


def sparse_gradients(rows, dim):
    for _ in range(40):
        yield torch.randn(rows, dim) * (torch.rand(rows, 1) < 0.3)


def test_row_adagrad_keeps_one_sum_for_each_row():
    ours = torch.randn(9, 4, requires_grad=True)
    optimizer, expected, squares = RowAdagrad(ours, 0.1), ours.detach().clone(), torch.zeros(9, 1)
    for grad in sparse_gradients(9, 4):
        ours.grad = grad.to_sparse(1)
        optimizer.step()
        row_adagrad(expected, squares, grad, 0.1)
    torch.testing.assert_close(ours.detach(), expected)


@pytest.mark.parametrize(
    ("ours", "theirs", "dim"),
    [
        (RowAdagrad, torch.optim.Adagrad, 1),  # with one column, a row's sum is its element's
        (RowAdadelta, lambda tables, rate: torch.optim.Adadelta(tables, rate, **ADADELTA), 4),
    ],
    ids=["adagrad", "adadelta"],
)
def test_row_optimizers_follow_pytorchs(ours, theirs, dim):
    sparse = torch.randn(9, dim, requires_grad=True)
    dense = sparse.detach().clone().requires_grad_()
    optimizers = ours(sparse, 1.0), theirs([dense], 1.0)
    for grad in sparse_gradients(9, dim):
        dense.grad, sparse.grad = grad, grad.to_sparse(1)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(sparse, dense)


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
@pytest.mark.parametrize(("speedup", "low", "high"), [(2, 0, 1e-6), (0, 1e-4, 0.03)])
def test_muon_is_pytorchs_with_bfloat16_units_and_near_it_without(
    shape, speedup, low, high, monkeypatch
):
    monkeypatch.setattr("fastcnn.training.muon.bfloat16_speedup", lambda level: speedup)
    ours, theirs = (torch.zeros(shape, requires_grad=True) for _ in range(2))
    settings = {"lr": 0.1, "weight_decay": 0.5, "momentum": 0.9}
    optimizers = Muon([ours], **settings), torch.optim.Muon([theirs], **settings)
    for _ in range(5):
        ours.grad = theirs.grad = torch.randn(shape)
        for optimizer in optimizers:
            optimizer.step()
    assert low <= (ours - theirs).norm() / theirs.norm() < high
