"""Tensors that have not been computed yet, and the steps that would compute them."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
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


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to the items of nested lists, tuples and dicts."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([mapped(function, item) for item in value])
    if kind is dict:
        return {key: mapped(function, item) for key, item in value.items()}
    return function(value)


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
    device_type: str
    autocast: torch.dtype | None

    @classmethod
    def now(cls, device_type: str) -> "Modes":
        casts = device_type != "meta" and torch.is_autocast_enabled(device_type)
        dtype = torch.get_autocast_dtype(device_type) if casts else None
        return cls(torch.is_grad_enabled(), device_type, dtype)

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self == Modes.now(self.device_type):
            return function(*args, **kwargs)
        with self._restored():
            return function(*args, **kwargs)

    @contextmanager
    def _restored(self) -> Iterator[None]:
        casts = self.autocast is not None
        with (
            torch.autocast(self.device_type, self.autocast, casts),
            torch.set_grad_enabled(self.grad),
        ):
            yield


class Memory:
    """Is shared by the nodes that may be views of each other."""

    edits = 0


class Node:
    """What is known of one tensor that the model's code was given."""

    __slots__ = (
        "description",
        "edits",
        "memory",
        "modes",
        "reads",
        "requires_grad",
        "tensor",
        "value",
    )

    def __init__(
        self,
        description: Description,
        tensor: Tensor,
        modes: Modes,
        requires_grad: bool,
        reads: list[Tensor],
        memory: Memory,
    ) -> None:
        self.description, self.modes, self.requires_grad = description, modes, requires_grad
        self.tensor = weakref.ref(tensor)  # dead once the model's code cannot reach it
        self.reads = reads  # the ordinary tensors that it is made from
        self.memory, self.edits = memory, memory.edits  # how many the description knows of
        self.value: Any = None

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
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    modes: Modes
    results: list[Node]  # none, if it works in place

    def outputs(self, value_of: Callable[[Node], Tensor]) -> Iterable[tuple[Node, Tensor]]:
        args = mapped(lambda item: value_of(item) if type(item) is Node else item, self.args)
        found = self.modes.run(self.func, *args, **self.kwargs)
        if found is args[0]:  # as from `contiguous`
            found = self.modes.run(found.view_as, found)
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
        tensor = torch_private.tensor_without_memory(Deferred, *description[:3])
        tensor.owner = owner
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in tensors_in((args, kwargs)):
            if isinstance(tensor, Deferred):
                tensor.owner.compute_all()
        return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """The C++ caller holds on to the tensor, so it cannot become another now."""

        def previewed(item: Any) -> Any:
            if not isinstance(item, Deferred):
                return item
            values, requires_grad = item.owner.preview(item)
            loses_gradient = requires_grad and func is not torch.ops.aten.detach.default
            if loses_gradient and torch.is_grad_enabled():
                raise changed_course(f"passes it to {func} from C++")
            return values

        return func(*mapped(previewed, args), **mapped(previewed, kwargs or {}))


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
