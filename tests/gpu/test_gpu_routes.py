"""Each route of the GPU backends gives the reference's results, and is chosen where it pays."""

import pytest
import torch
import torch.nn.functional as F
from fastcnn_kernels import routes

import fastcnn
from fastcnn import functional, reference
from fastcnn.backends.support import gpu, row_sums
from fastcnn.ops.char_conv import look_up
from tests.gpu.routes import ALL, taking
from tests.ops.harness import assert_as_accurate, assert_identical, make_case, small_integers
from tests.ops.test_char_conv import with_gradients
from tests.ops.test_conv_pool import random_case

each_route = pytest.mark.parametrize("route", ALL)
SHAPES = {
    "many-tiles": {"batch": 18, "length": 35, "dim": 70, "widths": (2, 1), "filters": (130, 3)},
    "options": {"conv1d": True, "padding": [3, 0], "lengths": torch.tensor([0, 4, 9])},
    "padding-idx": {"rows": 4, "padding_idx": 1, "bias": False},
    "two-tables": {"static_table": torch.arange(66.0).view(11, 6) % 3, "padding": "same"},
    "shorter-than-filter": {"length": 2, "widths": (2, 5)},
    "length-0": {"length": 0},
}


def assert_exact_on(route, case, target, dtype=None):
    """Returns the routes that were taken."""
    expected = case.run(reference, dtype=torch.float64)
    with taking(route) as taken:
        assert_identical(case.run(functional, target.device, dtype), expected)
    return taken


@each_route
@pytest.mark.parametrize("shape", SHAPES)
def test_small_integers_are_exact(triton_target, route, shape):
    taken = assert_exact_on(route, make_case(**SHAPES[shape]), triton_target)
    assert taken[-1] == route


@pytest.fixture(params=["direct", "few tokens", "many tokens"])
def forward_route(request, triton_target, monkeypatch):
    """Each way through the forward pass. On the distinct route, the kernels choose between two."""
    capacity = 1000 if request.param == "few tokens" else 0
    monkeypatch.setattr(routes.Work, "rows_worth_projecting", lambda *_: capacity)
    return routes.DIRECT if request.param == "direct" else routes.DISTINCT


@pytest.mark.parametrize("shape", SHAPES)
def test_small_integers_are_exact_forward(triton_target, forward_route, shape):
    taken = assert_exact_on(forward_route, make_case(**SHAPES[shape]), triton_target)
    assert taken[0] == forward_route


@pytest.mark.parametrize("padding", [0, 2])
def test_a_final_run_of_one_id_is_skipped_without_loss(triton_target, forward_route, padding):
    case = make_case(4, 300, padding=padding, lengths=torch.tensor([300, 200, 131, 5]))
    case.ids[0, 20:], case.ids[1], case.ids[2, 3:131] = 0, 3, 1
    assert_exact_on(forward_route, case, triton_target)


@each_route
@pytest.mark.parametrize("seed", range(20, 26))
def test_random_shapes(triton_target, route, seed):
    assert_exact_on(route, random_case(seed), triton_target)


@each_route
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_types(triton_target, route, dtype):
    case = make_case(padding_idx=0)
    assert assert_exact_on(route, case, triton_target, dtype)[-1] == route
    expected = case.run(reference)
    with taking(route), torch.autocast(triton_target.device, dtype):
        assert_identical(case.run(functional, triton_target.device), expected)


@each_route
def test_error_is_at_most_twice_that_of_tf32(triton_target, route):
    case = make_case(8, 20, 50, 72, (2, 4), (40, 24), draw=torch.randn)
    with taking(route):
        ours = case.run(functional, triton_target.device)
    truth = case.run(reference, dtype=torch.float64)
    assert_as_accurate(ours, case.in_tf32().run(reference), truth)


@each_route
def test_an_unused_row_of_nan_reaches_nothing(triton_target, route):
    case = make_case()
    case.table = torch.cat([case.table, torch.full((1, 6), float("nan"))])
    assert_exact_on(route, case, triton_target)


@each_route
def test_a_winning_row_of_infinity_reaches_the_filters_gradient(triton_target, route):
    table = torch.tensor([[1.0], [float("inf")]], device=triton_target.device)
    weight = torch.ones(1, 1, 1, device=table.device, requires_grad=True)
    with taking(route):
        ids = torch.tensor([[0, 1]], device=table.device)
        functional.embed_conv_pool(ids, table.requires_grad_(), [weight]).sum().backward()
    assert not weight.grad.isfinite().any()


@pytest.mark.parametrize("frozen", ["table", "weight"])
def test_projected_route_with_a_frozen_tensor(triton_target, frozen):
    case = make_case().to(triton_target.device)
    expected = case.run(reference)
    leaves = {"weights[1]": case.weights[1], "biases[0]": case.biases[0]}
    leaves |= {"weights[0]": case.weights[0]} if frozen == "table" else {"table": case.table}
    for leaf in leaves.values():
        leaf.requires_grad_()
    with taking(routes.PROJECTED) as taken:
        case.forward(functional).backward(case.grad)
    assert taken[-1] == routes.PROJECTED
    for name, leaf in leaves.items():
        assert_identical(leaf.grad.cpu().double(), expected[name])


@pytest.mark.parametrize("options", [{}, {"floats": True}, {"sparse": True}], ids=str)
def test_positions_past_the_scratch_memory_go_in_parts(triton_target, monkeypatch, options):
    monkeypatch.setattr(routes, "SCRATCH_BYTES", 7 * 40 * 4)  # 7 rows, so parts split the texts
    taken = assert_exact_on(routes.BY_POSITION, make_case(**options), triton_target)
    assert taken[-1] == routes.BY_POSITION


@pytest.mark.parametrize("cublas_tf32", [False, True])
def test_library_products_follow_the_convolutions_precision(triton_target, request, cublas_tf32):
    before = torch.backends.cuda.matmul.fp32_precision
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", before))
    torch.backends.cuda.matmul.fp32_precision = "tf32" if cublas_tf32 else "ieee"
    case = make_case()
    assert_exact_on(routes.PROJECTED, case, triton_target)  # the first use's check convolves too
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    with profile, taking(routes.PROJECTED):
        case.run(functional, triton_target.device)
    convolved = any("convolution" in event.name for event in profile.events())
    assert convolved != cublas_tf32


@pytest.mark.parametrize("block", [8, 16, 32])
def test_filter_gradient_of_a_small_model(triton_target, monkeypatch, block):
    monkeypatch.setattr("fastcnn_kernels.tiles.gather_filters", lambda *_: block)
    case = make_case(batch=35, length=4, filters=(20, 3))
    assert_exact_on(routes.SCATTER, case, triton_target)


def test_small_models_spread_over_all_multiprocessors(monkeypatch):
    tiles = pytest.importorskip("fastcnn_kernels.tiles")
    monkeypatch.setattr(tiles, "GATHER_PROGRAMS", 264)
    assert tiles.gather_filters([(256, 1, k, 300) for k in (2, 3, 4)], 300) == 64
    assert tiles.gather_filters([(100, 1, k, 150) for k in (3, 4, 5)], 150) == 16


@pytest.mark.parametrize(
    ("batch", "length", "tokens", "ordered", "expected"),
    [
        (2048, 32, 4762, False, (routes.DISTINCT, routes.PROJECTED)),
        (2048, 32, 4762, True, (routes.DISTINCT, routes.PROJECTED)),
        (2048, 32, 100_000, False, (routes.DISTINCT, routes.BY_POSITION)),
        (32, 256, 100_000, False, (routes.DISTINCT, routes.SCATTER)),
        (1, 32, 100_000, False, (routes.DIRECT, routes.SCATTER)),
        (32, 256, 100_000, True, (routes.DISTINCT, routes.BY_POSITION)),
        (128, 32, 4762, True, (routes.DISTINCT, routes.BY_TOKEN)),
        (10**6, 32, 100_000, False, (routes.DISTINCT, routes.BY_POSITION)),  # too large a table
    ],
)
def test_counted_work_chooses_the_route(batch, length, tokens, ordered, expected):
    work = routes.Work(dim=300, taps=2304, itemsize=4, tf32=True)
    backward = work.backward(batch, length, tokens, filters=True, inputs=True, ordered=ordered)
    chosen = routes.cheapest(work.forward(batch, length, tokens)), routes.cheapest(backward)
    assert chosen == expected


@pytest.mark.parametrize("route", [routes.ONE_HOT, routes.GATHERED])
@pytest.mark.parametrize("bias", [False, True])
def test_first_layer_of_the_character_net(gpu_target, route, bias):
    ids = torch.randint(13, (3, 40), device=gpu_target.device)
    ids[:, 20:] = 0
    shapes = [(5, 12, 3), (5,)][: 1 + bias]
    leaves = [small_integers(*shape).to(ids.device).requires_grad_() for shape in shapes]
    one_hot = F.one_hot(ids, 13)[..., 1:].float()
    expected = with_gradients(F.conv1d(one_hot.mT, *leaves).mT, leaves)
    with taking(route) as taken:
        assert_identical(with_gradients(look_up(ids, *[*leaves, None][:2]), leaves), expected)
    assert taken == [route]


def test_only_a_small_alphabet_is_convolved_one_hot(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert gpu.prefers_one_hot(69, torch.float32)
    assert not gpu.prefers_one_hot(5000, torch.float32)


@pytest.mark.parametrize("route", [None, *ALL])
def test_cudnns_deterministic_setting_gives_repeatable_gradients(gpu_target, monkeypatch, route):
    """The atomics are what could differ, so here they are seen not to be used, or to be ordered."""
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    case = make_case(40, 6, 5, 8, draw=torch.randn)
    with taking(route) as taken:
        first, second = (case.run(functional, gpu_target.device) for _ in range(2))
    assert_identical(first, second)
    torch.testing.assert_close(first, case.run(reference), rtol=1e-4, atol=1e-4)
    assert routes.SCATTER not in taken
    _, backward = (launcher for launcher, _ in gpu.known.values())
    assert not backward._into_table
    assert gpu_target.backend == "cuda" or backward._ordered


def test_repeatable_sums_of_sparse_rows_use_no_atomics(monkeypatch):
    rows, values = torch.tensor([4, 1, 4, 4]), small_integers(4, 2, 3)
    expected = row_sums.sum_repeats(rows, values, torch.empty(5, dtype=torch.int32))
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(row_sums, "_adds_atomically", lambda values: True)
    monkeypatch.setattr(torch.Tensor, "index_add_", None)
    assert_identical(
        row_sums.sum_repeats(rows, values, torch.empty(5, dtype=torch.int32)), expected
    )


@each_route
def test_training_follows_the_references_loss(triton_target, route):
    sizes = (30, 8, 3, (2, 3), 6, 0.0, 0)
    ours, theirs = fastcnn.TextCNN(*sizes).to(triton_target.device), reference.TextCNN(*sizes)
    theirs.load_state_dict(ours.state_dict())
    batches = torch.randint(30, (4, 6, 9))

    def losses(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.3)
        for ids in batches.to(model.fc.weight.device):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(ids), ids[:, 0] % 3)
            loss.backward()
            optimizer.step()
            yield loss.item()

    with taking(route) as taken:
        assert list(losses(ours)) == pytest.approx(list(losses(theirs)), rel=2e-3)
    assert taken[-1] == route


@pytest.mark.parametrize("route", [routes.ONE_HOT, routes.GATHERED])
def test_the_character_net_compiles_with_either_first_layer(triton_target, route):
    sizes = {"layers": [(8, 3, 2)], "hidden": 8, "length": 20}
    model = fastcnn.LRNCharFCN(3, **sizes).eval().to(triton_target.device)
    ids = torch.randint(70, (2, 20), device=triton_target.device)
    torch.compiler.reset()
    with taking(route) as taken:
        logits = torch.compile(model, backend="aot_eager", fullgraph=True)(ids)
    assert route in taken
    with fastcnn.use_backend("reference"):
        torch.testing.assert_close(logits, model(ids), rtol=1e-2, atol=1e-3)
