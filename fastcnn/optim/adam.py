"""`torch.optim.Adam` and `AdamW` for models with sparse gradients."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from fastcnn.backends.support import pages
from fastcnn.optim import sparse_operators
from fastcnn.optim.rows import shared_state, step_rows, suits_rows, update_idle_moments
from fastcnn.torch_private import never_compiled

_FUSED_DEVICES = ("cpu", "cuda")
_GROUP_OPTIONS = (
    *("lr", "eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "maximize"),
    *("foreach", "capturable", "differentiable"),
)


class Adam(torch.optim.Adam):
    """`torch.optim.Adam`, with its arguments and state dict, that also takes sparse gradients.

    A sparse gradient gives the weights that the same gradient would give in dense form, to float32
    rounding, and they are current after every step. Only rows that still move are visited, so a
    step's cost follows the rows seen in about the last hundred steps and not the table's size.
    Decoupled weight decay adds one pass over the table. The other kind, `amsgrad`, `capturable`
    and other dtypes than float32 make the gradient dense. Dense gradients go to PyTorch's
    fused Adam unless `fused=False`.

    The moments of idle rows decay only on demand: read them from `state_dict()`, not `state`.
    """

    @wraps(torch.optim.Adam.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._step_supports_amp_scaling = False  # GradScaler unscales, and skips a step, itself
        sparse_operators.register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        sparse_operators.register()
        for group in self.param_groups:
            for param in group["params"]:
                if (saved := self.state.get(param)) and _can_fuse(group, param):
                    saved["step"] = saved["step"].to(param.device, torch.float32)

    def state_dict(self) -> dict[str, Any]:
        for state in self.state.values():
            update_idle_moments(state)
        saved = super().state_dict()
        shared = {id(state): shared_state(param, state) for param, state in self.state.items()}
        saved["state"] = {
            key: shared.get(id(state), state) for key, state in saved["state"].items()
        }
        return saved

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.set_grad_enabled(self.defaults["differentiable"]):
            for group in self.param_groups:
                self._step_group(group)
        return loss

    def _step_group(self, group: dict[str, Any]) -> None:
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if capturing and not group["capturable"]:  # a replay would repeat this step's constants
            raise RuntimeError("capturing a step in a CUDA graph needs Adam(capturable=True)")
        decay = group["weight_decay"] if group["decoupled_weight_decay"] else 0
        undecayed = {**group, "weight_decay": 0} if decay else group
        tables = []
        dense: dict[bool, list[Tensor]] = {}  # by whether they can be fused
        for param in group["params"]:
            if param.grad is None:
                continue
            state = self.state[param]
            _match_state(group, param, state)
            if suits_rows(undecayed, param):
                tables.append(param)
                continue
            update_idle_moments(state)
            fused = _can_fuse(group, param)
            if not state:
                device = param.device if fused or group["capturable"] else "cpu"
                state["step"] = torch.zeros((), dtype=torch.float32, device=device)
                for name in _moments(group):
                    state[name] = torch.zeros_like(param)
            dense.setdefault(fused, []).append(param)
        for fused, params in dense.items():
            self._step_dense(group, params, fused)
        for table in tables:  # last, since their rows push everything else out of the caches
            if decay:
                table.mul_(1 - group["lr"] * decay)
            step_rows(undecayed, table, self.state[table])

    def _step_dense(self, group: dict[str, Any], params: list[Tensor], fused: bool) -> None:
        states = [self.state[param] for param in params]
        adam(
            params,
            [_dense_gradient(param, fused) for param in params],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [state["max_exp_avg_sq"] for state in states] if group["amsgrad"] else [],
            [state["step"] for state in states],
            fused=fused or (False if group["fused"] is False else None),
            has_complex=any(param.is_complex() for param in params),
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{name: group[name] for name in _GROUP_OPTIONS},
        )


class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW`, with its arguments and state dict, as `Adam` is to PyTorch's Adam."""

    @wraps(torch.optim.AdamW.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)


def _moments(group: dict[str, Any]) -> tuple[str, ...]:
    return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if group["amsgrad"] else 2]


def _match_state(group: dict[str, Any], param: Any, state: dict[str, Any]) -> None:
    """The kernels, PyTorch's fused one too, take the moments to be laid out as the parameter."""
    for name in _moments(group) if state else ():
        moment = state[name]
        if not moment.shape == param.grad.shape == param.shape:
            raise ValueError(
                f"the optimizer's {name} has the shape {list(moment.shape)}, but its parameter has "
                f"{list(param.shape)} and the gradient {list(param.grad.shape)}"
            )
        if moment.dtype != param.dtype or moment.device != param.device:
            state[name] = moment = moment.to(param)
        if param.is_contiguous() and not moment.is_contiguous():
            state[name] = moment.contiguous()


def _can_fuse(group: dict[str, Any], param: Tensor) -> bool:
    # The fused CPU kernel reads every tensor as flat memory, whatever its strides.
    return (
        group["fused"] is not False
        and not (group["foreach"] or group["differentiable"])
        and param.is_floating_point()
        and param.is_contiguous()
        and param.device.type in _FUSED_DEVICES
    )


def _dense_gradient(param: Any, contiguous: bool) -> Tensor:
    grad = param.grad
    if grad.is_sparse and contiguous:
        return pages.lazy_zeros(param).add_(grad)
    dense = grad if grad.layout == torch.strided else grad.to_dense()
    return dense.contiguous() if contiguous else dense
