"""An accelerated module is still the user's, and works with the rest of PyTorch."""

import copy
import gc
import inspect
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from types import MethodType
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.jit._script import script  # public in torch.jit before 2.16, as is trace
from torch.jit._trace import trace
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastcnn
from fastcnn.acceleration.rules import RULES
from tests.acceleration.harness import (
    SIZES,
    Operators,
    assert_same,
    fused_calls,
    outcome,
    texts,
    twins,
)
from tests.acceleration.lookalikes import Average
from tests.acceleration.zoo import ZOO, ByName, EmbeddingDropout, NormalisedBlocks, Stacked
from tests.saving import through_a_file

pytestmark = pytest.mark.filterwarnings("error:fastcnn")


def assert_fused_and_same(plain, fast, tolerance=1e-11):
    for _ in range(2):
        with fused_calls() as groups:
            assert_same(plain, fast, plain.inputs(texts()), tolerance)
    assert len(groups) == 1


def test_the_object_and_its_state_stay_the_users():
    model = ZOO["Blocks"](SIZES)
    parameters, state, text = list(model.parameters()), list(model.state_dict()), repr(model)
    signature = inspect.signature(model.forward)
    assert fastcnn.accelerate(fastcnn.accelerate(model)) is model
    assert type(model) is ZOO["Blocks"]
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert (list(model.state_dict()), repr(model)) == (state, text)
    assert inspect.signature(model.forward) == signature


def saved_whole(model):
    return through_a_file(model, weights_only=False)


class Scaled(ByName, registry=None):
    scale = 1

    def forward(self, ids):
        return self.scale * super().forward(ids)


def replicated(model):
    """As DataParallel does it, but on the CPU."""
    replica = model._replicate_for_data_parallel()
    replica._modules = copy.deepcopy(model._modules)
    return replica


def rebound(model):
    """As Hugging Face's accelerate does for mixed precision."""
    model.forward = MethodType(model.forward.__func__, model)
    return copy.deepcopy(model)


@pytest.mark.parametrize("copier", [copy.deepcopy, saved_whole, replicated, rebound])
def test_a_copy_is_fused_on_its_own_parameters(copier):
    plain, fast = twins(ByName)
    assert_fused_and_same(plain, fast)
    twin = copier(fast)
    for parameter in fast.parameters():
        parameter.data.zero_()
    assert_fused_and_same(plain, twin)


@pytest.mark.parametrize("then", [lambda model: model, copy.copy, copy.deepcopy, saved_whole])
def test_a_shallow_copy_runs_on_its_own_attributes(then):
    plain, fast = twins(Scaled)
    assert_fused_and_same(plain, fast)
    plain_twin, twin = copy.copy(plain), copy.copy(fast)
    plain_twin.scale = twin.scale = 3
    assert twin.fc is fast.fc
    assert_fused_and_same(plain_twin, then(twin))
    assert_fused_and_same(plain, fast)


def test_it_follows_new_types_and_new_parameters():
    plain, fast = twins(ByName)
    assert_fused_and_same(plain, fast)
    assert_fused_and_same(plain.float(), fast.float(), 1e-5)
    plain = ByName(SIZES)
    fast.load_state_dict(copy.deepcopy(plain.state_dict()), assign=True)
    assert_fused_and_same(plain, fast, 1e-5)


@pytest.mark.parametrize("name", ["Tutorial", "Blocks", "TwoChannels", "Pairs", "Tagger"])
def test_repeated_calls_skip_the_rules_and_keep_their_own_ids(name):
    plain, fast = (model.eval() for model in twins(ZOO[name]))
    batches, found = [plain.inputs(texts()) for _ in range(5)], []
    for inputs in batches[:2]:
        fast(*inputs)
    with mock.patch.dict(RULES, {F.conv1d: None, F.conv2d: None}):
        for model in (fast, plain):
            with fused_calls() as groups:
                loss = sum(model(*inputs).square().sum() for inputs in batches)
            found.append(torch.autograd.grad(loss, [model.embedding.weight, model.fc.weight]))
            assert len(groups) == len(batches) * plain.calls * (model is fast)
    assert_close(*found)
    for model in (plain, fast):
        model.embedding.requires_grad_(False)
    assert_same(plain, fast, batches[0])
    for model in (plain, fast):
        model.embedding.requires_grad_(True).padding_idx = 3
    assert_same(plain, fast, batches[0])


def test_a_call_holds_no_tensor_afterwards():
    _, fast = twins(ZOO["EncoderHead"])
    gc.disable()
    try:
        for _ in range(3):
            inputs = fast.inputs(texts())
            alive = [weakref.ref(fast(*inputs)), weakref.ref(inputs[0])]
            del inputs
            assert [reference() for reference in alive] == [None, None]
    finally:
        gc.enable()


def test_parts_are_fused_when_another_method_calls_them():
    plain, fast = twins(nn.ModuleDict({"net": ByName(SIZES)}))
    assert_fused_and_same(plain.net, fast.net)


@pytest.mark.parametrize("name", ["Sideways", "MultipliedMask"])
def test_autocast_on_every_backend(name, target):
    plain, fast = (model.eval() for model in twins(ZOO[name], torch.float32, target.device))
    inputs = plain.inputs(texts().to(target.device))
    exact = outcome(copy.deepcopy(plain).double(), inputs)
    errors = []
    for model in (plain, fast, fast):
        with fused_calls() as groups:
            found = outcome(model, inputs, torch.autocast(target.device, torch.bfloat16)(model))
        assert found["output"].dtype == torch.bfloat16
        assert {grad.dtype for grad in found["gradients"].values()} == {torch.float32}
        errors.append((found["output"] - exact["output"]).norm())
    assert len(groups) == 1
    assert errors[2] <= 2 * errors[0]


def test_threads_share_a_model():
    plain, fast = (model.eval() for model in twins(ByName))
    batches = [texts(3, length) for length in range(5, 45)]

    def gradients(model, ids):
        return torch.autograd.grad(model(ids).sum(), list(model.parameters()))

    with fused_calls() as groups, ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda ids: gradients(fast, ids), batches))
    assert len(groups) >= len(batches) - 4
    assert_close(found, [gradients(plain, ids) for ids in batches])


def test_large_dropout_draws_pytorchs_masks():
    sizes = type(SIZES)(dim=64)
    plain, fast = twins(EmbeddingDropout(sizes))
    assert_fused_and_same(plain, fast)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    plain, fast = twins(ByName)
    anchor, inputs = torch.zeros(1, requires_grad=True), (texts(),)

    def call(ids):
        return checkpoint(lambda ids, _: fast(ids), ids, anchor, use_reentrant=reentrant)

    with nullcontext() if reentrant else pytest.warns(RuntimeWarning, match="checkpointing"):
        for _ in range(3):
            assert_close(outcome(fast, inputs, call), outcome(plain, inputs))


class TestCompile:
    @pytest.fixture(autouse=True)
    def _fresh(self):
        torch._dynamo.reset()

    def run(self, kind, **options):
        (plain, fast), counter = twins(kind), CompileCounter()
        compiled = torch.compile(fast, backend=counter, **options)
        for _ in range(6):
            with fused_calls() as groups:
                inputs = (texts(),)
                assert_close(outcome(fast, inputs, compiled), outcome(plain, inputs))
        return len(groups), counter.op_count > 0

    def test_the_kernels_are_kept(self):
        assert self.run(ByName) == (1, False)

    def test_one_graph_is_the_model_as_written(self):
        with pytest.warns(RuntimeWarning, match="fullgraph"):
            assert self.run(ByName, fullgraph=True) == (0, True)

    def test_what_does_not_fuse_is_compiled(self):
        with pytest.warns(RuntimeWarning, match="fused nothing"):
            assert self.run(Average) == (0, True)

    @pytest.mark.parametrize("gradients", [True, False])
    @pytest.mark.parametrize("kind", [ByName, ZOO["OneSequential"]])
    def test_a_head_that_is_compiled_on_its_own(self, kind, gradients):
        """OneSequential hands it the maxima themselves, which may then be computed as written."""
        plain, fast = twins(kind)
        head = fast.fc if kind is ByName else fast[-1]
        head.forward = torch.compile(lambda x: F.linear(x, head.weight, head.bias), backend="eager")
        with torch.set_grad_enabled(gradients), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for _ in range(4):
                with fused_calls() as groups:
                    assert_same(plain, fast, (texts(),))
        assert groups or kind is not ByName

    def test_a_model_that_was_compiled_first(self):
        plain = ByName(SIZES).double()
        compiled = fastcnn.accelerate(torch.compile(copy.deepcopy(plain), backend="eager"))
        for inputs in [(texts(),)] * 2:
            with fused_calls() as groups:
                assert_close(outcome(compiled._orig_mod, inputs, compiled), outcome(plain, inputs))
        assert len(groups) == 1

    def test_a_large_rest_is_compiled_around_the_fused_part(self):
        class Deep(nn.Module):
            def __init__(self, sizes):
                super().__init__()
                self.cnn = ByName(sizes)
                self.rest = nn.Sequential(*(nn.Linear(3, 3) for _ in range(12)))

            def forward(self, ids):
                return self.rest(self.cnn(ids))

        assert self.run(Deep) == (1, True)


@pytest.mark.parametrize("strict", [False, True])
def test_export_records_the_model_as_written(strict):
    plain, fast = (model.eval() for model in twins(Stacked))
    program = torch.export.export(fast, (texts(),), strict=strict)
    assert "fastcnn" not in str([node.target for node in program.graph.nodes])
    assert_close(program.module()(ids := texts()), plain(ids))


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_tracers_record_the_model_as_written():
    plain, fast = (model.eval() for model in twins(ZOO["OneSequential"]))
    tracers = (partial(trace, example_inputs=texts()), torch.fx.symbolic_trace)
    for tracer in (*tracers, script):
        assert_close(tracer(fast)(ids := texts()), plain(ids))
    assert_fused_and_same(plain, fast)


def test_the_reference_backend_turns_it_off():
    _, fast = twins(ByName)
    with fastcnn.use_backend("reference"), torch.no_grad(), fused_calls() as groups:
        fast(texts())
    assert not groups


def test_local_response_norms_alone_are_worth_it():
    layers = (nn.Conv2d(2, 6, 3), nn.ReLU(), nn.LocalResponseNorm(4, 0.5), nn.MaxPool2d(2))
    plain, fast = twins(nn.Sequential(*layers))
    images = torch.randn(2, 2, 9, 9, dtype=torch.float64)
    for inputs in [(images,), (images.contiguous(memory_format=torch.channels_last),)] * 3:
        with Operators() as ran:
            assert_same(plain, fast, inputs)
        assert {"lrn_forward", "lrn_backward"} <= set(ran.names)


def test_fastcnns_own_models_need_no_warning():
    model = fastcnn.accelerate(fastcnn.reference.TextCNN(SIZES.tokens, 6, 3))
    assert type(model) is fastcnn.TextCNN
    with Operators() as ran:
        fastcnn.accelerate(nn.Sequential(model, nn.Softmax(1)))(texts())
    assert "conv_pool_forward" in ran.names


def test_verbose_says_once_what_is_fused_and_what_stood_in_the_way(capsys):
    _, fast = twins(NormalisedBlocks, verbose=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for training in (False, False, True, True, False):
            fast.train(training)(texts())
    assert [warning.filename for warning in caught] == [__file__]
    lines = capsys.readouterr().out.splitlines()
    assert lines[:5] == [
        "fastcnn.accelerate: NormalisedBlocks in eval mode",
        "  fused: convolution convs.0.0, convolution convs.1.0, convolution convs.2.0, "
        "lookup embedding",
        "fastcnn.accelerate: NormalisedBlocks in training mode",
        "  fused: nothing",
        "  as written: convolution convs.0.0: batch_norm takes its statistics over every window in "
        "training",
    ]
    assert len(lines) == 8


@pytest.mark.filterwarnings("ignore:.*jit.script")
def test_what_is_not_a_python_module_is_refused():
    with pytest.raises(TypeError, match="not function"):
        fastcnn.accelerate(texts)
    with pytest.raises(TypeError, match="TorchScript"):
        fastcnn.accelerate(script(nn.Conv1d(2, 2, 2)))
