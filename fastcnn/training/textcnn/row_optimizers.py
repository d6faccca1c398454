"""Optimizers for an embedding table that visit only the rows with a gradient."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fastcnn.training.recipe import ADADELTA


class _RowOptimizer(torch.optim.Optimizer):
    def __init__(self, table: Tensor, lr: float) -> None:
        super().__init__([table], {"lr": lr})

    def _gradients(self) -> Iterator[tuple[float, Tensor, dict[str, Any], Tensor, Tensor]]:
        for group in self.param_groups:
            for table in group["params"]:
                grad = table.grad.coalesce()
                yield group["lr"], table, self.state[table], grad.indices()[0], grad.values()


class RowAdagrad(_RowOptimizer):
    """Adagrad with one accumulator for each row. A rare token learns from its few examples."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for lr, table, state, rows, grad in self._gradients():
            if not state:
                state["squares"] = table.new_zeros(len(table))
            squares = state["squares"][rows] + torch.linalg.vecdot(grad, grad) / table.shape[1]
            state["squares"][rows] = squares
            table.index_add_(0, rows, grad * (-lr / (squares.sqrt() + 1e-10))[:, None])


class RowAdadelta(_RowOptimizer):
    """`torch.optim.Adadelta`'s result: an idle row stays put, and its averages only decay."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        rho, eps = ADADELTA["rho"], ADADELTA["eps"]
        for lr, table, state, rows, grad in self._gradients():
            if not state:
                state.update(squares=torch.zeros_like(table), moves=torch.zeros_like(table))
                state["idle"] = table.new_zeros(len(table))
            decay = (rho ** state["idle"][rows])[:, None]
            squares = state["squares"].index_select(0, rows).mul_(decay * rho)
            squares.addcmul_(grad, grad, value=1 - rho)
            moves = state["moves"].index_select(0, rows).mul_(decay)
            move = (moves + eps).div_(squares + eps).sqrt_().mul_(grad)
            moves.mul_(rho).addcmul_(move, move, value=1 - rho)
            table.index_add_(0, rows, move.mul_(-lr))
            state["squares"].index_copy_(0, rows, squares)
            state["moves"].index_copy_(0, rows, moves)
            state["idle"].add_(1).index_fill_(0, rows, 0)
