"""PyTorch functions that have a faster twin, which needs nothing to be deferred."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcnn import backends, functional
from fastcnn.acceleration.effects import is_ordinary
from fastcnn.acceleration.rules.table import Func
from fastcnn.arguments.checks import FLOAT_DTYPES
from fastcnn.modules.dropout import dropout


def faster_twin(func: Func, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The function's result, or None if it has no twin for these arguments."""
    if func is F.local_response_norm and _norm_suits(*args, **kwargs):
        return functional.local_response_norm(*args, **kwargs)
    if func is F.dropout and _dropout_suits(*args, **kwargs):
        return dropout(args[0], kwargs["p"])
    return None


def _norm_suits(x: Tensor, size: int, **constants: float) -> bool:
    """Whether the result would have PyTorch's type and layout."""
    return (
        is_ordinary(x)
        and x.dtype in FLOAT_DTYPES
        and x.dim() >= 3
        and type(size) is int
        and size >= 1
        and all(type(value) in (int, float) for value in constants.values())
        and (x.dtype.itemsize >= 4 or not torch.is_autocast_enabled(x.device.type))
        and (x.is_contiguous() or x.movedim(1, -1).is_contiguous())
        and backends.choose(x.device.type, x.dtype) != backends.REFERENCE
    )


def _dropout_suits(x: Tensor, p: float, training: bool, inplace: bool) -> bool:
    return training and not inplace and 0 < p < 1 and is_ordinary(x) and x.dtype in FLOAT_DTYPES
