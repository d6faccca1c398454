"""Tensors that have not been computed yet, and the steps that would compute them."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fastcnn import torch_private
from fastcnn.acceleration.descriptions import Description

_GRADIENT_QUERIES = (Tensor.retain_grad, Tensor.register_hook, torch.autograd.grad)


def changed_course(what: str) -> RuntimeError:
    return RuntimeError(
        f"fastcnn.accelerate skipped a tensor that earlier calls only pooled, but this one {what}. "
        "If repeated, the call will run as written. To avoid this error, choose such a path by a "
        "bool argument or attribute, or take it under fastcnn.use_backend('reference')"
    )


def filled(pattern: Iterable[Any], fill: Callable[["Node"], Any]) -> list[Any]:
    """Arguments with something else in the place of their nodes."""
    found = []
    for item in pattern:
        if (kind := type(item)) is Node:
            item = fill(item)
        elif kind is list or kind is tuple:
            item = kind(filled(item, fill))
        found.append(item)
    return found


def tensors_in(items: Iterable[Any]) -> list[Tensor]:
    """Those among the items, and in their nested lists, tuples and dicts."""
    found = []
    for item in items:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, (tuple, list)):
            found += tensors_in(item)
        elif type(item) is dict:
            found += tensors_in(item.values())
    return found


class Modes(NamedTuple):
    """The settings that a step's result depends on."""

    grad: bool
    autocast: torch.dtype | None

    @staticmethod
    def now(device: torch.device) -> "Modes":
        if not torch_private.under_any_autocast():
            return _WITHOUT_AUTOCAST[torch.is_grad_enabled()]
        casts = device.type != "meta" and torch.is_autocast_enabled(device.type)
        return Modes(
            torch.is_grad_enabled(), torch.get_autocast_dtype(device.type) if casts else None
        )

    def run(
        self, device: torch.device, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self == Modes.now(device):
            return function(*args, **kwargs)
        autocast = torch.autocast(device.type, self.autocast, self.autocast is not None)
        with autocast, torch.set_grad_enabled(self.grad):
            return function(*args, **kwargs)


_WITHOUT_AUTOCAST = (Modes(False, None), Modes(True, None))


class Memory:
    """Is shared by the nodes that may be views of each other."""

    edits = 0


class Node:
    """What is known of one tensor that the model's code was given."""

    def __init__(self, modes: Modes, memory: Memory) -> None:
        self.modes, self.memory = modes, memory

    def of(
        self, tensor: Tensor, description: Description, requires_grad: bool, reads: list[Tensor]
    ) -> "Node":
        self.tensor = weakref.ref(tensor)  # dead once the model's code cannot reach it
        self.description, self.requires_grad = description, requires_grad
        self.reads = reads  # the ordinary tensors that it is made from
        self.edits = self.memory.edits  # how many the description knows of
        self.value: Any = None
        return self

    def is_open(self) -> bool:
        """Whether the model's code may yet use the tensor, and its description still matters."""
        return self.value is None and self.tensor() is not None

    def is_deferred(self) -> bool:
        return type(self.tensor()) is Deferred

    def edit(self, description: Description, requires_grad: bool, reads: list[Tensor]) -> None:
        """The tensor is changed in place, which outdates the descriptions of its other views."""
        self.description, self.requires_grad, self.reads = description, requires_grad, reads
        self.edits = self.memory.edits = self.edits + 1

    def settle(self, value: Tensor, bypassed: bool = False) -> None:
        """Turn the deferred tensor, wherever it is held, into `value`."""
        if isinstance(tensor := self.tensor(), Deferred):
            del tensor.owner
            torch_private.become(tensor, value, Bypassed if bypassed else Tensor)
            value = tensor
        self.value = value


class Postponed(NamedTuple):
    """A call, with nodes in the place of its deferred tensors."""

    func: Callable[..., Any]
    pattern: list[Any]
    kwargs: dict[str, Any]
    modes: Modes
    device: torch.device
    results: list[Node]  # none, if it works in place

    def outputs(self, value_of: Callable[[Node], Tensor]) -> Iterable[tuple[Node, Tensor]]:
        args = filled(self.pattern, value_of)
        found = self.modes.run(self.device, self.func, *args, **self.kwargs)
        if found is args[0]:  # as from `contiguous`
            found = self.modes.run(self.device, found.view_as, found)
        return zip(self.results, found if isinstance(found, tuple) else [found], strict=False)

    def run(self, bypassed: bool = False) -> None:
        for node, value in self.outputs(lambda node: node.value):
            if node.value is None:  # else the fused op gave it
                node.settle(value, bypassed and node.requires_grad)


class Owner(Protocol):
    def compute_all(self) -> None:
        """Turn every deferred tensor into an ordinary one."""

    def preview(self, tensor: Tensor) -> tuple[Tensor, bool]:
        """The values of a tensor that stays deferred, and whether it needs gradients."""


class Deferred(Tensor):
    """Has a shape, dtype and device, and no memory.

    The methods here serve only where no `Call` is listening: in another thread, or in C++.
    """

    owner: Owner

    @staticmethod
    def like(description: Description, owner: Owner) -> "Deferred":
        shape, dtype, device = description.shape, description.dtype, description.device
        tensor = torch_private.tensor_without_memory(Deferred, shape, dtype, device)
        tensor.owner = owner
        return tensor

    @classmethod
    @torch_private.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in tensors_in((args, kwargs)):
            if isinstance(tensor, Deferred):
                tensor.owner.compute_all()
        return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """The C++ caller holds on to the tensor, so it cannot become another now."""

        def previewed(item: Any) -> Any:
            if isinstance(item, list):
                return list(map(previewed, item))
            if not isinstance(item, Deferred):
                return item
            values, requires_grad = item.owner.preview(item)
            loses_gradient = requires_grad and func is not torch.ops.aten.detach.default
            if loses_gradient and torch.is_grad_enabled():
                raise changed_course(f"passes it to {func} from C++")
            return values

        return func(
            *map(previewed, args), **{key: previewed(v) for key, v in (kwargs or {}).items()}
        )


class Bypassed(Tensor):
    """Has the right values and gradients of its own, but the fused op did not go through it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        asked = kwargs.get("inputs") if func is not torch.autograd.grad else args[1]
        if func in _GRADIENT_QUERIES[:2] or (asked and any(type(t) is cls for t in asked)):
            raise changed_course("keeps it and asks for its gradient")
        with torch_private.subclasses_ignored():
            return func(*args, **kwargs)
