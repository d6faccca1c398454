"""The models under PyTorch's compiler, autocast, checkpointing, exporters and data parallelism."""

import copy
import pickle
import sys
from datetime import timedelta

import onnx
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastcnn
from fastcnn import reference
from tests.acceleration import zoo

pytestmark = pytest.mark.filterwarnings("error:fastcnn")  # no quiet retreat to the reference

SYMBOLS, CLASSES = 30, 3
CHAR_OPTIONS = {
    "layers": [(12, 5, 3), (8, 3, 2)],
    "hidden": 16,
    "length": 40,
    "lrn_constants": (5, 2.0, 0.75, 1.0),  # strong enough for a missing LRN to show
}
# Batch and length: the first is traced. The rest are shorter than a filter or a head, and longer.
SHAPES = [(4, 45), (2, 61), (7, 50), (3, 17), (5, 2), (1, 40)]


def build(name, package=fastcnn, dropout=0.0, **options):
    """The same weights for the same name, from fastcnn or from its reference."""
    torch.manual_seed(1)
    if name == "own":
        model = zoo.PadsShortTexts(zoo.Sizes(tokens=SYMBOLS, classes=CLASSES)).eval()
        return model if package is reference else fastcnn.accelerate(model)
    if name == "textcnn":
        return package.TextCNN(SYMBOLS, 12, CLASSES, (2, 3, 4), 7, dropout, 0, **options)
    model = package.LRNCharFCN(CLASSES, SYMBOLS - 1, dropout=dropout, **CHAR_OPTIONS, **options)
    for key, param in model.named_parameters():
        nn.init.normal_(param, *((0.1, 0.2) if key.endswith("bias") else (0, 0.3)))
    return model


def texts(batch, length):
    lengths = torch.randint(length // 2, length + 1, (batch, 1))
    return torch.randint(1, SYMBOLS, (batch, length)) * (torch.arange(length) < lengths)


def results(model, inputs, call=None):
    """The logits and every gradient, in dense form."""
    model.zero_grad()
    logits = (model if call is None else call)(inputs)
    F.cross_entropy(logits.float(), torch.arange(len(logits)) % CLASSES).backward()
    return {
        "logits": logits.detach(),
        **{k: p.grad.to_dense() for k, p in model.named_parameters()},
    }


@pytest.fixture(params=["textcnn", "charfcn"])
def name(request):
    return request.param


@pytest.fixture
def fresh_compiler():
    torch._dynamo.reset()


@pytest.mark.usefixtures("fresh_compiler")
class TestCompile:
    @pytest.mark.parametrize(
        ("name", "shapes"),
        [
            ("textcnn", [(4, 45), (2, 61), (7, 50), (3, 2)]),
            ("charfcn", [(4, 30), (2, 40), (7, 17), (3, 2)]),
            ("charfcn", [(4, 55), (2, 61), (7, 100)]),
        ],
        ids=["textcnn", "charfcn", "charfcn-over-length"],
    )
    def test_one_graph_serves_every_batch_and_length(self, name, shapes):
        model, plain = build(name), build(name, reference)
        recorder = CompileCounterWithBackend("inductor")
        compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=recorder)
        with torch._dynamo.config.patch(error_on_recompile=True):
            for shape in shapes:
                ids = texts(*shape)
                assert_close(results(model, ids, compiled), results(plain, ids))
        graph = recorder.graphs[0].print_readable(print_output=False)
        assert ("conv_pool_forward" if name == "textcnn" else "lrn_forward") in graph

    def test_inference_with_a_mask(self):
        model, plain = (build("textcnn", p, mask_padding=True).eval() for p in (fastcnn, reference))
        compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
        with torch.no_grad():
            for shape in SHAPES[:2]:
                ids = texts(*shape)
                inputs = (ids, (ids != 0).sum(1))
                assert_close(compiled(inputs), plain(inputs))

    def test_sparse_gradients_break_the_graph_but_stay_right(self):
        model, plain = build("textcnn", sparse=True), build("textcnn", reference)
        compiled = torch.compile(model, dynamic=True, backend="aot_eager")
        for shape in SHAPES[:2]:
            ids = texts(*shape)
            assert_close(results(model, ids, compiled), results(plain, ids))
            assert model.embedding.weight.grad.is_sparse

    def test_a_whole_step_with_the_optimizer(self, small_tables_by_rows):
        def train(model, kind, wrap):
            optimizer = kind(model.parameters(), lr=1e-2)

            @wrap
            def step(ids):
                optimizer.zero_grad()
                model(ids).square().mean().backward()
                optimizer.step()

            for ids in batches:
                step(ids)
            return model.state_dict()

        batches = [texts(4, 9) for _ in range(3)]
        compiler = torch.compile(backend="aot_eager")
        ours = train(build("textcnn", sparse=True), fastcnn.optim.Adam, compiler)
        assert_close(ours, train(build("textcnn", reference), torch.optim.Adam, lambda f: f))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_is_as_accurate_as_pytorchs(name, dtype):
    ids = texts(64, 45)
    exact = results(build(name, reference).double(), ids)
    errors = []
    for package in (fastcnn, reference):
        model = build(name, package)
        found = results(model, ids, torch.autocast("cpu", dtype)(model.forward))
        assert found["logits"].dtype == dtype
        assert all(param.grad.dtype == torch.float32 for param in model.parameters())
        errors.append(sum((found[k] - exact[k]).norm() / exact[k].norm() for k in exact))
    assert errors[0] <= 2 * errors[1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_with_dropout(name, reentrant):
    model, ids = build(name, dropout=0.5), texts(6, 45)
    anchor = torch.zeros(1, requires_grad=True)  # the reentrant form needs such an input

    def checkpointed(ids):
        return checkpoint(lambda ids, _: model(ids), ids, anchor, use_reentrant=reentrant)

    found = []
    for call in (model, checkpointed):
        torch.manual_seed(2)
        found.append(results(model, ids, call))
    assert_close(*found, rtol=0, atol=0)


# As for any convolution, a range must not span both one window and several.
@pytest.mark.parametrize(
    ("name", "shortest", "longest", "strict"),
    [
        ("textcnn", 5, 9999, False),
        ("textcnn", 5, 9999, True),
        ("charfcn", 2, 40, False),
        ("charfcn", 46, 9999, True),
    ],
)
def test_export_needs_no_fastcnn(name, shortest, longest, strict):
    model, example = build(name, dropout=0.5).eval(), texts(4, shortest + 9)
    shapes = ({0: Dim("batch"), 1: Dim("length", min=shortest, max=longest)},)
    program = torch.export.export(model, (example,), dynamic_shapes=shapes, strict=strict)
    calls = [str(node.target) for node in program.graph.nodes if node.op == "call_function"]
    assert "aten.conv1d.default" in calls or "aten.conv2d.default" in calls
    assert not [call for call in calls if "fastcnn" in call]
    for shape in [(1, shortest), (7, shortest + 3), (2, min(longest, 90))]:
        ids = texts(*shape)
        assert_close(program.module()(ids), model(ids))


def test_local_response_norm_survives_fx_tracing():
    x = torch.randn(2, 7, 5, requires_grad=True)
    traced, plain = (
        torch.fx.symbolic_trace(nn.Sequential(nn.ReLU(), package.LocalResponseNorm(3, 0.5)))
        for package in (fastcnn, nn)
    )
    assert fastcnn.functional.local_response_norm in [node.target for node in traced.graph.nodes]
    for module in (traced, copy.deepcopy(traced), pickle.loads(pickle.dumps(traced))):
        assert_close(module(x), plain(x))
        assert_close(*(torch.autograd.grad(one(x).sum(), x) for one in (module, plain)))


def test_local_response_norm_has_second_derivatives():
    x = torch.randn(2, 5, 6, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(fastcnn.LocalResponseNorm(4, 0.5), x)
    assert torch.autograd.gradgradcheck(lambda x: fastcnn.functional.relu_pool_lrn(x, 2, 3, 0.5), x)


DYNAMIC = ({0: Dim("batch"), 1: Dim("length")},)


def check_in_onnx_runtime(model, path, make_inputs):
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    onnxruntime = pytest.importorskip("onnxruntime")
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for shape in SHAPES:
        inputs = make_inputs(texts(*shape))
        tensors = inputs if isinstance(inputs, tuple) else (inputs,)
        feed = {s.name: t.numpy() for s, t in zip(session.get_inputs(), tensors, strict=True)}
        assert_close(torch.from_numpy(session.run(None, feed)[0]), model(inputs))


@pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])
def test_onnx(name, dynamo, tmp_path):
    model, path = build(name, dropout=0.5).eval(), str(tmp_path / "model.onnx")
    axes = {"input_names": ["ids"], "dynamic_axes": {"ids": {0: "batch", 1: "length"}}}
    shapes = {"dynamic_shapes": DYNAMIC} if dynamo else axes
    torch.onnx.export(model, (texts(*SHAPES[0]),), path, dynamo=dynamo, verbose=False, **shapes)
    check_in_onnx_runtime(model, path, lambda ids: ids)


def test_onnx_with_a_mask_padding_and_two_channels(tmp_path):
    def with_lengths(ids):
        return ids, (ids != 0).sum(1)

    model = build("textcnn", mask_padding=True, padding=1, two_channel=True).eval()
    path, shapes = str(tmp_path / "model.onnx"), ((DYNAMIC[0], {0: Dim.DYNAMIC}),)
    example = with_lengths(texts(*SHAPES[0]))
    torch.onnx.export(model, (example,), path, dynamic_shapes=shapes, verbose=False)
    check_in_onnx_runtime(model, path, with_lengths)


PARALLEL_CASES = [("textcnn", {}), ("textcnn", {"sparse": True}), ("charfcn", {}), ("own", {})]


def train_on_a_share(model, batches, rank=0, ranks=1):
    optimizer = fastcnn.optim.Adam(model.parameters(), eps=1e-6)
    for ids in batches:
        optimizer.zero_grad()
        labels = torch.arange(len(ids)) % CLASSES
        F.cross_entropy(model(ids[rank::ranks]), labels[rank::ranks]).backward()
        fastcnn.optim.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def parallel_worker(rank, folder, batches):
    torch.set_num_threads(1)
    fastcnn.optim.rows.SMALLEST_TABLE = 1
    rendezvous = (folder / "rendezvous").as_uri()
    dist.init_process_group("gloo", rendezvous, timedelta(minutes=5), world_size=2, rank=rank)
    models = [build(name, **options) for name, options in PARALLEL_CASES]
    for model in models:
        train_on_a_share(nn.parallel.DistributedDataParallel(model), batches, rank, 2)
    torch.save([model.state_dict() for model in models], folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_two_processes_give_one_processs_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    batches = [texts(6, length) for length in (45, 8, 30, 3, 45, 20)]
    torch.multiprocessing.spawn(parallel_worker, (tmp_path, batches), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_close(first, second, rtol=0, atol=0)
    for (name, options), found in zip(PARALLEL_CASES, first, strict=True):
        model = build(name, reference if name == "own" else fastcnn, **options)
        before = copy.deepcopy(model.state_dict())
        train_on_a_share(model, batches)
        assert_close(found, model.state_dict(), rtol=0, atol=1e-6)
        assert all((found[key] - before[key]).abs().max() > 1e-3 for key in found)
