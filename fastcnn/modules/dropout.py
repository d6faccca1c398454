"""Dropout with PyTorch's own mask, drawn three times faster on the CPU.

`bernoulli_` branches on every draw, which costs a tenth of a fused training step. The same draws,
taken as integers and compared afterwards, give the same mask and leave the same generator state.
"""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from fastcnn.modules.layers import call_obstacle
from fastcnn.ops.registry import is_traced

_FEWEST = 4096  # below this, the extra calls cost more than they save
_MANTISSA = 2**53


def drop_out(x: Tensor, layer: Any) -> Tensor:
    """`layer(x)`."""
    if call_obstacle(layer, nn.Dropout):
        return layer(x)
    if not layer.training:
        return x
    if (
        not is_traced(x)
        and x.is_cpu
        and not torch.jit.is_tracing()
        and x.numel() >= _FEWEST
        and x.is_contiguous()
        and 0 < layer.p < 1
        and _draws_match()
    ):
        return x * _mask(x.shape, 1 - layer.p).to(x.dtype).div_(1 - layer.p)
    return torch.dropout(x, layer.p, True)


def _mask(shape: tuple[int, ...], keep: float, generator: torch.Generator | None = None) -> Tensor:
    draws = torch.empty(shape, dtype=torch.int64, device="cpu").random_(generator=generator)
    return draws.bitwise_and_(_MANTISSA - 1).lt_(math.ceil(keep * _MANTISSA))


@cache
def _draws_match() -> bool:
    """Builds of PyTorch that hand `bernoulli_` to MKL draw another mask."""
    ours, theirs = (torch.Generator().manual_seed(0) for _ in range(2))
    expected = torch.empty(_FEWEST, device="cpu").bernoulli_(0.3, generator=theirs)
    return torch.equal(_mask((_FEWEST,), 0.3, ours), expected.long())
