"""Dropout with PyTorch's own mask, drawn faster on the CPU.

`bernoulli_` takes its random numbers one at a time, which costs a tenth of a fused training step.
csrc/core/dropout.h makes the same numbers in vectors, and leaves the same generator state.
"""

from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from fastcnn import backends
from fastcnn.modules.layers import call_obstacle
from fastcnn.ops.registry import is_traced

_FEWEST = 4096  # below this, the extra calls cost more than they save
_TYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def drop_out(x: Tensor, layer: Any) -> Tensor:
    """`layer(x)`."""
    if call_obstacle(layer, nn.Dropout):
        return layer(x)
    return dropout(x, layer.p) if layer.training else x


def dropout(x: Tensor, p: float) -> Tensor:
    """`torch.dropout(x, p, True)`."""
    if (
        not is_traced(x)
        and x.numel() >= _FEWEST
        and x.is_cpu
        and x.dtype in _TYPES
        and x.layout == torch.strided
        and backends.takes("cpu")
        and backends.choose("cpu", x.dtype) == "cpu"
        and 0 < p < 1
        and _draws_match()
    ):
        mask = torch.empty_like(x)
        if _draw(mask, 1 - p, torch.default_generator):
            return x * mask
    return torch.dropout(x, p, True)


def _draw(mask: Tensor, keep: float, generator: torch.Generator) -> bool:
    """False, with the generator left alone, if another thread drew from it meanwhile."""
    before = generator.get_state()
    after = before.clone()
    torch.ops.fastcnn_cpu.draw_dropout_mask.default(after, keep, _scale(keep, mask.dtype), mask)
    if not torch.equal(generator.get_state(), before):
        return False
    generator.set_state(after)
    return True


@lru_cache(maxsize=64)
def _scale(keep: float, dtype: torch.dtype) -> Tensor:
    return torch.ones(1, dtype=dtype, device="cpu").div_(keep)  # rounded as PyTorch rounds it


@cache
def _draws_match() -> bool:
    """Builds of PyTorch that hand `bernoulli_` to MKL draw another mask."""
    ours, theirs = (torch.Generator().manual_seed(0) for _ in range(2))
    mask, expected = (torch.empty(_FEWEST, dtype=torch.float32, device="cpu") for _ in range(2))
    _draw(mask, 0.3, ours)
    expected.bernoulli_(0.3, generator=theirs).div_(0.3)
    return torch.equal(mask, expected) and torch.equal(ours.get_state(), theirs.get_state())
