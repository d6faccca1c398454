"""Muon (Jordan et al., 2024): momentum, with each matrix's step made nearly orthogonal."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fastcnn.backends import cpu
from fastcnn.backends.support.matrix_units import bfloat16_speedup

# Five rounds of s <- a s + b s^3 + c s^5 bring every singular value s near 1.
_ROUNDS, _A, _B, _C = 5, 3.4445, -4.7750, 2.0315


def _nearly_orthogonal(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _nearly_orthogonal(matrix.T).T
    if not matrix.is_cpu or bfloat16_speedup(cpu.level):
        matrix = matrix.bfloat16()
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(_ROUNDS):
        square = matrix @ matrix.T
        matrix = matrix.addmm(square.addmm(square, square, beta=_B, alpha=_C), matrix, beta=_A)
    return matrix


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon`, but in float32 on a processor that has no bfloat16 units.

    There PyTorch's, which always multiplies in bfloat16, takes seconds for a step.
    """

    def __init__(
        self, matrices: Iterable[Tensor], lr: float, weight_decay: float, momentum: float
    ) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            rate, momentum = group["lr"], group["momentum"]
            for matrix in group["params"]:
                mean = self.state[matrix].setdefault("mean", torch.zeros_like(matrix))
                mean.lerp_(matrix.grad, 1 - momentum)
                direction = _nearly_orthogonal(matrix.grad.lerp(mean, momentum))  # Nesterov's
                tallness = max(matrix.shape[0] / matrix.shape[1], 1)
                matrix.mul_(1 - rate * group["weight_decay"])
                matrix.add_(direction, alpha=-rate * tallness**0.5)
