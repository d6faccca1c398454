"""Side-by-side timing: contenders take turns, so that drift in the machine hits them all."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Call = Callable[[], Any]


def rotate(function: Callable[[Any], Any], inputs: Sequence[Any]) -> Call:
    """Each call takes the next input, so that nothing stays in cache that would not in real use."""
    cycle = itertools.cycle(inputs)
    return lambda: function(next(cycle))


def forward_backward(model: Any) -> Callable[[tuple[Any, Tensor]], Tensor]:
    def run(batch: tuple[Any, Tensor]) -> Tensor:
        model.zero_grad()
        loss = F.cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        x = batch[0][0] if isinstance(batch[0], tuple) else batch[0]
        x.grad = None  # an encoder's output is new in each step, so its gradient never accumulates
        return loss

    return run


def stepper(model: Any, optimizer: Any) -> Callable[[tuple[Any, Tensor]], float]:
    gradients = forward_backward(model)

    def step(batch: tuple[Any, Tensor]) -> float:
        loss = gradients(batch)
        optimizer.step()
        return loss.item()

    return step


def assert_agree(ours: Any, peers: dict[str, Any], inputs: Any, tolerance: float = 1e-4) -> None:
    """Every peer's output lies within `tolerance` of ours, relative to the largest value."""
    expected = ours(inputs).detach().float()
    for name, peer in peers.items():
        error = (torch.as_tensor(peer(inputs)).detach().float() - expected).abs().max()
        assert error <= tolerance * expected.abs().max(), f"{name} differs by {error:.3g}"


class Contender:
    """Runs in turns of about `turn` seconds, and keeps each turn's mean time per call."""

    def __init__(self, call: Call, turn: float, pause: float) -> None:
        self.call, self.pause = call, pause
        self.turns: list[float] = []
        first = self._time(1)  # may compile, or fault memory in
        self.estimate = first if first > 1 else self._time(1)
        self.calls = max(1, round(turn / self.estimate))

    def _time(self, calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            self.call()
        return (time.perf_counter() - start) / calls

    def settle(self) -> None:
        """Let the previous contender's threads stop spinning, and wake this one's."""
        if self.estimate < 0.1:
            time.sleep(self.pause)
            self._time(1 + self.calls // 10)

    def take_turn(self) -> None:
        self.settle()
        self.turns.append(self._time(self.calls))

    @property
    def seconds(self) -> float:
        return statistics.median(self.turns)


def give_turns(peers: Sequence[Contender]) -> None:
    """One round. A peer found to be over twice as slow as the best sits out the later ones."""
    best = min((peer.seconds for peer in peers if peer.turns), default=0)
    for peer in peers:
        if len(peer.turns) < 2 or peer.seconds < 2 * best:
            peer.take_turn()
