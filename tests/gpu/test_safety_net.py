"""A GPU kernel that is wrong or does not compile costs speed and one warning, never a result."""

import copy
import pickle
import warnings

import pytest
import torch
from fastcnn_kernels import routes

import fastcnn
from fastcnn import backends, functional, reference
from fastcnn.backends import guarded
from fastcnn.backends.support import gpu, self_check
from tests.conftest import GPU
from tests.gpu import emulation
from tests.gpu.routes import ALL, taking
from tests.modules.test_frozen import integer_model
from tests.ops.harness import assert_identical, make_case, small_integers

runtime = pytest.importorskip("fastcnn_kernels.runtime")
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(autouse=True)
def _default_gpu_backend(monkeypatch):
    """As a process finds it at its start, with the checks on."""
    for name in backends.GPU_BACKENDS:
        emulation.prepare(name, GPU, monkeypatch, tf32=True, checked=True)
    if GPU == "cpu":
        monkeypatch.setattr(self_check, "BATCH", 3)  # the interpreter is slow
    monkeypatch.setattr(backends, "_best", lambda *_: backends.GUARDED)
    monkeypatch.setattr(guarded, "dropped", set())
    monkeypatch.setattr(fastcnn.optim.rows, "SMALLEST_TABLE", 1)
    for remembered in (guarded._usable, backends._warn_once):
        remembered.cache_clear()
    yield
    guarded._usable.cache_clear()


def plant(monkeypatch, name, fault):
    """Make one Triton kernel add 1 to its first output, or fail as the compiler would."""
    launch = runtime.Kernel.__call__

    def faulty(kernel, programs, *arguments):
        if kernel.function.__name__ == name and fault == "error":
            raise RuntimeError("at 12:4:\n    a listing\nPassManager::run failed")
        launch(kernel, programs, *arguments)
        if kernel.function.__name__ == name:
            output = arguments[0][0] if type(arguments[0]) is tuple else arguments[0]
            output.add_(1 << 56 if name == "_multiply" else 1)  # a key's score is its high half

    monkeypatch.setattr(runtime.Kernel, "__call__", faulty)


def conv_pool(route):
    case = make_case(padding_idx=0)
    with taking(route):
        assert_identical(case.run(functional, GPU), case.run(reference))


def lrn():
    x = 4 * small_integers(2, 12, 9)
    results = []
    for ops, leaf in ((functional, x.to(GPU, copy=True)), (reference.functional, x)):
        y = ops.relu_pool_lrn(leaf.requires_grad_(), 2, 5, 0.3)
        results.append([y.cpu(), torch.autograd.grad(y.sum(), leaf)[0].cpu()])
    torch.testing.assert_close(*results)


def frozen():
    model, ids = integer_model().eval(), torch.randint(60, (3, 9))
    serving = fastcnn.freeze(copy.deepcopy(model).to(GPU), 20_000)
    assert_identical(serving(ids.to(GPU)).cpu(), model(ids))


def adam():
    tables = [torch.nn.Parameter(torch.ones(9, 4, device=GPU)) for _ in range(2)]
    grad = torch.eye(9, 4, device=GPU)
    tables[0].grad, tables[1].grad = grad.to_sparse(1), grad
    fastcnn.optim.Adam(tables[:1], lr=0.1).step()
    torch.optim.Adam(tables[1:], lr=0.1).step()
    torch.testing.assert_close(*tables)


USES = {
    "_stage": lambda: conv_pool(routes.DIRECT),
    "_multiply": lambda: conv_pool(routes.DISTINCT),
    "_pool": lambda: conv_pool(routes.DISTINCT),
    "gather_filter_grads": lambda: conv_pool(routes.SCATTER),
    "spread_winners": lambda: conv_pool(routes.BY_TOKEN),
    "unpack_filter_grads": lambda: conv_pool(routes.PROJECTED),
    "_add_rows": lambda: conv_pool(routes.BY_POSITION),
    "_forward": lrn,
    "_backward": lrn,
    "_project": frozen,
    "_adam_rows": adam,
}


@pytest.mark.parametrize("fault", ["wrong", "error"])
@pytest.mark.parametrize("kernel", USES)
def test_a_faulty_kernel_ends_in_right_results_and_one_warning(monkeypatch, kernel, fault):
    plant(monkeypatch, kernel, fault)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for use in (USES[kernel], USES[kernel], lrn):
            use()
    [message] = [str(w.message) for w in caught if w.category is RuntimeWarning]
    assert message.startswith("fastcnn is running its cuda backend (triton: ")
    assert ("differs from PyTorch's" if fault == "wrong" else "PassManager::run failed") in message


def test_sound_kernels_pass_once_and_leave_the_random_state_alone(monkeypatch):
    compared, compare = [], self_check._compare
    monkeypatch.setattr(self_check, "_compare", lambda *a: compared.append(a[0]) or compare(*a))
    uses = [
        *(lambda route=route: conv_pool(route) for route in (*ALL, routes.DISTINCT)),
        lrn,
        frozen,
        adam,
    ]
    states = []
    for _ in range(2):
        torch.manual_seed(0)
        for use in uses:
            use()
        states.append(torch.get_rng_state())
        assert len(compared) == 4 + 4 + 2 + 1 + 1  # routes forward and backward, LRN, and the rest
    assert torch.equal(*states)
    assert not guarded.dropped


KINDS = {
    "floats": {"floats": True, "conv1d": True, "padding": [3, 0]},
    "sparse": {"sparse": True, "lengths": torch.tensor([0, 4, 9]), "bias": False},
    "two-tables": {"static_table": torch.ones(11, 6)},
    "wider-than-the-sample": {"widths": (40,), "filters": (2,), "dim": 2},
    "many-features": {"widths": (1,), "filters": (300,), "dim": 2},
}


@pytest.mark.parametrize("backend", backends.GPU_BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_no_false_alarm(backend, kind, dtype):
    case = make_case(**KINDS[kind])
    with fastcnn.use_backend(backend), taking(routes.BY_POSITION):
        assert_identical(case.run(functional, GPU, dtype), case.run(reference))
    assert [len(checked) for _, checked in gpu.known.values()] == [1, 1]


def test_the_check_has_the_users_alignment(monkeypatch):
    case = make_case().to(GPU)
    case.table = case.table.new_empty(67)[1:].view(11, 6).copy_(case.table)
    seen, launch = [], runtime.Kernel.__call__

    def noting(kernel, programs, *arguments):
        if kernel.function.__name__ == "_stage":
            seen.append(arguments[4].data_ptr() % 16)
        launch(kernel, programs, *arguments)

    monkeypatch.setattr(runtime.Kernel, "__call__", noting)
    case.forward(functional)
    assert seen == [4, 4, 4]


def test_with_both_backends_faulty_pytorchs_operators_finish_the_step(monkeypatch):
    plant(monkeypatch, "gather_filter_grads", "wrong")
    monkeypatch.setattr(backends.get("cuda"), "_queue", None)
    with pytest.warns(RuntimeWarning, match="slow PyTorch reference.*triton: .*cuda: ") as caught:
        for route in ALL:
            conv_pool(route)
    assert [w.category for w in caught].count(RuntimeWarning) == 1


def test_a_compiled_model_falls_back_too(monkeypatch):
    plant(monkeypatch, "gather_filter_grads", "wrong")
    plain, ids = integer_model(dropout=0), torch.randint(60, (3, 9))
    fused = integer_model(fastcnn.TextCNN, dropout=0).to(GPU)
    fused.load_state_dict(plain.state_dict())
    torch.compiler.reset()
    with pytest.warns(RuntimeWarning, match="its cuda backend"):
        torch.compile(fused, backend="aot_eager", fullgraph=True)(ids.to(GPU)).sum().backward()
    plain(ids).sum().backward()
    assert_identical(
        [p.grad.cpu() for p in fused.parameters()], [p.grad for p in plain.parameters()]
    )


def test_a_frozen_model_is_checked_again_in_another_process(monkeypatch):
    model, ids = integer_model().eval(), torch.randint(60, (3, 9))
    saved = pickle.dumps(fastcnn.freeze(copy.deepcopy(model).to(GPU)))
    gpu.known.clear()
    plant(monkeypatch, "_classify", "wrong")
    with pytest.warns(RuntimeWarning, match="its frozen model differs"):
        assert_identical(pickle.loads(saved)(ids.to(GPU)).cpu(), model(ids))


def test_a_backend_asked_for_by_name_raises(monkeypatch):
    plant(monkeypatch, "_pool", "wrong")
    for _ in range(2):
        with fastcnn.use_backend("triton"), pytest.raises(RuntimeError, match="differs from"):
            conv_pool(routes.SCATTER)


def test_nothing_is_checked_or_trusted_while_a_graph_is_captured(monkeypatch):
    with monkeypatch.context() as capturing:
        capturing.setattr(self_check, "is_capturing", lambda tensor: True)
        capturing.setattr(self_check, "_Sample", None)
        capturing.setattr(runtime.Kernel, "__call__", None)
        with pytest.warns(RuntimeWarning, match="run the step once beforehand") as caught:
            conv_pool(routes.SCATTER)
    assert [w.category for w in caught].count(RuntimeWarning) == 1
    conv_pool(routes.SCATTER)
    assert not guarded.dropped


@pytest.mark.skipif(GPU == "cuda", reason="on a GPU, a bad id ends the process's use of it")
def test_bad_input_and_lack_of_memory_are_not_blamed_on_the_backend(monkeypatch):
    case = make_case()
    case.ids[0, 0] = 99
    with pytest.raises((IndexError, RuntimeError), match=r"99|assertion"):
        case.forward(functional)

    def no_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(runtime.Kernel, "__call__", no_memory)
    with pytest.raises(torch.OutOfMemoryError):
        make_case().forward(functional)
    assert not guarded.dropped


def test_a_library_short_of_memory_costs_only_that_call(monkeypatch):
    def no_handle(*_):
        raise RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED")

    monkeypatch.setattr("fastcnn_kernels.library.row_products", no_handle)
    with pytest.warns(RuntimeWarning, match="ALLOC_FAILED"):
        conv_pool(routes.BY_TOKEN)
    assert not guarded.dropped
