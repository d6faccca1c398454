"""What only a GPU can show: full-size models, graphs, streams, devices and synchronisation."""

import copy
import os
import tempfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from filelock import FileLock

import fastcnn
from fastcnn import backends, functional, reference
from fastcnn.backends import guarded
from fastcnn.cli import main
from tests.gpu.graphs import capture
from tests.gpu.routes import ALL, FORWARD, taking
from tests.ops.harness import assert_identical, make_case

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

FULL_SIZE = {
    "titles": (128, 32, 4762, 300, (2, 3, 4), (256,) * 3),
    "articles": (32, 256, 5000, 300, (2, 3, 4), (256,) * 3),
    "narrow": (50, 75, 500, 150, (3, 4, 5), (100,) * 3),
    "one-long-text": (1, 5000, 5000, 150, (3, 4, 5), (100,) * 3),
}


def test_triton_is_the_first_choice():
    assert backends.choose("cuda", torch.float32) == backends.GUARDED
    if torch.cuda.get_device_capability() >= (8, 0):
        make_case().run(functional, "cuda")
        assert guarded._usable("triton", True) and not guarded.dropped


@pytest.mark.parametrize("precision", ["exact", "tf32", "autocast"])
@pytest.mark.parametrize("shape", FULL_SIZE)
def test_full_size_is_exact_every_time(gpu_target, shape, precision):
    """A race between warps or blocks would break this in some of the repeats."""
    torch.backends.cudnn.allow_tf32 = precision == "tf32"
    case = make_case(*FULL_SIZE[shape], padding_idx=0)
    case.ids[::2, 9:] = 0
    expected = case.run(reference, "cpu", torch.float32)
    for _ in range(5):
        with torch.autocast("cuda", torch.float16, enabled=precision == "autocast"):
            assert_identical(case.run(functional, "cuda"), expected)  # sums stay below 2,048


@pytest.mark.parametrize("route", [*FORWARD, *ALL])
def test_each_route_is_exact_at_full_size(triton_target, route):
    case = make_case(*FULL_SIZE["titles"], padding_idx=0)
    case.ids[::2, 9:] = 0
    expected = case.run(reference, "cpu", torch.float32)
    with taking(route):
        for _ in range(5):
            assert_identical(case.run(functional, "cuda"), expected)


@pytest.mark.parametrize("route", ALL)
@pytest.mark.parametrize("rows", [70, 5000])
def test_cudnn_deterministic_repeats_at_full_size(gpu_target, monkeypatch, route, rows):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    case = make_case(512, 32, rows, 300, (2, 3, 4), (256,) * 3, draw=torch.randn)
    with taking(route):
        first = case.run(functional, "cuda")
        for _ in range(5):
            assert_identical(case.run(functional, "cuda"), first)


def test_demo_checks_and_times_the_gpu(capsys):
    main(["demo"])
    report = capsys.readouterr().out.partition(torch.cuda.get_device_name())[2]
    assert "The results agree" in report


def text_cnn(**options):
    model = fastcnn.TextCNN(500, 150, 10, dropout=0, padding_idx=0, **options).cuda()
    return model, lambda: torch.randint(500, (50, 75), device="cuda")


def char_fcn():
    model = fastcnn.LRNCharFCN(4, layers=[(32, 7, 3), (32, 3, 1)], hidden=16, length=60)
    return model.eval().cuda(), lambda: torch.randint(70, (8, 60), device="cuda")


def backward(model, ids):
    logits = model(ids)
    F.cross_entropy(logits, ids[:, 0] % logits.shape[1]).backward()


@pytest.mark.parametrize("build", [text_cnn, char_fcn])
def test_training_steps_replay_from_a_cuda_graph(gpu_target, build):
    model, draw = build()
    twin, ids = copy.deepcopy(model), draw()

    def step(model):
        model.zero_grad()
        backward(model, ids)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.01 * parameter.grad

    graph, _ = capture(lambda: step(model))
    twin.load_state_dict(model.state_dict())
    for _ in range(3):
        ids.copy_(draw())
        graph.replay()
        step(twin)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("budget", [1 << 20, 1 << 30], ids=["in-part", "whole"])
def test_frozen_model_replays_from_a_cuda_graph(gpu_target, budget):
    model, draw = text_cnn()
    serving, ids = fastcnn.freeze(model, budget), draw()
    graph, logits = capture(lambda: serving(ids))
    for _ in range(3):
        ids.copy_(draw())
        graph.replay()
        torch.testing.assert_close(logits, model(ids).detach(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_model_gives_the_eager_gradients(gpu_target, mode):
    model, draw = text_cnn()
    twin = copy.deepcopy(model)
    torch.compiler.reset()
    compiled = torch.compile(model, mode=mode, fullgraph=True)
    for _ in range(4):  # Inductor's graphs are replayed from the third call
        ids = draw()
        for each in (compiled, twin):
            each.zero_grad()
            backward(each, ids)
        ours, theirs = ([p.grad for p in each.parameters()] for each in (model, twin))
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("optimizer", ["adamw", "adam", "adadelta"])
def test_classifier_trains_on_the_gpu_and_its_model_opens_on_the_cpu(optimizer, tmp_path):
    texts, labels = ["a late goal won the match", "the bank raised its rates"] * 40, [0, 1] * 40
    sizes = {"embed_dim": 16, "num_filters": 16, "epochs": 8, "batch_size": 16}
    rate = 1.0 if optimizer == "adadelta" else 0.01
    classifier = fastcnn.Classifier(
        tokenizer="english", optimizer=optimizer, learning_rate=rate, device="cuda", **sizes
    ).fit(texts, labels)
    assert classifier.fitted.network.fc.weight.is_cuda
    assert classifier.predict(texts[:2]).tolist() == [0, 1]
    assert len(classifier.explain(texts[:2])) == 2
    classifier.save(tmp_path)
    expected = fastcnn.load(tmp_path, device="cpu").predict_proba(texts[:2])
    torch.testing.assert_close(classifier.predict_proba(texts[:2]), expected, rtol=0, atol=1e-2)


@pytest.mark.parametrize("settings", [{"preset": "kim"}, {"model": "lrn-charfcn"}], ids=str)
def test_other_recipes_train_on_the_gpu(settings, tmp_path):
    texts, labels = ["a late goal won the match", "the bank raised its rates"] * 40, [0, 1] * 40
    classifier = fastcnn.Classifier(**settings, epochs=1, device="cuda").fit(texts, labels)
    assert next(classifier.fitted.network.parameters()).is_cuda
    classifier.save(tmp_path)
    expected = fastcnn.load(tmp_path).predict_proba(texts[:2])
    torch.testing.assert_close(classifier.predict_proba(texts[:2]), expected, rtol=0, atol=1e-2)


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_nothing_waits_for_the_gpu(gpu_target, small_tables_by_rows, sparse):
    model, draw = text_cnn(sparse=sparse)
    serving, ids = fastcnn.freeze(model, 1 << 20), draw()
    x = torch.randn(4, 256, 9, device="cuda", requires_grad=True)
    optimizer = fastcnn.optim.Adam(model.parameters())
    backward(model, ids)
    optimizer.step()  # the first one copies its history to the GPU
    model.zero_grad()
    torch.cuda.set_sync_debug_mode("error")
    try:
        backward(model, ids)
        if gpu_target.backend == "triton":
            fastcnn.optim.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        serving(ids)
        functional.relu_pool_lrn(x, 3, 9).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert model.embedding.weight.grad.is_sparse == sparse


def test_runs_on_the_current_stream(gpu_target):
    case = make_case().to("cuda")
    expected = case.run(reference, dtype=torch.float64)
    case.run(functional, "cuda")  # compiles
    table, case.table = case.table, torch.zeros_like(case.table)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would read the zeros
        case.table.copy_(table)
        assert_identical(case.run(functional, "cuda"), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensors_device(gpu_target):
    case, x = make_case(), torch.randn(2, 8, 5)
    assert_identical(case.run(functional, "cuda:1"), case.run(reference))
    actual = functional.local_response_norm(x.to("cuda:1"), 3, 0.5).cpu()
    torch.testing.assert_close(actual, F.local_response_norm(x, 3, 0.5))
    assert torch.cuda.current_device() == 0


@pytest.fixture
def most_of_the_memory():
    """Tests in parallel processes take turns."""
    with FileLock(Path(tempfile.gettempdir(), f"fastcnn-gpu-memory-{os.getuid()}.lock")):
        if torch.cuda.mem_get_info()[0] < 24 << 30:
            pytest.skip("needs 24 GB of free GPU memory")
        yield
        torch.cuda.empty_cache()


@pytest.mark.parametrize("operation", ["lrn", "block", "conv_pool"])
def test_input_of_more_than_2_to_the_31_elements(gpu_target, most_of_the_memory, operation):
    weight = torch.randint(-1, 2, (4, 256, 2), device="cuda").half()
    function = {
        "lrn": lambda x: functional.local_response_norm(x, 9, 0.3),
        "block": lambda x: functional.relu_pool_lrn(x.transpose(1, 2), 3, 9, 0.3),
        "conv_pool": lambda x: functional.conv_pool(x, [weight]),
    }[operation]

    def last_samples(x):
        y = function(x.requires_grad_())
        return y[-2:].detach().clone(), torch.autograd.grad(y, x, y.detach())[0][-2:].clone()

    x = torch.zeros(2**15 + 2, 256, 256, dtype=torch.float16, device="cuda")
    x[-2:].random_(-2, 3)
    assert_identical(last_samples(x.detach()), last_samples(x[-2:].clone()))
