"""The steps that a call has put off, in their order."""

from collections.abc import Set

import torch
from torch import Tensor

from fastcnn.acceleration.deferred import Modes, Node, Postponed
from fastcnn.acceleration.descriptions import Description, Pooled, Site
from fastcnn.acceleration.fusion import Kernels, maxima


class Tape:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._early: list[Postponed] = []  # up to and including each max
        self._maxima: list[tuple[Postponed, Pooled]] = []
        self._late: list[Postponed] = []
        self._has_fused = False

    def add(self, step: Postponed, result: Description) -> None:
        if type(result) is Pooled and result.scores is None:
            self._late.append(step)
            return
        self._early.append(step)
        if type(result) is Pooled:
            self._maxima.append((step, result))

    def fuse(self, joined: Set[Site] = frozenset()) -> None:
        """Compute the maxima by the fused op, and then the steps that follow them.

        `joined` are the sites whose maxima are about to become parts of one tensor.
        """
        by_modes: dict[tuple[Modes, torch.device], dict[Node, Pooled]] = {}
        for step, result in self._maxima:
            by_modes.setdefault((step.modes, step.device), {})[step.results[0]] = result
        for (modes, device), wanted in by_modes.items():
            are_joined = all(pooled.sites <= joined for pooled in wanted.values())
            found = modes.run(device, maxima, wanted.values(), self._kernels, are_joined)
            for node, value in zip(wanted, found, strict=True):
                node.settle(value)
            self._has_fused = True
        self._finish()

    def run_as_written(self) -> None:
        steps, self._early = self._early, []
        for step in steps:
            step.run(bypassed=self._has_fused)
        self._has_fused = False
        self._finish()

    def preview(self, wanted: Node) -> Tensor:
        """Compute a value as written, and keep the steps."""
        values: dict[Node, Tensor] = {}
        for step in (*self._early, *self._late):
            values.update(step.outputs(lambda node: values.get(node, node.value)))
        return values[wanted]

    def _finish(self) -> None:
        steps, self._late, self._maxima = self._late, [], []
        for step in steps:
            step.run()
