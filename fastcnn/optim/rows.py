"""Adam for a table with a sparse gradient. `docs/optimizer.md` derives the method."""

import math
from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fastcnn import backends
from fastcnn.backends.support import pages
from fastcnn.backends.support.adam import AdamTables, RowHistory, StepConstants, decays
from fastcnn.torch_private import edit_count, rows_and_values

# An idle row is left alone once all its remaining updates add up to less than this for each step
# since its last gradient, so the error grows by at most this per step. It is a share of the row's
# size, and a twelfth of what float32 may round away from a weight of that size.
DRIFT_PER_STEP = 5e-9
SMALLEST_TABLE = 2**18  # elements; PyTorch's fused Adam passes over fewer in less time
_LONGEST_TAIL = 2.0**14  # steps; applies to betas with which an idle row barely slows down
_ZERO_BETA = 1e-60  # stands in for 0, which has no logarithm; in float32 it is 0 again
_KEY = "idle_rows"


def suits_rows(group: dict[str, Any], param: Any) -> bool:
    """Whether idle rows just coast to a stop, as `step_rows` assumes, and skipping them pays."""
    return (
        param.grad.is_sparse
        and param.grad.sparse_dim() == 1
        and param.dtype == torch.float32
        and param.is_contiguous()
        and param.numel() >= SMALLEST_TABLE
        and not param.is_mps  # it has no float64 for the history
        and group["eps"] > 0
        and not any(map(group.get, ("weight_decay", "amsgrad", "capturable", "differentiable")))
    )


def step_rows(group: dict[str, Any], param: Any, state: dict[str, Any]) -> None:
    backend = backends.choose(param.device.type, param.dtype)
    if _KEY not in state or state[_KEY].made_for != _situation(backend, param, state):
        update_idle_moments(state)
        state[_KEY] = _IdleRows(param, state)
    idle: _IdleRows = state[_KEY]
    kernels = backends.get("plain" if backend == backends.REFERENCE else backend)
    rows, values = (part.contiguous() for part in rows_and_values(param.grad))
    tables = AdamTables(param, state["exp_avg"], state["exp_avg_sq"])
    if param.dim() != 2:
        tables = AdamTables(*(table.view(len(param), -1) for table in tables))
        values = values.view(len(rows), tables.weights.shape[1])
    kernels.adam_rows(tables, rows, values, idle.history, idle.advance(group))
    state["step"] += 1
    idle.made_for = _situation(backend, param, state)
    increment_version(param)


def _situation(backend: str, param: Tensor, state: dict[str, Any]) -> tuple[Any, ...]:
    """What the history depends on. Users move and resize tables, and reset the count in place."""
    step = state["step"]
    return backend, param.device, param.shape, step.item() if step.is_cpu else edit_count(step)


def update_idle_moments(state: dict[str, Any]) -> None:
    """Apply the decay that idle rows' moments are owed, which leaves PyTorch's own state."""
    if idle := state.pop(_KEY, None):
        stamps = idle.history.stamps.to(state["exp_avg"].device)
        factors = decays(stamps, idle.clock1, idle.clock2)
        for name, decay in zip(("exp_avg", "exp_avg_sq"), factors, strict=True):
            moment = state[name][: len(decay)]  # rows appended since then are owed nothing
            moment.mul_(decay[: len(moment)].view(-1, *[1] * (moment.dim() - 1)))


class CurrentState(dict[str, Any]):
    """A table's entry in a state dict.

    As in PyTorch, it shares the optimizer's tensors and so follows later steps. Idle rows' moments
    are brought up to date whenever it is read or saved.
    """

    def __init__(self, live: dict[str, Any]) -> None:
        update_idle_moments(live)
        super().__init__(live)
        self._live = live

    def __getitem__(self, name: str) -> Any:
        update_idle_moments(self._live)
        return super().__getitem__(name)

    def items(self) -> Any:
        update_idle_moments(self._live)
        return super().items()

    def __reduce__(self) -> Any:
        return OrderedDict, (), None, None, iter(self.items())  # which torch.load accepts


def shared_state(param: Tensor, state: dict[str, Any]) -> dict[str, Any]:
    """What `state_dict` hands out for a parameter."""
    return CurrentState(state) if param.numel() >= SMALLEST_TABLE else state


class _IdleRows:
    """The history of one table's rows, and the running sums of logarithms that they refer to."""

    def __init__(self, param: Tensor, state: dict[str, Any]) -> None:
        self.made_for: tuple[Any, ...] = ()
        # Also kept on the host, as reading a GPU's count would wait for it.
        self.steps = int(state.get("step", 0))
        self.history = RowHistory.create(len(param), param.device, self.steps, moving=bool(state))
        if not state:
            state["step"] = param.new_zeros(())
            state["exp_avg"], state["exp_avg_sq"] = pages.lazy_zeros(param), pages.lazy_zeros(param)
        self.clock1 = self.clock2 = self.fade_clock = 0.0
        self.correction2, self.eps = 1.0, 0.0

    def to(self, *_: Any, **__: Any) -> "_IdleRows":
        """For loops that move every entry of the state. The next step moves the history."""
        return self

    def advance(self, group: dict[str, Any]) -> StepConstants:
        lr, eps, beta2 = float(group["lr"]), float(group["eps"]), float(group["betas"][1])
        # The moments decay by the betas as float32 holds them. Using that beta1 in its gain and
        # correction too keeps the first moment an unbiased average, as PyTorch's lerp does.
        beta1, decay2 = (float(np.float32(float(beta))) or _ZERO_BETA for beta in group["betas"])
        self.steps += 1
        step_size = lr / (1 - beta1**self.steps)
        correction2 = 1 - beta2**self.steps
        self.clock1 += math.log(beta1)
        self.clock2 += math.log(decay2)

        # In this step no idle weight's m / (sqrt(v / correction2) + eps) grows by more than `fade`.
        shrink = max(math.sqrt(correction2 / (decay2 * self.correction2)), self.eps / eps, 1)
        self.fade_clock -= math.log(beta1 * shrink)
        self.correction2, self.eps = correction2, eps
        smallest_move = DRIFT_PER_STEP * max(1 - beta1 / math.sqrt(decay2), 1 / _LONGEST_TAIL)
        slowest = math.log(smallest_move / abs(step_size)) if step_size else math.inf
        return StepConstants(
            gain1=beta1 - 1 if group["maximize"] else 1 - beta1,
            gain2=1 - beta2,
            eps=eps,
            step_size=step_size,
            root_scale=1 / math.sqrt(correction2),
            steps=float(self.steps),
            clock1=self.clock1,
            clock2=self.clock2,
            fade_clock=self.fade_clock,
            rest_level=self.fade_clock + slowest,
        )
