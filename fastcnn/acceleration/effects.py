"""What a PyTorch function does with its tensors, apart from computing a result."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastcnn.acceleration.deferred import Node, tensors_in
from fastcnn.acceleration.rules import RULES, lookups, views
from fastcnn.acceleration.rules.table import Func, functions

# These ask only for what a deferred tensor has.
QUERIES = functions(
    "size shape dim ndim ndimension numel nelement __len__ dtype device layout get_device "
    "is_cuda is_cpu is_sparse is_nested is_floating_point is_complex element_size"
)
# These use only the shape, dtype and device of the argument at this position.
IMITATED = {
    **dict.fromkeys(functions("new_zeros new_ones new_full new_empty new_tensor"), 0),
    **dict.fromkeys(functions("zeros_like ones_like full_like"), 0),
    **dict.fromkeys(functions("expand_as view_as reshape_as type_as to"), 1),
}
VIEWS = {func for func, rule in RULES.items() if rule in (views.view, lookups.detach)}
VIEWS |= functions("contiguous")
JOINS = functions("cat concat concatenate stack")
IN_PLACE = {func for func in RULES if func.__name__.endswith("_") and func.__name__[-2] != "_"}
_OPERATORS = "setitem set iadd isub imul itruediv idiv ifloordiv imod ipow iand ior ixor"
_WRITERS = {f"__{name}__" for name in f"{_OPERATORS} ilshift irshift array dlpack".split()}
_WRITERS |= {"numpy", "data_ptr", "untyped_storage", "storage"}  # these let others write


def is_ordinary(tensor: Any) -> bool:
    plain = type(tensor) is Tensor or type(tensor) is nn.Parameter
    return plain and tensor.layout is torch.strided and not tensor.is_nested


def with_stand_in(func: Func, args: Sequence[Any], nodes: list[Node]) -> Sequence[Any] | None:
    """Arguments without the described tensor, for a function that does not read its values."""
    at = IMITATED[func]
    if at >= len(args) or len(nodes) != 1 or nodes[0].tensor() is not args[at]:
        return None
    shape, dtype, device = nodes[0].description[:3]
    return *args[:at], torch.empty((), dtype=dtype, device=device).expand(shape), *args[at + 1 :]


@cache
def _writes_first(name: str) -> bool:
    name = name.partition(".")[0]  # an operator's ends in its overload
    return (name.endswith("_") and not name.endswith("__")) or name in _WRITERS


def written(func: Func, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call may change."""
    if "out" in kwargs:
        return tensors_in([kwargs["out"]])
    if _writes_first(getattr(func, "__name__", "")) or kwargs.get("inplace"):
        return tensors_in(args[:1] or kwargs.values())
    if kwargs.get("max_norm") is not None:  # a lookup, which rescales its table
        return tensors_in(args[1:2])
    if func is F.batch_norm and kwargs["training"]:
        return tensors_in(args[1:3])
    return []


def memory_of(tensor: Tensor) -> int:
    """Equal for tensors that may overlap."""
    return id(tensor.untyped_storage())
