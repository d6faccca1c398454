"""The operators that PyTorch's own gradient clipping lacks for sparse tensors.

Lightning and Hugging Face's Trainer call `torch.nn.utils.clip_grad_norm_` themselves, the latter
even when clipping is off. These kernels serve only calls that would otherwise raise.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fastcnn.optim.clip import without_repeats
from fastcnn.torch_private import rows_and_values


@cache
def register() -> torch.library.Library:
    """The kernels last as long as the result, which the cache keeps."""
    library = torch.library.Library("aten", "IMPL")
    kernels: dict[str, Callable[..., Tensor]] = {
        "linalg_vector_norm": _vector_norm,
        "clamp_": _clamp_,
        "clamp_min_": _clamp_,
        "clamp_max_": lambda x, max: _clamp_(x, None, max),
    }
    for name, kernel in kernels.items():
        for key in ("SparseCPU", "SparseCUDA"):
            library.impl(name, kernel, key)
    return library


def _own_values(x: Tensor) -> Tensor:
    """Store the same tensor without repeats, in memory that no other gradient shares."""
    return rows_and_values(x.copy_(without_repeats(x)))[1]


def _vector_norm(
    x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    if dim is not None or keepdim or not ord > 0:
        raise NotImplementedError(
            "a sparse tensor has only a norm of positive order over all of it"
        )
    values = _own_values(x)
    return torch.linalg.vector_norm(
        values if values.numel() else values.new_zeros(1), ord, dtype=dtype
    )


def _clamp_(x: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    if (min or 0) > 0 or (max or 0) < 0:
        raise NotImplementedError("a sparse tensor can only be clamped to a range that holds 0")
    _own_values(x).clamp_(min, max)
    return x
