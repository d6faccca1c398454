"""Follows one call of a model, function by function."""

from collections.abc import Iterable, Set
from contextlib import nullcontext
from operator import attrgetter
from typing import Any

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
    filled,
    tensors_in,
)
from fastcnn.acceleration.descriptions import (
    DESCRIPTIONS,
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
from fastcnn.acceleration.rules.table import Func, name_of, needs_values
from fastcnn.acceleration.script import Line, Script
from fastcnn.acceleration.step import STARTS, Step
from fastcnn.acceleration.tape import Tape
from fastcnn.arguments.checks import is_capturing
from fastcnn.modules.layers import fused_features

_NOTHING = nullcontext()
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_description = attrgetter("description")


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
        self._pool = plan.scripts
        self._scripts: list[Script] = []  # taken from there
        self._script: Script | None = None  # the one that is being repeated or written
        self._written: set[int] = set()  # by `effects.memory_of`
        self._tables: dict[Site, Tensor] = {}  # that a fused backward pass would read
        self._unused: set[Node] = set()  # watched maxima that no step has taken yet
        self._context = torch_private.autograd_context()
        self._defers_all = plan.calls == 1 and not torch.is_grad_enabled()

    def __torch_function__(self, func: Func, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # a part of the model that is compiled on its own
            return func(*args, **kwargs)
        if func in effects.QUERIES:
            with torch_private.subclasses_ignored() if Deferred in types else _NOTHING:
                return func(*args, **kwargs)
        if not self._nodes and func not in STARTS:
            return self._run(func, args, kwargs)
        if not args and "input" in kwargs:
            kwargs = dict(kwargs)
            args = (kwargs.pop("input"),)
        in_sight = torch_private.autograd_context() == self._context
        if in_sight and func is F.embedding:
            args = (self._scripted(*args), args[1])
        if in_sight and self._script and (line := self._script.next_line(func, args, kwargs)):
            return self._play(line)
        step = Step(func, args, kwargs, self._nodes)
        if not step.nodes and func not in STARTS:
            return self._run(func, args, kwargs)
        self._unused.difference_update(step.nodes)
        if not in_sight:
            return self._run_out_of_sight(step)
        if func in effects.IMITATED and (others := effects.with_stand_in(func, args, step.nodes)):
            return func(*others, **kwargs)
        return self._start(step) if func in STARTS else self._continue(step)

    def finish(self) -> None:
        """Compute the tensors that outlive the call."""
        self._fuse()
        kept = [node for node in self._nodes.values() if node.is_open()]
        self._give_up(kept, "the model keeps or returns its output")
        for node in self._unused.difference(kept):  # compiled code or C++ may have taken it
            self.findings.urgent |= node.description.sites
        for site, table in self._tables.items():
            if self._written and effects.memory_of(table) in self._written:
                self.findings.obstacles.setdefault(site, "forward changes its table in place")
        # Autograd may keep the stand-in of a lookup that ran as written.
        if self._plan.proven.isdisjoint(self.findings.obstacles):
            for script in self._scripts:
                self._pool.put_back(script)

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

    def _scripted(self, ids: Tensor, table: Tensor) -> Tensor:
        """The ids of a lookup as its script knows them. It opens one, if none is open."""
        site = Site.of("lookup", table)
        if not site.parameter or site not in self._plan.proven:
            return ids
        if self._script is None and effects.is_ordinary(ids) and not is_capturing(ids):
            self._script = self._pool.take(ids, site)
            self._scripts += filter(None, [self._script])
        return self._script.stand_in if self._script and self._script.ids is ids else ids

    def _start(self, step: Step) -> Any:
        """A lookup or a convolution, which the plan decides about."""
        site, nodes = step.site(), step.nodes
        if site is None or self._plan.ignores(site):
            self._give_up(
                nodes, f"{name_of(step.func)} runs as written, and needs its whole output"
            )
            return self._run(step.func, step.args, step.kwargs)
        described = self._describe(step)
        defers = self._defers_all or site in self._plan.proven
        if type(described) is str:
            if not nodes:
                self.findings.obstacles.setdefault(site, described)
                return self._run(step.func, step.args, step.kwargs)
            self._give_up(nodes, described)  # it may still be fused, on the values
            return self._start(Step(step.func, step.args, step.kwargs, self._nodes))
        if nodes and nodes[0].is_deferred() != defers:
            if not defers:
                self.compute_all()
                return self._start(Step(step.func, step.args, step.kwargs, self._nodes))
            step = Step(step.func, (_unlinked(step.args[0]), *step.args[1:]), step.kwargs, {})
            described = self._describe(step)._replace(sites=described.sites)
        return self._take(step, described, defers, site)

    def _continue(self, step: Step) -> Any:
        """Any other function of described tensors."""
        described, nodes = self._describe(step), step.nodes
        if described is nodes[0].description:
            return step.args[0]
        defers = nodes[0].is_deferred()
        if type(described) is str:
            self._give_up(nodes, described, joins=step.func in effects.JOINS)
        elif len(nodes) > 1 and any(node.is_deferred() != defers for node in nodes):
            self.compute_all()
        else:
            return self._take(step, described, defers)
        return self._run(step.func, step.args, step.kwargs)

    def _describe(self, step: Step) -> Any:
        """What the step's rule gives, or else the obstacle in words."""
        func, nodes = step.func, step.nodes
        if (rule := RULES.get(func)) is None or not step.args or step.takes_keyword_nodes:
            return str(needs_values(func))
        if step.reads and not all(map(effects.is_ordinary, step.reads)):
            return f"{name_of(func)} is given a special kind of tensor"
        step.modes = modes = Modes.now((nodes[0].description if nodes else step.reads[0]).device)
        for node in nodes:
            kind = type(node.description)
            if node.edits != node.memory.edits:
                return "its output is changed in place through another view"
            # Autocast does not touch a text.
            unmoved = kind is Text and (modes.grad == node.modes.grad or not node.requires_grad)
            if kind is Positions or not (unmoved or modes == node.modes):
                return str(needs_values(func))
        options = {_NUMPY_NAMES.get(name, name): value for name, value in step.kwargs.items()}
        try:
            return rule(func, *filled(step.pattern, _description), **options)
        except Obstacle as obstacle:
            return str(obstacle)
        except TypeError:  # arguments that the rule does not know
            return str(needs_values(func))

    def _take(self, step: Step, described: Any, defers: bool, site: Site | None = None) -> Any:
        """Defer or watch a step. `described` is a description, or a named tuple of them."""
        func, modes, reads = step.func, step.modes, step.reads
        requires_grad = modes.grad and any(t.requires_grad for t in reads)
        for node in step.nodes:
            requires_grad |= modes.grad and node.requires_grad
            reads = reads + node.reads if reads else node.reads
        descriptions = [described] if type(described) in DESCRIPTIONS else described
        results = []
        if func not in effects.IN_PLACE and not step.kwargs.get("inplace"):
            memory = step.nodes[0].memory if func in effects.VIEWS else Memory()
            results = [Node(modes, memory) for _ in descriptions]
        settings = (modes, descriptions[0].device)
        postponed = Postponed(func, step.pattern, step.kwargs, *settings, results)
        line = Line(postponed, described, requires_grad, reads, site)
        if self._script and not (defers and self._script.record(line, step.nodes, step.reads)):
            self._script = None
        if defers:
            return self._play(line)
        if results:
            if type(descriptions[0]) is Pooled:
                self._unused.add(results[0])
            return self._play(line, self._watched(step))
        return self._play(line, [self._run(func, step.args, step.kwargs)])

    def _play(self, line: Line, watched: list[Tensor] | None = None) -> Any:
        """Note a step's results, which are deferred unless they are given."""
        step, described, requires_grad, reads, site = line
        first = described
        if not step.results:
            step.pattern[0].edit(described, requires_grad, reads)
            found = step.pattern[0].tensor()
        elif len(step.results) == 1:
            found = watched[0] if watched else Deferred.like(described, self)
            self._nodes[id(found)] = step.results[0].of(found, described, requires_grad, reads)
        else:
            first = described[0]
            found = type(described)(watched or [Deferred.like(one, self) for one in described])
            for node, tensor, one in zip(step.results, found, described, strict=True):
                self._nodes[id(tensor)] = node.of(tensor, one, requires_grad, reads)
        if watched is None:
            self._tape.add(step, first)
        if site is not None:
            if watched is None:
                self.findings.deferred.add(site)
            if step.func is F.embedding and step.modes.grad:
                self._tables[site] = step.pattern[1]
        if type(first) is Pooled and first.scores is not None:
            self.findings.pooled |= first.sites
            if not self._plan.urgent.isdisjoint(first.sites):
                self._fuse()
        return found

    def _watched(self, step: Step) -> list[Tensor]:
        args = filled(step.pattern, lambda node: _unlinked(node.tensor()))
        found = step.func(*args, **step.kwargs)
        return list(map(_unlinked, found if isinstance(found, tuple) else [found]))

    def _run(self, func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call a function on ordinary tensors."""
        if changed := effects.written(func, args, kwargs):
            self._before_writing(changed, f"{name_of(func)} changes its input before the max")
        if func is fused_features:
            self.findings.has_fused_parts = True
            return self._kernels.of_layers(*args, **kwargs)
        if (found := faster_twin(func, args, kwargs)) is not None:
            self.findings.norms += func is F.local_response_norm
            return found
        return func(*args, **kwargs)

    def _before_writing(self, tensors: list[Tensor], reason: str) -> None:
        memories = {effects.memory_of(tensor) for tensor in tensors if effects.is_ordinary(tensor)}
        self._written |= memories
        readers = [
            node
            for node in self._nodes.values()
            if node.is_open() and not memories.isdisjoint(map(effects.memory_of, node.reads))
        ]
        if readers:
            self._fuse()
            self._give_up([node for node in readers if node.is_open()], reason)
        self._kernels.before_writing(memories)

    def _run_out_of_sight(self, step: Step) -> Any:
        """Autograd has already taken hold of these tensors, or will run this function again."""
        nodes = step.nodes
        in_function = not (torch.is_grad_enabled() or torch.is_inference_mode_enabled())
        lost = in_function and any(node.requires_grad and node.is_deferred() for node in nodes)
        self.findings.urgent.update(*(node.description.sites for node in nodes))
        self._give_up(nodes, "an autograd function, backward hook or checkpoint takes its output")
        if lost:
            raise changed_course("passes it to a custom autograd function")
        return step.func(*step.args, **step.kwargs)

    def _blame(self, nodes: list[Node], reason: str) -> None:
        """Needing a tensor is held against its sites, unless it is made of maxima."""
        for description in (node.description for node in nodes):
            why = "the max's indices are used" if type(description) is Positions else reason
            for site in () if type(description) is Pooled else description.sites:
                self.findings.obstacles.setdefault(site, why)

    def _give_up(self, nodes: list[Node], reason: str, joins: bool = False) -> None:
        """Make these ordinary tensors, for a step that `joins` them into one, or any other."""
        self._blame(nodes, reason)
        for node in nodes:
            self._nodes.pop(id(node.tensor()), None)
        deferred = {type(node.description) for node in nodes if node.is_deferred()}
        if deferred == {Pooled}:
            self._fuse({site for node in nodes if joins for site in node.description.sites})
        elif deferred:
            self.compute_all()

    def _fuse(self, joined: Set[Site] = frozenset()) -> None:
        self._script = None
        self._tape.fuse(joined)

    def compute_all(self) -> None:
        self._script, self._scripts = None, []  # autograd may keep their stand-ins
        self.findings.interrupted |= any(
            type(node.description) is Scores
            and node.is_deferred()
            and self.findings.obstacles.keys().isdisjoint(node.description.sites)
            for node in self._nodes.values()
        )
        if self._defers_all and all(site.kind == "lookup" for site in self.findings.obstacles):
            self._fuse()  # as later calls will
        self._tape.run_as_written()


def _unlinked(tensor: Any) -> Tensor:
    """A view that passes gradients on, but does not keep another view alive.

    A watched tensor is such a view, and the next step is given another. So autograd never holds it,
    and it outlives the call only if the model keeps it.
    """
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach()
