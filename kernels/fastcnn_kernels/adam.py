"""Adam on the rows of a table that have a gradient or are still moving.

One launch covers the table, so the host never learns how many rows are moving. A program whose rows
are all at rest reads 12 bytes for each and ends.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastcnn_kernels.runtime import Kernel, cdiv

# One 16-byte access per thread and tensor. A thread then holds one row's float64 history, not all
# eight rows', which keeps the registers few.
_ROWS, _COLUMNS = 8, 64


@triton.jit(do_not_specialize=["row_count"])
def _adam_rows(
    table_ptr: tl.tensor,
    exp_avg_ptr: tl.tensor,
    exp_avg_sq_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    stamps_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    row_count: int,
    gain1: float,
    gain2: float,
    eps: float,
    step_size: float,
    root_scale: float,
    steps: tl.float64,
    clock1: tl.float64,
    clock2: tl.float64,
    fade_clock: tl.float64,
    rest_level: tl.float64,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    inside = rows < row_count
    slots = tl.load(slots_ptr + rows, inside, other=-1).to(tl.int64)
    has_grad = slots >= 0
    moving = has_grad | (inside & (tl.load(levels_ptr + rows, inside, other=0.0) >= rest_level))
    if tl.max(moving.to(tl.int32)) > 0:
        stamps = stamps_ptr + 3 * rows
        decay1 = tl.exp(-tl.load(stamps, moving, other=0.0) + clock1).to(tl.float32)[:, None]
        decay2 = tl.exp(-tl.load(stamps + 1, moving, other=0.0) + clock2).to(tl.float32)[:, None]
        age = tl.where(has_grad, 1.0, -tl.load(stamps + 2, moving, other=0.0) + steps + 1)
        speeds = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
        squares = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
        for start in range(0, WIDTH, BLOCK_COLUMNS):
            columns = start + tl.arange(0, BLOCK_COLUMNS)[None, :]
            at = rows[:, None] * WIDTH + columns
            visited, written = (
                moving[:, None] & (columns < WIDTH),
                has_grad[:, None] & (columns < WIDTH),
            )
            grad = tl.load(sums_ptr + slots[:, None] * WIDTH + columns, written, other=0.0)
            mean = tl.load(exp_avg_ptr + at, visited, other=0.0) * decay1 + gain1 * grad
            square = tl.load(exp_avg_sq_ptr + at, visited, other=0.0) * decay2 + gain2 * grad * grad
            tl.store(exp_avg_ptr + at, mean, written)
            tl.store(exp_avg_sq_ptr + at, square, written)
            update = mean / (tl.sqrt(square) * root_scale + eps)
            weights = tl.load(table_ptr + at, visited, other=0.0) - step_size * update
            tl.store(table_ptr + at, weights, visited)
            speeds = tl.maximum(speeds, tl.abs(update))
            squares += weights * weights
        size = tl.clamp(tl.sqrt(tl.sum(squares, 1) / WIDTH), 1e-37, 1.0)
        level = tl.log((tl.max(speeds, 1) / size).to(tl.float64) / age) + fade_clock

        tl.debug_barrier()  # every thread has read the history before any changes
        tl.store(levels_ptr + rows, tl.where(level == level, level, float("inf")), moving)
        tl.store(stamps, tl.full((BLOCK_ROWS,), clock1, tl.float64), has_grad)
        tl.store(stamps + 1, tl.full((BLOCK_ROWS,), clock2, tl.float64), has_grad)
        tl.store(stamps + 2, tl.full((BLOCK_ROWS,), steps, tl.float64), has_grad)
        tl.store(slots_ptr + rows, -1, has_grad)


class AdamRows:
    """The step for tables of this width."""

    def __init__(self, width: int) -> None:
        self._kernel = Kernel(_adam_rows, WIDTH=width, BLOCK_ROWS=_ROWS, BLOCK_COLUMNS=_COLUMNS)

    def __call__(self, tensors: tuple[Tensor, ...], constants: tuple[float, ...]) -> None:
        """Both are in the kernel's order. Row `r`'s gradient is `sums[slots[r]]`, or none if -1."""
        rows = tensors[0].shape[0]
        self._kernel(cdiv(rows, _ROWS), *tensors, rows, *constants)
