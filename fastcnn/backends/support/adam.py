"""The optimizer's primitive, `adam_rows`, in PyTorch's own operators.

It defines what a backend's `adam_rows` does, and serves the backends that have none.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastcnn.backends.support.row_sums import sum_repeats

ROWS_PER_PEAK = 32  # as in csrc/core/adam.cpp
NO_SLOT = -1


class AdamTables(NamedTuple):
    """Float32 [V, D], changed in place. Only rows with a gradient get new moments."""

    weights: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


class RowHistory(NamedTuple):
    """What is kept for each row of a table besides its moments.

    stamps: float64 [V, 3]. `clock1`, `clock2` and `steps` when the row's moments were last written.
    levels: float64 [V]. `fade_clock + log(speed / size / age)` at the last visit. Speed is the
        row's largest |update / step_size|; size is its weights' root mean square, at most 1; age
        is 1 plus the steps since its stamp.
    slots: int32 [V]. Scratch space, `NO_SLOT` between steps.
    peaks: float64. For the CPU kernel: an upper bound on each `ROWS_PER_PEAK` levels.
    """

    stamps: Tensor
    levels: Tensor
    slots: Tensor
    peaks: Tensor

    @classmethod
    def create(
        cls, rows: int, device: torch.device, steps: int, moving: bool = False
    ) -> "RowHistory":
        """For moments that are current after `steps`, with all rows at rest or `moving`."""
        level = math.inf if moving else -math.inf
        levels = torch.full((rows,), level, dtype=torch.float64, device=device)
        stamps = levels.new_tensor([0, 0, steps]).repeat(rows, 1)
        slots = torch.full((rows,), NO_SLOT, dtype=torch.int32, device=device)
        return cls(stamps, levels, slots, levels[::ROWS_PER_PEAK].clone())


class StepConstants(NamedTuple):
    """One step's scalars. The clocks are sums of logarithms over all steps, this one included."""

    gain1: float  # 1 - beta1, negated to maximize
    gain2: float  # 1 - beta2
    eps: float
    step_size: float  # lr over the first bias correction
    root_scale: float  # 1 over the root of the second bias correction
    steps: float  # how many have been taken
    clock1: float  # of beta1
    clock2: float  # of beta2
    fade_clock: float  # of the least factor by which idle rows have slowed down
    rest_level: float  # idle rows below it would move by less than rounding, and are not visited


def decays(stamps: Tensor, clock1: float, clock2: float) -> tuple[Tensor, Tensor]:
    """The factors [rows, 1] by which stored moments have decayed since their stamps."""
    return (clock1 - stamps[:, :1]).exp().float(), (clock2 - stamps[:, 1:2]).exp().float()


def adam_rows(
    tables: AdamTables, rows: Tensor, values: Tensor, history: RowHistory, step: StepConstants
) -> None:
    """Take one Adam step, in place, on the rows that have a gradient or are still moving.

    rows, values: the gradient, int64 [n] with any order and repeats, and float32 [n, D].
    """
    table, exp_avg, exp_avg_sq = tables
    sums = sum_repeats(rows, values, history.slots)
    moving = ((history.levels >= step.rest_level) | (history.slots != NO_SLOT)).nonzero()[:, 0]
    decay1, decay2 = decays(history.stamps[moving], step.clock1, step.clock2)
    mean = exp_avg.index_select(0, moving).mul_(decay1)
    square = exp_avg_sq.index_select(0, moving).mul_(decay2)

    slots = history.slots[moving]
    has_grad = (slots != NO_SLOT).nonzero()[:, 0]
    grad_rows, grad = moving[has_grad], sums[slots[has_grad]]
    exp_avg[grad_rows] = mean[has_grad] = mean[has_grad].add_(grad, alpha=step.gain1)
    exp_avg_sq[grad_rows] = square[has_grad] = square[has_grad].addcmul_(
        grad, grad, value=step.gain2
    )
    history.stamps[grad_rows] = history.stamps.new_tensor([step.clock1, step.clock2, step.steps])
    history.slots[grad_rows] = NO_SLOT

    update = mean.div_(square.sqrt_().mul_(step.root_scale).add_(step.eps))
    weights = table.index_select(0, moving).sub_(update, alpha=step.step_size)
    table.index_copy_(0, moving, weights)
    size = weights.square_().mean(1).sqrt_().clamp_(torch.finfo(table.dtype).tiny, 1)
    speed = (update.abs_().amax(1) / size).nan_to_num_(math.inf, math.inf)
    history.levels[moving] = (
        speed / (step.steps + 1 - history.stamps[moving, 2])
    ).log_() + step.fade_clock
