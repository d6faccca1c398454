"""One function that the model calls."""

from collections.abc import Iterable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fastcnn.acceleration import effects
from fastcnn.acceleration.deferred import Modes, Node
from fastcnn.acceleration.descriptions import Site
from fastcnn.acceleration.rules.table import Func, functions

STARTS = {F.embedding: "lookup", **dict.fromkeys(functions("conv1d conv2d conv3d"), "convolution")}
TRIVIAL = frozenset([int, float, bool, str, type(None)])  # types that hold no tensor


class Step:
    """Its tensors are sorted into `nodes`, for the described ones, and `reads`, the others."""

    __slots__ = (
        "args",
        "func",
        "kwargs",
        "modes",
        "nodes",
        "pattern",
        "reads",
        "takes_keyword_nodes",
    )
    modes: Modes  # set when it is described

    def __init__(
        self, func: Func, args: Any, kwargs: dict[str, Any], known: dict[int, Node]
    ) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs
        self.nodes: list[Node] = []
        self.reads: list[Tensor] = []
        self.pattern = self._sorted(args, known)  # with nodes for the described tensors
        count = len(self.nodes)
        if kwargs and not TRIVIAL.issuperset(map(type, kwargs.values())):
            self.kwargs = {
                name: list(value) if type(value) is list else value
                for name, value in kwargs.items()
            }
            self._sorted(kwargs.values(), known)
        self.takes_keyword_nodes = len(self.nodes) > count

    def _sorted(self, items: Iterable[Any], known: dict[int, Node]) -> list[Any]:
        pattern = []
        for item in items:
            if (kind := type(item)) in TRIVIAL:
                pass
            elif isinstance(item, Tensor):
                node = known.get(id(item))
                if node is not None and node.value is None and node.tensor() is item:
                    self.nodes.append(item := node)
                else:
                    self.reads.append(item)
            elif isinstance(item, (tuple, list)) and not TRIVIAL.issuperset(map(type, item)):
                inner = self._sorted(item, known)
                item = inner if kind is list else tuple(inner)
            elif kind is list:  # the model may change it before the step is run or repeated
                item = list(item)
            elif kind is slice:
                self._sorted((item.start, item.stop, item.step), known)
            elif kind is dict:
                self._sorted(item.values(), known)
            pattern.append(item)
        return pattern

    def site(self) -> Site | None:
        weight = self.args[1] if len(self.args) > 1 else self.kwargs["weight"]
        return Site.of(STARTS[self.func], weight) if effects.is_ordinary(weight) else None
