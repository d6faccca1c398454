"""Steps that keep the order of each filter's scores, or reverse it, and so can follow the max.

Where such a step is flat, windows that differ come to tie, and another of them may win than in
PyTorch. The gradient there is zero, whichever wins, except at the bounds of `clamp`.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcnn.acceleration.descriptions import Obstacle, Pooled, Scores, Step
from fastcnn.acceleration.rules.table import (
    RULES,
    Func,
    functions,
    name_of,
    needs_values,
    refuse_while_capturing,
    rule,
)
from fastcnn.arguments.activations import NON_DECREASING
from fastcnn.torch_private import under_any_autocast

CLAMPS = "clamp clamp_ clip clip_ clamp_min clamp_min_ clamp_max clamp_max_"


def followed_by(x: Scores, step: Step, factors: Tensor | None = None) -> Scores:
    """`factors` [filters] have the signs of the step's slopes, where those may be negative."""
    signs = None
    if factors is not None:
        refuse_while_capturing(x.device)
        if len(x.branches) > 1:
            raise Obstacle("each filter is scaled after several convolutions were joined")
        if not bool((factors > 0).all()):
            signs = factors.detach().sign()
            if not bool((signs.abs() == 1).all()):
                raise Obstacle("a filter is scaled by 0, so that all its windows tie")
            if x.branches[0].mask is not None:
                raise Obstacle("a filter is scaled by a negative number after its mask")
    branches = []
    for branch in x.branches:
        if signs is not None:
            branch = branch._replace(signs=signs if branch.signs is None else signs * branch.signs)
        branches.append(branch.followed_by(step))
    return Scores(x.shape, x.dtype, x.device, x.sites, tuple(branches), x.filter_dim, x.window_dim)


def widened(func: Func, x: Any, dtype: torch.dtype) -> Scores:
    if type(x) is not Scores or not dtype.is_floating_point or dtype.itemsize <= x.dtype.itemsize:
        raise needs_values(func)
    return followed_by(x, lambda y: y.to(dtype))._replace(dtype=dtype)


def _activation(name: str, suits: Callable[..., bool]) -> Func:
    plain = torch.relu if name == "relu" else getattr(F, name)  # `fusion` knows that one

    def describe(func: Func, x: Any, *args: Any, **kwargs: Any) -> Scores | Pooled:
        kwargs.pop("inplace", None)
        if type(x) is Pooled:
            return Pooled(x.shape, x.dtype, x.device, x.sites, None)
        if type(x) is not Scores:
            raise needs_values(func)
        if not suits(*args, **kwargs):
            raise Obstacle(f"{name} with these arguments decreases somewhere")
        if under_any_autocast():
            x = x._replace(
                dtype=plain(torch.empty(0, dtype=x.dtype, device=x.device), *args, **kwargs).dtype
            )
        return followed_by(x, (lambda y: plain(y, *args, **kwargs)) if args or kwargs else plain)

    return describe


for _name, _suits in NON_DECREASING.items():
    RULES.update(dict.fromkeys(functions(f"{_name} {_name}_"), _activation(_name, _suits)))


@rule(CLAMPS)
def clamp(func: Func, x: Any, *args: Any, **kwargs: Any) -> Scores | Pooled:
    """A score exactly on a bound has a gradient, and ties with those beyond it, which have none.

    Such a score is an accident of rounding, unless it is the bias, which a blank window scores.
    """
    bounds = [bound for bound in (*args, *kwargs.values()) if bound is not None]
    if not bounds or not all(type(n) in (int, float) and not math.isnan(n) for n in bounds):
        raise needs_values(func)
    if type(x) is not Scores:
        return after_the_max_only(func, x)
    if torch.is_grad_enabled():
        refuse_while_capturing(x.device)
        for branch in x.branches:
            bias = None if branch.steps or branch.bias is None else branch.bias.to(x.dtype)
            if bias is None or any(bool((bias == bound).any()) for bound in bounds):
                raise Obstacle(
                    f"{name_of(func)} passes a gradient at its bounds, where windows tie"
                )
    plain = getattr(torch, name_of(func))
    return followed_by(x, lambda y: plain(y, *args, **kwargs))


@rule("abs")
def after_the_max_only(func: Func, x: Any) -> Pooled:
    if type(x) is not Pooled:
        raise needs_values(func)
    return Pooled(x.shape, x.dtype, x.device, x.sites, None)


@rule("gelu silu mish hardswish")
def dips(func: Func, x: Any, *args: Any, **kwargs: Any) -> Pooled:
    if type(x) is not Pooled:
        raise Obstacle(f"{name_of(func)} decreases somewhere, so it cannot follow the max")
    return Pooled(x.shape, x.dtype, x.device, x.sites, None)


def _check_filters_are_channels(func: Func, x: Any, *parameters: Tensor | None) -> None:
    if type(x) is not Scores or len(x.branches) > 1 or len(x.shape) < 2:
        raise needs_values(func)
    if x.filter_dim != 1 and (x.filters, x.shape[1]) != (1, 1):
        raise Obstacle(f"{name_of(func)}'s channels are not the filters")
    if not all(one is None or isinstance(one, Tensor) for one in parameters):
        raise needs_values(func)


@rule("prelu")
def prelu(func: Func, x: Any, weight: Tensor) -> Scores:
    _check_filters_are_channels(func, x, weight)
    refuse_while_capturing(x.device)
    if not bool((weight > 0).all()):
        raise Obstacle("prelu has a slope that is not positive")
    return followed_by(x, lambda y: F.prelu(y, weight))


def batch_norm(
    func: Func,
    x: Any,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Scores | Pooled:
    if training:
        raise Obstacle("batch_norm takes its statistics over every window in training")
    _check_filters_are_channels(func, x, running_mean, running_var, weight, bias)
    arguments = (running_mean, running_var, weight, bias, False, momentum, eps)
    return followed_by(x, lambda y: F.batch_norm(y, *arguments), weight)


RULES[F.batch_norm] = batch_norm  # torch.batch_norm takes other arguments
