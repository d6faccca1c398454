"""Follows one call of a model, function by function."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastcnn import torch_private
from fastcnn.acceleration import effects
from fastcnn.acceleration.deferred import (
    Deferred,
    Memory,
    Modes,
    Node,
    Postponed,
    changed_course,
    mapped,
    tensors_in,
)
from fastcnn.acceleration.descriptions import (
    DESCRIPTIONS,
    Description,
    Obstacle,
    Pooled,
    Positions,
    Scores,
    Site,
    Text,
)
from fastcnn.acceleration.fusion import Kernels
from fastcnn.acceleration.plan import Findings, Plan
from fastcnn.acceleration.replacements import faster_twin
from fastcnn.acceleration.rules import RULES
from fastcnn.acceleration.rules.table import Func, functions, name_of, needs_values
from fastcnn.acceleration.tape import Tape

_STARTS = {F.embedding: "lookup", **dict.fromkeys(functions("conv1d conv2d conv3d"), "convolution")}


class _Step(NamedTuple):
    """One function that the model calls, with its tensors sorted into described ones and others."""

    func: Func
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    nodes: list[Node]
    reads: list[Tensor]

    def site(self) -> Site | None:
        if self.func not in _STARTS:
            return None
        weight = self.args[1] if len(self.args) > 1 else self.kwargs["weight"]
        return Site.of(_STARTS[self.func], weight) if effects.is_ordinary(weight) else None


class Call(TorchFunctionMode):
    """Describes each tensor that it can, and defers it if the plan says that this is safe.

    A described tensor that is not deferred is *watched*: it is computed as written, and the
    findings say whether it could have been deferred. Without gradients, deferring in vain does no
    harm, so then a plan's first call defers everything.
    """

    def __init__(self, plan: Plan, kernels: Kernels) -> None:
        super().__init__()
        self.findings = Findings()
        self._plan, self._kernels, self._tape = plan, kernels, Tape(kernels)
        self._nodes: dict[int, Node] = {}  # by the id of their tensors
        self._context = torch_private.autograd_context()
        self._defers_all = plan.calls == 1 and not torch.is_grad_enabled()

    def __torch_function__(self, func: Func, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in effects.QUERIES and Deferred not in types:
            return func(*args, **kwargs)
        if not self._nodes and func not in _STARTS:
            return self._run(func, args, kwargs)
        if not args and "input" in kwargs:
            kwargs = dict(kwargs)
            args = (kwargs.pop("input"),)
        step = _Step(func, args, kwargs, [], [])
        for tensor in tensors_in((*args, *kwargs.values())):
            if node := self._node_of(tensor):
                step.nodes.append(node)
            else:
                step.reads.append(tensor)
        if step.nodes or func in _STARTS:
            return self._follow(step)
        return self._run(func, args, kwargs)

    def finish(self) -> None:
        """Compute the tensors that outlive the call."""
        self._tape.fuse()
        kept = [node for node in self._nodes.values() if node.is_open()]
        self._give_up(kept, "the model keeps or returns its output")

    def release(self, arguments: Iterable[Any], reason: str) -> None:
        """Compute tensors that are about to go where this call cannot follow."""
        self._give_up([node for t in tensors_in(arguments) if (node := self._node_of(t))], reason)

    def preview(self, tensor: Tensor) -> tuple[Tensor, bool]:
        node = self._nodes[id(tensor)]
        self.findings.urgent |= node.description.sites
        self._blame([node], "C++ code takes its output")
        return self._tape.preview(node), node.requires_grad

    def _node_of(self, tensor: Any) -> Node | None:
        node = self._nodes.get(id(tensor))
        return node if node and node.value is None and node.tensor() is tensor else None

    def _follow(self, step: _Step) -> Any:
        func, args, kwargs, nodes, _ = step
        if func in effects.QUERIES:
            with torch_private.subclasses_ignored():
                return func(*args, **kwargs)
        if torch_private.autograd_context() != self._context:
            return self._run_out_of_sight(step)
        if (imitation := effects.with_stand_in(func, args, nodes)) is not None:
            return func(*imitation, **kwargs)
        site = step.site()
        if site is not None and self._plan.ignores(site):
            self._give_up(nodes, "a convolution that runs as written reads it")
            return self._run(func, args, kwargs)
        try:
            described, modes = self._describe(step)
        except Obstacle as obstacle:
            described, reason = None, str(obstacle)
        if described is None:
            self._give_up(nodes, reason)
            if func in _STARTS and nodes:  # it may still be fused, on the values
                return self.__torch_function__(func, (), args, kwargs)
            if site is not None:
                self.findings.obstacles.setdefault(site, reason)
            return self._run(func, args, kwargs)
        if nodes and described is nodes[0].description:
            return args[0]

        deferred = [node.is_deferred() for node in nodes]
        defers = all(deferred) if site is None else self._defers_all or site in self._plan.proven
        if any(deferred) and not defers:
            self.compute_all()
            return self.__torch_function__(func, (), args, kwargs)
        if defers and not all(deferred):  # a deferred convolution of a watched text
            floats = _unlinked(args[0])
            step = _Step(func, (floats, *args[1:]), kwargs, [], [*step.reads, floats])
            described = self._describe(step)[0]._replace(sites=described.sites)
        if defers and site is not None:
            self.findings.deferred.add(site)
        return self._take(step, described, modes, defers)

    def _describe(self, step: _Step) -> tuple[Any, Modes]:
        func, args, kwargs, nodes, reads = step
        if (rule := RULES.get(func)) is None or not args:
            raise needs_values(func)
        if not all(map(effects.is_ordinary, reads)):
            raise Obstacle(f"{name_of(func)} is given a special kind of tensor")
        modes = Modes.now((nodes[0].description if nodes else reads[0]).device.type)
        for node in nodes:
            if node.edits != node.memory.edits:
                raise Obstacle("its output is changed in place through another view")
            if type(node.description) is Text:  # autocast does not touch it
                same = modes.grad == node.modes.grad or not node.requires_grad
            else:
                same = modes == node.modes
            if not same or type(node.description) is Positions:
                raise needs_values(func)
        if kwargs and any(map(self._node_of, tensors_in(kwargs.values()))):
            raise needs_values(func)
        try:
            return rule(func, *mapped(self._description_or_self, args), **kwargs), modes
        except TypeError:  # arguments that the rule does not know
            raise needs_values(func) from None

    def _description_or_self(self, item: Any) -> Any:
        return node.description if (node := self._node_of(item)) else item

    def _take(self, step: _Step, described: Any, modes: Modes, defers: bool) -> Any:
        """Defer or watch a step. `described` is a description, or a named tuple of them."""
        func, args, kwargs, nodes, reads = step
        is_single = type(described) in DESCRIPTIONS
        descriptions: list[Description] = [described] if is_single else list(described)
        requires_grad = modes.grad and any(t.requires_grad for t in reads)
        for node in nodes:
            requires_grad |= modes.grad and node.requires_grad
            reads += node.reads
        results: list[Node] = []
        if effects.works_in_place(func, kwargs):
            found = args[0] if defers else self._run(func, args, kwargs)
            nodes[0].edit(described, requires_grad, reads)
        else:
            tensors: list[Tensor]
            if defers:
                tensors = [Deferred.like(one, self) for one in descriptions]
            else:
                found = func(
                    *mapped(lambda t: _unlinked(t) if self._node_of(t) else t, args), **kwargs
                )
                tensors = list(map(_unlinked, [found] if is_single else found))
            found = tensors[0] if is_single else type(described)(tensors)
            for description, tensor in zip(descriptions, tensors, strict=True):
                memory = nodes[0].memory if func in effects.VIEWS else Memory()
                results.append(Node(description, tensor, modes, requires_grad, reads, memory))
                self._nodes[id(tensor)] = results[-1]
        first = descriptions[0]
        if defers:
            recorded = mapped(lambda item: self._node_of(item) or item, args)
            self._tape.add(Postponed(func, recorded, kwargs, modes, results), first)
        if type(first) is Pooled and first.scores is not None:
            self.findings.pooled |= first.sites
            if not self._plan.urgent.isdisjoint(first.sites):
                self._tape.fuse()
        return found

    def _run(self, func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call a function on ordinary tensors."""
        if changed := effects.written(func, args, kwargs):
            self._before_writing(changed, f"{name_of(func)} changes its input before the max")
        if (found := faster_twin(func, args, kwargs)) is not None:
            self.findings.norms += func is F.local_response_norm
            return found
        return func(*args, **kwargs)

    def _before_writing(self, tensors: list[Tensor], reason: str) -> None:
        memories = {effects.memory_of(tensor) for tensor in tensors if effects.is_ordinary(tensor)}
        readers = [
            node
            for node in self._nodes.values()
            if node.is_open() and not memories.isdisjoint(map(effects.memory_of, node.reads))
        ]
        if readers:
            self._tape.fuse()
            self._give_up([node for node in readers if node.is_open()], reason)
        self._kernels.before_writing(memories)

    def _run_out_of_sight(self, step: _Step) -> Any:
        """Autograd has already taken hold of these tensors, or will run this function again."""
        func, args, kwargs, nodes, _ = step
        in_function = not (torch.is_grad_enabled() or torch.is_inference_mode_enabled())
        lost = in_function and any(node.requires_grad and node.is_deferred() for node in nodes)
        self.findings.urgent.update(*(node.description.sites for node in nodes))
        self._give_up(nodes, "an autograd function, backward hook or checkpoint takes its output")
        if lost:
            raise changed_course("passes it to a custom autograd function")
        return func(*args, **kwargs)

    def _blame(self, nodes: list[Node], reason: str) -> None:
        """Needing a tensor is held against its sites, unless it is made of maxima."""
        for description in (node.description for node in nodes):
            why = "the max's indices are used" if type(description) is Positions else reason
            for site in () if type(description) is Pooled else description.sites:
                self.findings.obstacles.setdefault(site, why)

    def _give_up(self, nodes: list[Node], reason: str) -> None:
        """Make these ordinary tensors."""
        self._blame(nodes, reason)
        for node in nodes:
            self._nodes.pop(id(node.tensor()), None)
        deferred = {type(node.description) for node in nodes if node.is_deferred()}
        if deferred == {Pooled}:
            self._tape.fuse()
        elif deferred:
            self.compute_all()

    def compute_all(self) -> None:
        self.findings.interrupted |= any(
            type(node.description) is Scores
            and node.is_deferred()
            and self.findings.obstacles.keys().isdisjoint(node.description.sites)
            for node in self._nodes.values()
        )
        if self._defers_all and all(site.kind == "lookup" for site in self.findings.obstacles):
            self._tape.fuse()  # as later calls will
        self._tape.run_as_written()


def _unlinked(tensor: Tensor) -> Tensor:
    """A view that passes gradients on, but does not keep another view alive.

    A watched tensor is such a view, and the next step is given another. So autograd never holds it,
    and it outlives the call only if the model keeps it.
    """
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach()
