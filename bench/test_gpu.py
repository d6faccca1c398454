"""TextCNN, LRN and LRN-CharFCN on a GPU. `python -m bench.run_gpu` runs these.

With FASTCNN_GPU_REHEARSAL=1 and no GPU they run in miniature on the CPU, to show that they work.
"""

import copy
import os
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from fastcnn_kernels import routes

import fastcnn
from bench import peers
from bench.timing import assert_agree
from bench.workloads import REAL, character_batches
from fastcnn.backends.support import gpu
from fastcnn.ops import lrn as lrn_ops
from fastcnn.ops.char_conv import look_up
from tests.gpu import emulation
from tests.gpu.graphs import capture
from tests.gpu.routes import ALL, FORWARD, taking

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
STEPS = 8 if HAS_GPU else 1  # each on its own batch, between two waits for the GPU
PRECISIONS = {"TF32": torch.float32, "bf16": torch.bfloat16}
TOLERANCES = {"TF32": 5e-3, "bf16": 4e-2}
LRN_CONSTANTS = (9, 1e-3, 0.75, 1.0)
if not HAS_GPU:
    tiny = {"vocab_size": 50, "embed_dim": 8, "filters": 4, "batch": 2, "length": 9, "corpus": None}
    REAL = [replace(workload, **tiny) for workload in REAL[:1]]

pytestmark = pytest.mark.skipif(
    not HAS_GPU and not os.environ.get("FASTCNN_GPU_REHEARSAL"), reason="needs a GPU"
)
each_workload = pytest.mark.parametrize("workload", REAL, ids=lambda workload: workload.name)
each_precision = pytest.mark.parametrize("precision", PRECISIONS)
each_scale = pytest.mark.parametrize("scale", [1, 16] if HAS_GPU else [1], ids="x{}".format)


@pytest.fixture(autouse=True)
def _settings(monkeypatch):
    if not HAS_GPU:
        for backend in ("triton", "cuda"):
            emulation.prepare(backend, DEVICE, monkeypatch)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    torch.set_float32_matmul_precision("high")
    with fastcnn.use_backend("triton"):
        yield
    torch.set_float32_matmul_precision("highest")
    torch.cuda.empty_cache()


def compiled(module):
    """Without its own CUDA graphs, so that one compilation serves every row of its shapes."""
    options = {"mode": "max-autotune-no-cudagraphs"} if HAS_GPU else {"backend": "eager"}
    return peers.compiled(module, **options)


def repeated(function, inputs, graph):
    """A call that runs `function` on each input, eagerly or from one CUDA graph, and waits."""

    def steps():
        for item in inputs:
            function(item)

    if not HAS_GPU:
        return steps
    run = capture(steps)[0].replay if graph else steps
    run()  # so that no compilation is mistaken for the time of a call
    return lambda: (run(), torch.cuda.synchronize())


@pytest.fixture(params=["eager", "graphs"] if HAS_GPU else ["eager"])
def race(request, compare):
    """Time `ours` against `others`, functions of one input, and report the time for one call."""

    def run(work, workload, ours, others, inputs, target=None):
        graph = request.param == "graphs"
        calls = {name: repeated(other, inputs, graph) for name, other in others.items()}
        row = compare(
            f"GPU {work}, {'CUDA graphs' if graph else 'eager'}",
            workload,
            repeated(ours, inputs, graph),
            calls,
            target=target,
            rounds=3 if HAS_GPU else 1,
            turn=0.01,
        )
        if row:
            row["fastcnn"] /= len(inputs)
            row["peers"] = {name: time / len(inputs) for name, time in row["peers"].items()}
        return row

    return run


def on_device(batches, count=STEPS):
    return [(ids.to(DEVICE), labels.to(DEVICE)) for ids, labels in batches[:count]]


@cache
def _model_and_batches(workload, scale):
    return workload.model().to(DEVICE), on_device(workload.batches(workload.batch * scale))


def text_cnn(workload, scale):
    model, batches = _model_and_batches(workload, scale)
    return copy.deepcopy(model), batches


def label(name, scale, precision):
    return f"{name} x{scale} {precision}"


def autocast(precision):
    if precision == "TF32":
        return nullcontext()
    return torch.autocast(DEVICE, PRECISIONS[precision], cache_enabled=False)


def training(model, precision, backend="triton"):
    def run(batch):
        model.zero_grad()
        with fastcnn.use_backend(backend), autocast(precision):
            loss = F.cross_entropy(model(batch[0]), batch[1])
        loss.backward()

    return run


def agreeing_trainers(model, forms, ids, precision, backend="triton"):
    """A step for the model and one for each of its other forms, whose outputs are checked first."""
    with torch.no_grad(), fastcnn.use_backend(backend), autocast(precision):
        eager = {name: form.eval() for name, form in forms.items() if name != "torch.compile"}
        assert_agree(model.eval(), eager, ids, TOLERANCES[precision])
    others = {name: training(form.train(), precision) for name, form in forms.items()}
    return training(model.train(), precision, backend), others


def eager_forms(model, scale):
    forms = peers.eager_forms(model)
    if scale > 1:
        del forms[peers.TUTORIAL]  # cuDNN's search over its one-channel image would take too long
    return forms


def all_forms(model, scale):
    return {**eager_forms(model, scale), "torch.compile": compiled(peers.ChannelsLast(model))}


# The quickest rows come first, and last the one whose peer takes longest to compile.


@pytest.mark.parametrize("race", ["graphs"], indirect=True)  # the kernel's time, not Python's
@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("layout", ["channels-first", "channels-last"])
@each_scale
@each_precision
def test_lrn(race, precision, scale, layout, backward):
    """Against a copy of as many bytes as the kernel must read and write."""
    batch, channels, length = (128 * scale, 256, 336) if HAS_GPU else (scale, 8, 4)
    last = layout == "channels-last"
    shape = (batch, length, channels) if last else (batch, channels, length)
    options, dtype = (last, 0, *LRN_CONSTANTS), PRECISIONS[precision]
    # Input, upstream gradient and a third for the copy: together they are far larger than L2.
    inputs = [
        30 * torch.randn(3, *shape, device=DEVICE, dtype=dtype) for _ in range(STEPS // 2 + 1)
    ]

    def ours(tensors):
        if backward:
            return lrn_ops.backward_op("triton", tensors[1], tensors[0], *options)
        return lrn_ops.forward_op("triton", tensors[0], *options)

    def plain(tensors):
        x = tensors[0].float().requires_grad_()
        y = F.local_response_norm(x.transpose(1, 2) if last else x, *LRN_CONSTANTS)
        y = y.transpose(1, 2) if last else y
        return torch.autograd.grad(y, x, tensors[1].float())[0] if backward else y

    assert_agree(ours, {"PyTorch": plain}, inputs[0][:, :2], 1e-2 if precision == "bf16" else 1e-5)
    copied = inputs[0][0].numel() * (3 if backward else 2) // 2
    row = race(
        f"LRN {'backward' if backward else 'forward'}",
        label(layout, scale, precision.replace("TF32", "float32")),
        ours,
        {"device copy": lambda tensors: tensors.flatten()[:copied].clone()},
        inputs,
        target=0.8,
    )
    if row:
        row["notes"] = f"{2 * copied * dtype.itemsize / row['fastcnn'] / 1e9:,.0f} GB/s"


def by_route(race, work, name, step, inputs, choices):
    """Time the route that counting chooses against each other one. Under 1x, it chose wrongly."""

    def on(*route):
        def run(batch):
            with taking(*route) as taken:
                step(batch)
            return taken

        return run

    chosen = on()(inputs[0])
    taken = {route: on(route)(inputs[0]) for route in choices}
    others = {route: on(route) for route in choices if route in taken[route] != chosen}
    if not others:
        pytest.skip("there is only one route")
    if row := race(work, name, on(), others, inputs):
        row["notes"] = f"chose {', then '.join(dict.fromkeys(chosen))}"


@each_scale
@each_precision
@each_workload
@torch.no_grad()
def test_forward_routes(race, workload, precision, scale):
    model, batches = text_cnn(workload, scale)
    model, texts = model.eval().to(PRECISIONS[precision]), [ids for ids, _ in batches]
    name = label(workload.name, scale, precision)
    by_route(race, "forward routes", name, model, texts, FORWARD)


@pytest.mark.parametrize("deterministic", [False, True], ids=["", "deterministic"])
@each_scale
@each_precision
@each_workload
def test_backward_routes(race, workload, precision, scale, deterministic, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", deterministic)
    model, batches = text_cnn(workload, scale)
    name = label(workload.name, scale, precision) + ", deterministic" * deterministic
    by_route(race, "backward routes", name, training(model, precision), batches, ALL)


@pytest.mark.parametrize("symbols", [69, 1000])
@each_precision
def test_first_layer_routes(race, precision, symbols):
    filters, batches = 256 if HAS_GPU else 4, character_batches(False, 128 if HAS_GPU else 1)
    weight = torch.randn(filters, symbols, 7, device=DEVICE, requires_grad=True)

    def step(batch):
        with autocast(precision):
            torch.autograd.grad(look_up(batch[0], weight, None).sum(), weight)

    name, choices = f"{symbols} symbols {precision}", (routes.ONE_HOT, routes.GATHERED)
    by_route(race, "LRN-CharFCN first layer", name, step, on_device(batches), choices)


def compiled_with(step, setting, value):
    """`step` on kernels of its own, made while a setting of `tiles` has this value."""
    kernels = {}

    def run(batch):
        with patch(f"fastcnn_kernels.tiles.{setting}", value), patch.object(gpu, "known", kernels):
            step(batch)

    return run


@pytest.mark.parametrize("race", ["graphs"], indirect=True)
@each_scale
@each_workload
def test_filter_gradient_tiles(race, workload, scale):
    model, batches = text_cnn(workload, scale)
    step = training(model, "TF32")
    others = {
        f"{count} filters": compiled_with(step, "gather_filters", lambda *_, count=count: count)
        for count in (64, 32, 16, 8)
    }
    race("filter gradient's tiles", label(workload.name, scale, "TF32"), step, others, batches)


@each_scale
@each_precision
@each_workload
def test_forward_backward(race, workload, precision, scale):
    model, batches = text_cnn(workload, scale)
    steps = agreeing_trainers(model, all_forms(model, scale), batches[0][0], precision)
    race("forward + backward", label(workload.name, scale, precision), *steps, batches, target=4)


@pytest.mark.parametrize("frozen", [False, True], ids=["forward", "frozen"])
@each_scale
@each_precision
@each_workload
@torch.no_grad()
def test_inference(race, workload, precision, scale, frozen):
    model, batches = text_cnn(workload, scale)
    model, texts = model.eval().to(PRECISIONS[precision]), [ids for ids, _ in batches]
    ours = fastcnn.freeze(model, table_dtype=PRECISIONS[precision]) if frozen else model
    forms = all_forms(model, scale)
    assert_agree(ours, forms, texts[0], TOLERANCES[precision])
    work, target = ("frozen", 5) if frozen else ("forward", 2)
    race(work, label(workload.name, scale, precision), ours, forms, texts, target)


@each_scale
@each_precision
@each_workload
def test_cuda_fallback(race, workload, precision, scale):
    model, batches = text_cnn(workload, scale)
    steps = agreeing_trainers(model, eager_forms(model, scale), batches[0][0], precision, "cuda")
    name = label(workload.name, scale, precision)
    race("CUDA C++ forward + backward", name, *steps, batches, target=1)


@each_scale
@each_precision
def test_charfcn(race, precision, scale, request):
    torch.manual_seed(0)
    sizes = {} if HAS_GPU else {"layers": [(8, 3, 2)], "hidden": 8, "length": 20}
    model = fastcnn.LRNCharFCN(4, **sizes).to(DEVICE)
    plain = fastcnn.reference.LRNCharFCN(4, **sizes).to(DEVICE)
    plain.load_state_dict(model.state_dict())
    model.skip_blank_tail = request.node.callspec.params["race"] != "graphs"
    batches = character_batches(False, (128 if HAS_GPU else 1) * scale)
    batches = on_device(batches, min(STEPS, 4 if scale == 1 else 1))
    batches = [(ids[:, : sizes.get("length")], labels) for ids, labels in batches]
    forms = {peers.TUTORIAL: plain, "torch.compile": compiled(plain)}
    steps = agreeing_trainers(model, forms, batches[0][0][:16], precision)
    name = label("AG News", scale, precision)
    race("LRN-CharFCN forward + backward", name, *steps, batches, target=3)
