"""Local response normalisation, alone or behind ReLU + max-pool, in one pass each way.

A thread owns a run of channels at one position. It holds them and their neighbours in registers,
as a tuple with one tensor for each channel, so either layout needs no exchange between threads.
"""

# Triton builds tuples with `+`: it has no starred expressions, and no lists that grow.
# ruff: noqa: RUF005
# mypy: disable-error-code="assignment"

from dataclasses import dataclass
from math import gcd

import triton
import triton.language as tl
from torch import Tensor

from fastcnn_kernels.arithmetic import narrow, power
from fastcnn_kernels.runtime import INTERPRETED, Kernel, cdiv

_THREADS = 2048 if INTERPRETED else 128  # the interpreter's time goes with the number of programs


@dataclass(frozen=True, eq=False)
class Plan:
    channels: int
    run: int
    vector: int  # channels in one load
    threads: int
    channels_last: bool
    pool: int  # 0 for neither ReLU nor pooling
    normalise: bool
    before: int  # channels that a window reaches on either side
    after: int
    three_quarters: bool  # beta is 0.75


@triton.jit
def _place(positions: tl.tensor, count: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """Each thread's sample, output position and first channel, and whether it has any."""
    RUNS: tl.constexpr = (P.channels + P.run - 1) // P.run
    index = tl.program_id(0).to(tl.int64) * P.threads + tl.arange(0, P.threads)[:, None]
    if P.channels_last:
        run, position, sample = index % RUNS, index // RUNS % positions, index // RUNS // positions
    else:
        position, run, sample = (
            index % positions,
            index // positions % RUNS,
            index // positions // RUNS,
        )
    return sample, position, run.to(tl.int32) * P.run, index < count


@triton.jit
def _offset(
    sample: tl.tensor, position: tl.tensor, first: tl.tensor, positions: tl.tensor, P: tl.constexpr
) -> tl.tensor:
    if P.channels_last:
        return (sample * positions + position) * P.channels + first
    else:
        return (sample * P.channels + first) * positions + position


@triton.jit
def _relu_pool(x: tl.tensor, mask: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """The maximum of zero and `P.pool` positions, and which of them it was, or -1."""
    best, winner = tl.full(x.shape, 0.0, tl.float32), tl.full(x.shape, -1, tl.int32)
    for step in tl.range(P.pool, loop_unroll_factor=min(P.pool, 4)):
        value = tl.load(x, mask, other=0.0).to(tl.float32)
        wins = (value > best) | (value != value)
        best, winner = tl.where(wins, value, best), tl.where(wins, step, winner)
        x += P.channels
    return best, winner


@triton.jit
def _load(
    x: tl.tensor,
    first: tl.tensor,
    live: tl.tensor,
    positions: tl.tensor,
    BEFORE: tl.constexpr,
    AFTER: tl.constexpr,
    POOLED: tl.constexpr,
    P: tl.constexpr,
) -> tl.tuple:
    """The run at `x` with so many channels before and after it, which are zero past the ends."""
    LEAD: tl.constexpr = (BEFORE + P.vector - 1) // P.vector * P.vector
    VECTOR: tl.constexpr = P.vector
    values = ()
    for shift in tl.static_range(-LEAD, AFTER + P.run, VECTOR):
        mask = live & (first + shift >= 0) & (first + shift < P.channels)
        if P.channels_last:
            at = x + (shift + tl.arange(0, P.vector)[None, :])
        else:
            at = x + shift * positions
        if POOLED:
            tile, _ = _relu_pool(at, mask, P)
        else:
            tile = tl.load(at, mask, other=0.0).to(tl.float32)
        # Halving into even and odd columns, again and again, leaves single ones in order.
        parts = (tile,)
        for level in tl.static_range(1, 4):
            if P.vector >> level:
                evens, odds = (), ()
                for i in tl.static_range(len(parts)):
                    even, odd = tl.split(tl.reshape(parts[i], (P.threads, P.vector >> level, 2)))
                    evens, odds = evens + (even,), odds + (odd,)
                parts = evens + odds
        values += parts
    wanted = ()
    for i in tl.static_range(LEAD - BEFORE, LEAD + P.run + AFTER):
        wanted += (values[i],)
    return wanted


@triton.jit
def _join(values: tl.tuple, P: tl.constexpr) -> tl.tensor:
    """A run's channels as one tile, [threads, run]."""
    for level in tl.static_range(1, 5):
        if P.run >> level:
            pairs = ()
            for i in tl.static_range(tl.constexpr(P.run >> level)):
                pair = tl.join(values[i], values[i + (P.run >> level)])
                pairs += (tl.reshape(pair, (P.threads, 1 << level)),)
            values = pairs
    return values[0]


@triton.jit
def _store(
    y: tl.tensor,
    values: tl.tuple,
    first: tl.tensor,
    live: tl.tensor,
    positions: tl.tensor,
    P: tl.constexpr,
) -> None:
    if P.channels_last:
        run = tl.arange(0, P.run)[None, :]
        tile = narrow(_join(values, P), y.dtype.element_ty)
        tl.store(y + run, tile, live & (first + run < P.channels))
    else:
        for i in tl.static_range(tl.constexpr(P.run)):
            value = narrow(values[i], y.dtype.element_ty)
            tl.store(y + i * positions, value, live & (first + i < P.channels))


@triton.jit
def _window_sums(values: tl.tuple, SIZE: tl.constexpr) -> tl.tuple:
    """Each is the tail of one block of SIZE plus the head of the next: nothing is subtracted."""
    COUNT: tl.constexpr = len(values) - SIZE + 1
    sums = ()
    for start in tl.static_range(0, COUNT, SIZE):
        tails = (values[start + SIZE - 1],)
        for i in tl.static_range(2, SIZE + 1):
            tails = (values[start + SIZE - i] + tails[0],) + tails
        sums += (tails[0],)
        for i in tl.static_range(1, min(SIZE, COUNT - start)):
            if i == 1:
                head = values[start + SIZE]
            else:
                head += values[start + SIZE + i - 1]
            sums += (tails[i] + head,)
    return sums


@triton.jit
def _scales(
    x: tl.tuple, alpha: tl.tensor, beta: tl.tensor, k: tl.tensor, P: tl.constexpr
) -> tl.tuple:
    """base^-beta and 1 / base for each whole window, where base = k + alpha * its squares."""
    squares = ()
    for i in tl.static_range(len(x)):
        squares += (x[i] * x[i],)
    sums = _window_sums(squares, P.before + P.after + 1)
    scales, inverses = (), ()
    for i in tl.static_range(len(sums)):
        base = sums[i] * alpha + k
        if P.three_quarters:
            root = tl.rsqrt(base)
            scales, inverses = scales + (root * tl.sqrt(root),), inverses + (root * root,)
        else:
            scales, inverses = scales + (power(base, -beta),), inverses + (1.0 / base,)
    return scales, inverses


@triton.jit(do_not_specialize=["length", "count"])
def _forward(
    y: tl.tensor,
    x: tl.tensor,
    length: tl.int64,
    count: tl.int64,
    alpha: float,
    beta: float,
    k: float,
    P: tl.constexpr,
) -> None:
    STRIDE: tl.constexpr = max(P.pool, 1)
    positions = length.to(tl.int64) // STRIDE
    sample, position, first, live = _place(positions, count, P)
    x += _offset(sample, position * STRIDE, first, length, P)
    values = _load(x, first, live, positions, P.before, P.after, P.pool > 0, P)
    if P.normalise:
        scales, _ = _scales(values, alpha, beta, k, P)
        scaled = ()
        for i in tl.static_range(tl.constexpr(P.run)):
            scaled += (values[P.before + i] * scales[i],)
        values = scaled
    _store(y + _offset(sample, position, first, positions, P), values, first, live, positions, P)


@triton.jit(do_not_specialize=["length", "count"])
def _backward(
    x_grad: tl.tensor,
    grad: tl.tensor,
    x: tl.tensor,
    length: tl.int64,
    count: tl.int64,
    alpha: float,
    beta: float,
    k: float,
    P: tl.constexpr,
) -> None:
    STRIDE: tl.constexpr = max(P.pool, 1)
    HALO: tl.constexpr = P.before + P.after
    positions = length.to(tl.int64) // STRIDE
    sample, position, first, live = _place(positions, count, P)
    start = _offset(sample, position * STRIDE, first, length, P)
    # Channel c is in the windows of c - after .. c + before.
    grad += _offset(sample, position, first, positions, P)
    grads = _load(grad, first, live, positions, P.after, P.before, False, P)
    if P.normalise:
        values = _load(x + start, first, live, positions, HALO, HALO, P.pool > 0, P)
        scales, inverses = _scales(values, alpha, beta, k, P)
        shares = ()
        for i in tl.static_range(HALO + P.run):
            share = grads[i] * scales[i] * values[P.before + i] * inverses[i]
            exists = (first + (i - P.after) >= 0) & (first + (i - P.after) < P.channels)
            shares += (tl.where(exists, share, 0.0),)  # with k = 0, past the ends is 0 / 0
        sums = _window_sums(shares, HALO + 1)
        results = ()
        for i in tl.static_range(tl.constexpr(P.run)):
            direct = grads[P.after + i] * scales[P.after + i]
            results += (direct - values[HALO + i] * sums[i] * (2 * alpha * beta),)
        grads = results

    if P.pool == 0:
        _store(x_grad + start, grads, first, live, positions, P)
    else:
        run = tl.arange(0, P.run)[None, :]
        mask = live & (first + run < P.channels)
        _, winner = _relu_pool(x + start + run, mask, P)
        pooled_grad = _join(grads, P)
        x_grad += start + run
        # The last pool also clears the positions after it, which fill no pool of their own.
        owned = tl.where(position == positions - 1, length - position * STRIDE, STRIDE)
        for step in range(2 * STRIDE - 1):
            routed = narrow(tl.where(winner == step, pooled_grad, 0.0), x.dtype.element_ty)
            tl.store(x_grad, routed, mask & (step < owned))
            x_grad += P.channels


class Lrn:
    """Both passes for inputs like `x`, at any batch size and length."""

    def __init__(
        self,
        x: Tensor,
        channels_last: bool,
        pool: int,
        normalise: bool,
        before: int,
        after: int,
        beta: float,
    ) -> None:
        channels = x.shape[2 if channels_last else 1]
        # Channels-last, a short run keeps a warp's loads within few cache lines.
        run, vector = (8, gcd(channels, 16 // x.itemsize)) if channels_last else (16, 1)
        window = (normalise, before, after, beta == 0.75)
        self._plan = Plan(channels, run, vector, _THREADS, channels_last, pool, *window)
        self._forward = Kernel(_forward, P=self._plan)
        self._backward = Kernel(_backward, P=self._plan)

    def __call__(
        self, result: Tensor, grad: Tensor | None, x: Tensor, alpha: float, beta: float, k: float
    ) -> None:
        """Fill `result` with the output or, given `grad`, with the gradient for `x`.

        `alpha` multiplies a window's sum of squares, not their mean.
        """
        plan = self._plan
        length = x.shape[1 if plan.channels_last else 2]
        count = x.shape[0] * (length // max(plan.pool, 1)) * cdiv(plan.channels, plan.run)
        programs = cdiv(count, plan.threads)
        if grad is None:
            self._forward(programs, result, x, length, count, alpha, beta, k)
        else:
            self._backward(programs, result, grad, x, length, count, alpha, beta, k)
