"""The activations that never decrease, and so give the same result before the max and after it."""

from collections.abc import Callable
from weakref import WeakSet

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Activation = str | Callable[[Tensor], Tensor] | None

# By their names in torch.nn.functional: whether that holds with these arguments.
NON_DECREASING: dict[str, Callable[..., bool]] = {
    **dict.fromkeys(("relu", "tanh", "sigmoid", "relu6", "selu"), lambda: True),
    **dict.fromkeys(("hardsigmoid", "logsigmoid", "softsign"), lambda: True),
    "leaky_relu": lambda negative_slope=0.01: negative_slope >= 0,
    "elu": lambda alpha=1.0: alpha >= 0,
    "celu": lambda alpha=1.0: alpha > 0,
    "hardtanh": lambda min_val=-1.0, max_val=1.0: min_val <= max_val,
    "threshold": lambda threshold, value: value <= threshold,
    # Where it turns linear it steps down by exp(-threshold), which from 20 on is lost in rounding.
    "softplus": lambda beta=1.0, threshold=20.0: beta > 0 and threshold >= 20,
}

_NAMES = [name for name in NON_DECREASING if name != "threshold"]  # which needs arguments
_checked: "WeakSet[Callable[[Tensor], Tensor]]" = WeakSet()


def is_relu(activation: Activation) -> bool:
    """Whether the kernels apply it themselves."""
    if isinstance(activation, str):
        return activation == "relu"
    return activation is torch.relu or activation is F.relu or type(activation) is nn.ReLU


def activated(features: Tensor, activation: Activation) -> Tensor:
    """Finish the features that the kernels give."""
    if activation is None or is_relu(activation):
        return features
    return (getattr(F, activation) if isinstance(activation, str) else activation)(features)


def check_activation(activation: Activation) -> None:
    """A function is tried once on a range of values, which finds GELU and its kin."""
    if isinstance(activation, str):
        if activation not in _NAMES:
            raise ValueError(
                f"activation={activation!r} is not one of those that never decrease: "
                + ", ".join(_NAMES)
            )
        return
    if activation is None or torch.compiler.is_compiling() or activation in _checked:
        return
    if not callable(activation):
        raise TypeError(f"activation must be a name, a function or None, not {activation!r}")
    if isinstance(activation, nn.Module) and any(True for _ in activation.parameters()):
        raise ValueError(f"the activation {activation} has parameters, so it may learn to decrease")
    values = activation(torch.linspace(-5, 5, 201, dtype=torch.float64, device="cpu").sinh()[None])
    if values.shape != (1, 201) or not bool((values.diff() >= 0).all()):
        raise ValueError(f"the activation {activation} must act elementwise and never decrease")
    _checked.add(activation)
