"""The deferred steps of an earlier call, so that a call that repeats them need not describe them.

Describing takes twice as long as all else that is done for a step, and for one text far longer than
the kernels do.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastcnn.acceleration.deferred import Modes, Node, Postponed
from fastcnn.acceleration.descriptions import Pooled, Site, Text
from fastcnn.acceleration.rules.monotone import CLAMPS
from fastcnn.acceleration.rules.table import functions
from fastcnn.acceleration.step import TRIVIAL

_MOST_KINDS = 512  # of ids for one plan; each takes about 20 KB, and keeps its last ids


class Line(NamedTuple):
    """A step, and all that was worked out about it."""

    step: Postponed
    described: Any  # a description, or a named tuple of them
    requires_grad: bool
    reads: list[Tensor]
    site: Site | None


def _traits(tensors: Sequence[Tensor]) -> list[Any]:
    """What rules depend on, and `to()` or `requires_grad_()` change in a parameter."""
    return [(t.shape, t.dtype, t.device, t.requires_grad) for t in tensors]


def _matches(args: Sequence[Any], pattern: Sequence[Any]) -> bool:
    if len(args) != len(pattern):
        return False
    for item, wanted in zip(args, pattern):  # noqa: B905 (strict would double the time)
        if item is wanted:
            continue
        if (kind := type(wanted)) is Node:
            same = wanted.tensor() is item
        elif kind is not type(item) or isinstance(item, Tensor):
            same = False
        else:
            same = _matches(item, wanted) if kind is tuple or kind is list else item == wanted
        if not same:
            return False
    return True


class Script:
    """The steps from a lookup on, for as long as they depend on no tensor's values.

    Its nodes and descriptions are used again as they are, so one call has it at a time. They know
    the ids as `stand_in`, which shares the memory of each call's ids.
    """

    def __init__(self, key: Hashable, ids: Tensor) -> None:
        self.key = key
        with torch.inference_mode(ids.is_inference()):
            self.stand_in = ids.data
        self.ids: Tensor | None = ids
        self._lines: list[tuple[Line, list[Tensor], list[Any]]] = []
        self._position = 0

    def rewind(self, ids: Tensor) -> None:
        self.ids, self.stand_in.data, self._position = ids, ids, 0

    def next_line(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Line | None:
        """The line that this step repeats, if it is the next."""
        if self._position == len(self._lines):
            return None
        line, parameters, traits = self._lines[self._position]
        step = line.step
        if func is not step.func or not _matches(args, step.pattern):
            return None
        if kwargs and not TRIVIAL.issuperset(map(type, kwargs.values())):
            same = _matches([*kwargs.items()], [*step.kwargs.items()])
        else:
            same = kwargs == step.kwargs
        if not same:
            return None
        if (parameters and _traits(parameters) != traits) or Modes.now(step.device) != step.modes:
            return None
        self._position += 1
        return line

    def record(self, line: Line, nodes: list[Node], reads: list[Tensor]) -> bool:
        """Put a line in the place of all that are left. False if it could not be repeated."""
        del self._lines[self._position :]
        own = {node for known, _, _ in self._lines for node in known.step.results}
        parameters = [tensor for tensor in reads if tensor is not self.stand_in]
        if parameters and (line.site is None or {*map(type, parameters)} != {nn.Parameter}):
            return False
        checks_ties = line.step.modes.grad and line.step.func in _TIE_CHECKERS
        is_after_the_max = type(line.described) is Pooled and line.described.scores is None
        if not own.issuperset(nodes) or (checks_ties and not is_after_the_max):
            return False
        self._lines.append((line, parameters, _traits(parameters)))
        self._position += 1
        return True

    def clear(self) -> None:
        """Let go of all that belongs to one call."""
        self.ids = None
        for line, _, _ in self._lines:
            for node in line.step.results:
                node.value = None
            if type(line.described) is Text:
                line.described.memo.clear()


_TIE_CHECKERS = functions("amax topk") | functions(CLAMPS)


class Scripts:
    """Those of one plan that no call is using."""

    def __init__(self) -> None:
        self._idle: dict[Hashable, list[Script]] = {}

    def take(self, ids: Tensor, site: Site) -> Script | None:
        key = (site, ids.shape, ids.dtype, ids.device, ids.is_inference())
        if key not in self._idle and len(self._idle) >= _MOST_KINDS:
            return None
        try:
            script = self._idle.setdefault(key, []).pop()
        except IndexError:  # asking first would race with other threads
            return Script(key, ids)
        script.rewind(ids)
        return script

    def put_back(self, script: Script) -> None:
        script.clear()
        self._idle[script.key].append(script)
