"""LRNCharFCN against its plain twin."""

import pytest
import torch

import fastcnn
from fastcnn import reference
from tests.ops.cpu_routes import routes_taken
from tests.ops.harness import assert_identical

TINY = {
    "alphabet_size": 9,
    "layers": [(12, 5, 3), (10, 4, 2), (11, 3, 1), (8, 1, 1), (9, 2, 3)],
    "hidden": 16,
    "length": 120,
    "dropout": 0.0,
    "lrn_constants": (4, 2.0, 0.75, 1.0),
}
BATCHES = {
    "no-texts": ([], 120),
    "blank": ([0, 0], 120),
    "short": ([1, 2, 7], 120),
    "mixed": ([0, 31, 120, 5, 119, 64], 120),
    "full": ([120, 120], 120),
    "narrow-tensor": ([0, 9, 20], 20),
    "over-length": ([200, 3, 130], 200),
}


def twins(dtype=torch.float64, **options):
    plain = reference.LRNCharFCN(4, **options).to(dtype)
    for name, parameter in plain.named_parameters():
        if name.endswith("bias"):  # or else the blank tail would be all zeros
            torch.nn.init.normal_(parameter, 0.1, 0.2)
    fused = fastcnn.LRNCharFCN(4, **options).to(dtype)
    fused.load_state_dict(plain.state_dict())
    return fused, plain


def texts(lengths, width, symbols=9):
    ids = torch.randint(1, symbols + 1, (len(lengths), width))
    ids[torch.rand(ids.shape) < 0.15] = 0
    ids[:, 40:60] = 0
    return ids * (torch.arange(width) < torch.tensor(lengths, dtype=torch.long)[:, None])


def results(model, ids):
    torch.manual_seed(1)
    logits = model(ids.to(model.output.weight.device))
    grads = torch.autograd.grad(logits.sin().sum(), list(model.parameters()))
    return [tensor.cpu() for tensor in (logits, *grads)]


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("skip", [True, False], ids=["live", "whole"])
def test_matches_its_twin(batch, skip):
    fused, plain = twins(**TINY)
    fused.skip_blank_tail = skip
    ids = texts(*BATCHES[batch])
    torch.testing.assert_close(results(fused, ids), results(plain, ids), rtol=1e-10, atol=1e-12)


def test_matches_its_twin_on_every_backend(target):
    fused, plain = twins(torch.float32, **TINY)
    ids = texts(*BATCHES["mixed"])
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        torch.testing.assert_close(results(fused.to(target.device), ids), results(plain, ids))


@pytest.mark.parametrize(("head", "lrn"), [("conv", True), ("dense", True), ("dense", False)])
def test_the_papers_variants_with_dropout(head, lrn):
    fused, plain = twins(head=head, lrn=lrn)
    ids = texts([300, 0, 1014], 1014, 69)
    torch.testing.assert_close(results(fused, ids), results(plain, ids), rtol=1e-9, atol=1e-11)


def in_bfloat16(model, ids, autocast):
    with torch.autocast("cpu", enabled=autocast):
        logits = model(ids)
    assert logits.dtype == torch.bfloat16
    return [logits, *torch.autograd.grad(logits.float().sum(), list(model.parameters()))]


@pytest.mark.parametrize("autocast", [False, True], ids=["stored", "autocast"])
@pytest.mark.parametrize("route", [None, "bfloat16"], ids=["no units", "units"])
def test_bfloat16_errs_at_most_twice_as_much_as_pytorch(route, autocast):
    """Hundreds of texts share the blank tail, whose gradient a sum in bfloat16 would lose."""
    fused, plain = twins(torch.float32 if autocast else torch.bfloat16, **TINY)
    ids = texts([0, 3, 9] * 200 + [30, 60, 120] * 20, 120)
    with routes_taken(route, speedup=8 if route else 0) as taken:
        ours = in_bfloat16(fused, ids, autocast)
    assert taken == ({"bfloat16", "product gradients"} if route else set())
    theirs = in_bfloat16(plain, ids, autocast)
    logits = plain.double()(ids)
    truth = [logits, *torch.autograd.grad(logits.sum(), list(plain.parameters()))]
    for own, other, exact in zip(ours, theirs, truth, strict=True):
        assert (own - exact).norm() <= 2 * (other - exact).norm()


@pytest.mark.parametrize("route", [None, "bfloat16"], ids=["float32", "units"])
def test_results_do_not_depend_on_the_thread_count(threads, route):
    fused, _ = twins(torch.float32, **TINY | {"layers": [(40, 5, 3), (70, 3, 2)], "hidden": 40})
    ids, found = texts([0, 31, 120, 77] * 20, 120), []
    for count in (1, 2, 7):
        threads(count)
        with routes_taken(route), torch.autocast("cpu", enabled=route is not None):
            found.append(results(fused, ids))
        assert_identical(found[-1], found[0])


@pytest.mark.parametrize(("large", "width", "hidden"), [(False, 256, 1024), (True, 1024, 2048)])
def test_layer_table(large, width, hidden):
    with torch.device("meta"):
        model = fastcnn.LRNCharFCN(4, large=large)
    assert [tuple(conv.weight.shape) for conv in (*model.convs, model.output)] == [
        (width, 69, 7),
        (width, width, 7),
        *[(width, width, 3)] * 4,
        (hidden, width, 34),
        (hidden, hidden, 1),
        (4, hidden, 1),
    ]


def test_hooks_are_honoured():
    fused, plain = twins(**TINY)
    for model in (fused, plain):
        model.convs[1].register_forward_hook(lambda _, __, output: -output)
    ids = texts([50], 120)
    with pytest.warns(RuntimeWarning, match="hooks"):
        torch.testing.assert_close(fused(ids), plain(ids))


def test_bad_input_is_named():
    with pytest.raises(IndexError, match="id 10 "):
        fastcnn.LRNCharFCN(4, **TINY)(torch.tensor([[1, 10]]))
    with pytest.raises(ValueError, match="120 characters, not 121"):
        fastcnn.LRNCharFCN(4, head="dense", **TINY)(texts([5], 121))
    with pytest.raises(ValueError, match=r"layers\[5\]"):
        fastcnn.LRNCharFCN(4, layers=[(8, 7, 3)] * 2 + [(8, 3, 3)] * 4)
