"""fastcnn.optim against torch.optim.Adam on the same gradients in dense form."""

import copy
import math
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import fastcnn
from fastcnn.optim import Adam, clip_grad_norm_
from tests.saving import through_a_file

pytestmark = pytest.mark.usefixtures("small_tables_by_rows")

PERIODS = torch.tensor([1, 2, 3, 4, 7, 20, 60, 110, 150, 300, 700, 10**9])


def sparse(rows, values, shape):
    rows = torch.as_tensor(rows, dtype=torch.int64, device=values.device)
    return torch.sparse_coo_tensor(rows[None], values, shape, check_invariants=True)


class Twins:
    """One table trained twice. Row r gets a gradient every PERIODS[r % 12] steps."""

    def __init__(self, shape=(72, 19), device="cpu", scale=1.0, dtype=torch.float32, **options):
        self.theirs = nn.Parameter(torch.randn(shape, dtype=dtype) * scale)
        self.ours = nn.Parameter(self.theirs.detach().to(device, copy=True))
        self.optimizers = [Adam([self.ours], **options), torch.optim.Adam([self.theirs], **options)]
        self.periods = PERIODS[torch.arange(shape[0]) % len(PERIODS)]
        # A steady direction lets errors add up. The sizes lie on both sides of eps.
        self.drift = torch.randn(shape, dtype=dtype)
        self.sizes = torch.logspace(-8, 1, shape[0], dtype=dtype).view(-1, *[1] * (len(shape) - 1))
        self.schedulers, self.steps = [], 0

    def gradient(self):
        self.steps += 1
        rows = ((self.steps + 5) % self.periods == 0).nonzero()[:, 0]
        rows = torch.cat([rows, rows[::3], rows[::6]])
        rows = rows[torch.randperm(len(rows))]
        values = self.drift[rows] + torch.randn_like(self.drift[rows]) / 4
        return sparse(rows, values * self.sizes[rows], self.theirs.shape)

    def step(self, grad):
        self.ours.grad, self.theirs.grad = grad.to(self.ours.device), grad.to_dense()
        for stepper in self.optimizers + self.schedulers:
            stepper.step()

    def run(self, steps, tolerance=1e-5):
        for _ in range(steps):
            self.step(self.gradient())
            assert (self.ours.cpu() - self.theirs).abs().max() <= tolerance, self.steps

    def schedule(self, make):
        self.schedulers = [make(optimizer) for optimizer in self.optimizers]


def warm_up_then_waves(optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda n: min(n / 50, 1) * (1 + math.cos(n / 40)) / 2)


@pytest.fixture
def on_reference():
    with fastcnn.use_backend("reference"):
        yield


def long_run_with_a_resume(device, steps, shape=(72, 19)):
    twins = Twins(shape, device)
    twins.schedule(warm_up_then_waves)
    twins.run(steps // 2)
    saved = through_a_file(
        [twins.optimizers[0].state_dict(), twins.schedulers[0].state_dict()], weights_only=True
    )
    twins.optimizers[0] = Adam([twins.ours])
    twins.schedulers[0] = warm_up_then_waves(twins.optimizers[0])
    twins.optimizers[0].load_state_dict(saved[0])
    twins.schedulers[0].load_state_dict(saved[1])
    twins.run(steps // 2)


def test_follows_adam_with_a_schedule_and_a_resume(target):
    interpreted = target.backend == "triton" and target.device == "cpu"
    long_run_with_a_resume(target.device, *((240, (8, 19)) if interpreted else (1500,)))


def test_plain_operators_follow_adam(on_reference):
    long_run_with_a_resume("cpu", 1200)


@pytest.mark.parametrize("shape", [(1, 1), (40,), (33, 16), (70, 150), (13, 3, 5), (20, 700)])
def test_any_shape(target, shape):
    twins = Twins(shape, target.device)
    twins.run(4, tolerance=5e-7)
    twins.step(sparse([], torch.zeros(0, *shape[1:]), shape))
    twins.run(2, tolerance=5e-7)


def test_many_rows_on_several_threads(cpu_target):
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        Twins((5000, 40)).run(12, tolerance=1e-6)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(
    "options",
    [
        {"betas": (0.0, 0.999)},
        {"betas": (0.0, 0.0)},
        {"betas": (0.5, 0.9)},
        {"betas": (0.99, 0.999)},
        {"betas": (0.999, 0.9999)},
        {"betas": (0.9, 0.8), "lr": 1e-5},  # an idle row speeds up until eps stops it
        {"betas": (torch.tensor(0.8), torch.tensor(0.99)), "lr": torch.tensor(1e-3)},
        {"eps": 1e-3, "maximize": True},
        {"lr": 3e-3},
    ],
    ids=str,
)
def test_any_betas_and_options(options):
    Twins(**options).run(1000)


def test_error_shrinks_with_small_weights():
    Twins(scale=0.01, lr=1e-5).run(1000, tolerance=1e-7)


def test_a_schedule_that_changes_beta1():
    twins = Twins()
    twins.schedule(lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=1001))
    twins.run(1000)


def test_a_rise_in_the_rate_wakes_rows_that_had_stopped(target):
    twins = Twins((12, 8), target.device, lr=0.0)
    twins.run(20, tolerance=0)
    for optimizer in twins.optimizers:
        optimizer.param_groups[0]["lr"] = 1e-2
    twins.run(5, tolerance=1e-6)


def test_rows_at_rest_are_not_visited(target):
    """A visit would spread the NaN planted in the moments."""
    table = nn.Parameter(torch.randn(100, 8, device=target.device))
    optimizer = Adam([table], betas=(0.5, 0.999))
    for step in range(24):
        if step == 20:
            optimizer.state[table]["exp_avg"][1:] = math.nan
        rows = [0, 50] if step == 0 else [0]
        table.grad = sparse(rows, torch.ones_like(table[rows]), table.shape)
        optimizer.step()
    assert table.isfinite().all()


def test_nan_and_infinity_reach_only_their_own_weights(target):
    twins = Twins((12, 20), target.device)
    values = torch.ones(2, 20)
    values[0, 3], values[1, 18] = math.nan, math.inf
    twins.step(sparse([10, 11], values, (12, 20)))
    for _ in range(3):
        twins.step(twins.gradient())
    torch.testing.assert_close(twins.ours.cpu(), twins.theirs, equal_nan=True, atol=1e-6, rtol=0)
    assert twins.ours.isnan().sum() == 2


@pytest.mark.parametrize(
    "options",
    [
        {"weight_decay": 0.1},
        {"weight_decay": 0.1, "decoupled_weight_decay": True},
        {"amsgrad": True},
        {"amsgrad": True, "fused": False},
        {"dtype": torch.float64},
        {"dtype": torch.complex64},
    ],
    ids=str,
)
def test_options_that_need_the_whole_table(options):
    Twins(**options).run(30, tolerance=2e-6)


def test_a_transposed_table():
    twins = Twins()
    twins.ours.data = twins.ours.data.t().contiguous().t()
    twins.run(30, tolerance=2e-6)


def test_switching_between_sparse_dense_missing_and_backends():
    twins = Twins()
    for backend in ("auto", "reference", "auto"):
        with fastcnn.use_backend(backend):
            twins.run(15)
    twins.step(twins.gradient().to_dense())
    twins.run(15)
    twins.step(twins.gradient().to_dense().to_sparse())  # sparse in both dimensions
    twins.optimizers[0].zero_grad()
    twins.optimizers[0].step()
    twins.run(150)


def test_state_dicts_load_to_and_from_torch():
    twins = Twins()
    twins.run(400)
    ours, theirs = (
        through_a_file(optimizer.state_dict(), weights_only=True) for optimizer in twins.optimizers
    )
    assert ours["param_groups"] == theirs["param_groups"]
    assert ours["state"][0].keys() == theirs["state"][0].keys()
    for name, expected in theirs["state"][0].items():
        floor = 1e-6 * twins.sizes if name == "exp_avg" else 0
        assert ((ours["state"][0][name] - expected).abs() <= 1e-5 * expected.abs() + floor).all()
    twins.optimizers[0].load_state_dict(theirs)
    twins.optimizers[1].load_state_dict(ours)
    twins.run(400)


@pytest.mark.parametrize("dense", [False, True])
def test_a_state_of_another_shape_is_refused(dense):
    small, large = Twins((12, 4)), Twins((24, 4))
    small.run(1)
    large.optimizers[0].load_state_dict(small.optimizers[0].state_dict())
    with pytest.raises(ValueError, match=r"\[12, 4\].*\[24, 4\]"):
        large.step(large.gradient().to_dense() if dense else large.gradient())


def test_a_table_may_grow_if_its_moments_do():
    twins = Twins((12, 4))
    twins.run(30)
    for param in (twins.ours, twins.theirs):
        param.data = torch.cat([param.data, torch.ones(50, 4)])
    grad = sparse([0, 61], torch.ones(2, 4), (62, 4))
    with pytest.raises(ValueError, match=r"\[12, 4\].*\[62, 4\]"):
        twins.step(grad)
    for optimizer in twins.optimizers:
        (state,) = optimizer.state.values()
        for name in ("exp_avg", "exp_avg_sq"):
            state[name] = torch.cat([state[name], torch.zeros(50, 4)])
    for _ in range(5):
        twins.step(grad)
    torch.testing.assert_close(twins.ours, twins.theirs, atol=1e-6, rtol=0)


def test_rows_outside_the_table_are_refused():
    table = nn.Parameter(torch.zeros(10, 4))
    table.grad = torch.sparse_coo_tensor([[10]], torch.ones(1, 4), (10, 4), check_invariants=False)
    with pytest.raises((IndexError, RuntimeError), match="10"):
        Adam([table]).step()


@pytest.mark.parametrize("how", ["state_dict", "deepcopy", "pickle"])
def test_a_copy_continues_bit_for_bit(how):
    twins = Twins()
    twins.run(130)
    original = twins.optimizers[0]
    if how == "state_dict":
        other = Adam([nn.Parameter(twins.ours.detach().clone())])
        other.load_state_dict(through_a_file(original.state_dict(), weights_only=True))
    else:
        other = (
            copy.deepcopy(original) if how == "deepcopy" else pickle.loads(pickle.dumps(original))
        )
    (table,) = other.param_groups[0]["params"]
    for _ in range(130):
        table.grad = twins.ours.grad = twins.gradient()
        original.step()
        other.step()
    assert torch.equal(table, twins.ours)


@pytest.mark.parametrize("scaled", [False, True])
def test_a_model_with_groups_accumulation_clipping_and_a_scaler(scaled):
    ours = fastcnn.TextCNN(500, 12, 3, (2, 3), 8, dropout=0, padding_idx=0, sparse=True)
    theirs = fastcnn.reference.TextCNN(500, 12, 3, (2, 3), 8, dropout=0, padding_idx=0)
    theirs.load_state_dict(ours.state_dict())
    ids, labels = torch.randint(500, (25, 2, 4, 9)), torch.randint(3, (25, 2, 4))
    norms = []
    for model, kind, clip in [
        (ours, Adam, clip_grad_norm_),
        (theirs, torch.optim.Adam, nn.utils.clip_grad_norm_),
    ]:
        rest = {"params": [*model.convs.parameters(), *model.fc.parameters()], "weight_decay": 0.01}
        optimizer = kind([{"params": model.embedding.parameters(), "lr": 3e-3}, rest], fused=True)
        scaler = torch.amp.GradScaler("cpu", enabled=scaled)
        for step in range(25):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            for part in range(2):
                loss = nn.functional.cross_entropy(model(ids[step, part]), labels[step, part])
                scaler.scale(loss * (1e38 if scaled and step == 9 else 1)).backward()
            scaler.unscale_(optimizer)
            norms.append(clip(model.parameters(), 2.0))
            scaler.step(optimizer)
            scaler.update()
        assert optimizer.state[model.embedding.weight]["step"] == 25 - scaled
    torch.testing.assert_close(norms[:9] + norms[10:25], norms[25:34] + norms[35:])
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-5, rtol=0)


def test_closure_hooks_and_version_counter():
    embedding = nn.Embedding(10, 4, sparse=True)
    optimizer, calls = Adam(embedding.named_parameters()), []
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
    stale = embedding.weight.square().sum()

    def closure():
        embedding(torch.tensor([1, 1, 2])).sum().backward()
        return "loss"

    assert optimizer.step(closure) == "loss"
    assert calls == ["hook"]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_importing_the_optimizer_does_not_load_dynamo():
    code = "import sys, fastcnn; fastcnn.optim.Adam; sys.exit('torch._dynamo' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("rows", [72, 2**14], ids=["whole", "by rows"])
def test_tables_on_both_sides_of_the_smallest_size(monkeypatch, rows):
    monkeypatch.undo()
    twins = Twins((rows, 16))
    twins.run(10)
    assert ("idle_rows" in twins.optimizers[0].state[twins.ours]) == (rows > 72)


def test_state_moved_and_reset_in_place():
    twins = Twins()
    twins.run(30)
    for optimizer in twins.optimizers:
        [state] = optimizer.state.values()
        state.update({name: value.to("cpu") for name, value in state.items()})
        for name in ("step", "exp_avg", "exp_avg_sq"):
            state[name].zero_()
    twins.run(30)


def test_capture_is_refused_unless_capturable(monkeypatch):
    twins = Twins()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="capturable=True"):
        twins.run(1)


@pytest.mark.parametrize("event", ["saved later", "step reset"])
def test_state_shared_with_a_state_dict_behaves_as_pytorchs(small_tables_by_rows, tmp_path, event):
    found = []
    for kind in (fastcnn.optim.Adam, torch.optim.Adam):
        table = torch.nn.Parameter(torch.ones(80, 4))
        optimizer = kind([table], lr=0.1)
        for step in range(6):
            grad = torch.zeros(80, 4).index_fill_(0, torch.tensor([13 * step]), 1.0)
            table.grad = grad if kind is torch.optim.Adam else grad.to_sparse(1)
            optimizer.step()
            if step == 1:
                state = optimizer.state_dict()
                if event == "step reset":
                    optimizer.state[table]["step"].zero_()
        torch.save(state, tmp_path / "state.pt")
        found.append([table.detach(), dict(torch.load(tmp_path / "state.pt")["state"][0])])
    torch.testing.assert_close(*found)


def test_adamw_decays_the_whole_table_and_still_visits_only_moving_rows():
    twins = Twins()
    twins.optimizers = [fastcnn.optim.AdamW([twins.ours]), torch.optim.AdamW([twins.theirs])]
    twins.schedule(warm_up_then_waves)
    twins.run(400)
    assert "idle_rows" in twins.optimizers[0].state[twins.ours]
    assert isinstance(twins.optimizers[0], torch.optim.AdamW)
    ours, theirs = (
        through_a_file(optimizer.state_dict(), weights_only=True) for optimizer in twins.optimizers
    )
    assert ours["param_groups"] == theirs["param_groups"]
    twins.optimizers[0].load_state_dict(theirs)
    twins.optimizers[1].load_state_dict(ours)
    twins.run(20)
