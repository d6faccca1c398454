"""Scoring ids with an `nn.Module`: on a GPU, for a character model, or after a user's edits."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastcnn.frozen import freeze
from fastcnn.modules.linear_term import TextCNNWithLinearTerm
from fastcnn.networks.architecture import Architecture
from fastcnn.networks.build import as_arrays, build_network
from fastcnn.networks.device import choose_device

_WORTH_COMPARING = 1 << 13  # positions, from which the table saves more than checking it costs


class ModuleScorer:
    """A `runtime.scorer.Scorer`. `token_counts` ranks a TextCNN's ids for its frozen table."""

    def __init__(
        self,
        architecture: Architecture,
        arrays: Mapping[str, Any],
        device: str | None,
        memory_budget: int,
        token_counts: NDArray[np.int64] | None,
    ) -> None:
        self._device = choose_device(device)
        self._network = build_network(architecture, arrays).to(self._device)
        self._memory_budget, self._token_counts = memory_budget, token_counts
        self._frozen: tuple[dict[str, Tensor], Callable[[Tensor], Tensor]] | None = None
        self.may_be_edited = False

    def lend(self) -> Any:
        """The network itself. Scores follow any later change to it."""
        self.may_be_edited = True
        return self._network

    def arrays(self) -> dict[str, NDArray[np.float32]]:
        return as_arrays(self._network.state_dict())

    def logits(self, ids: NDArray[np.int32]) -> NDArray[np.float32]:
        is_small = self.may_be_edited and ids.size < _WORTH_COMPARING
        with self._evaluating() as network:
            score = network if is_small or self._token_counts is None else self._table()
            return score(torch.from_numpy(ids).to(self._device)).float().numpy(force=True)

    def winning_windows(self, ids: NDArray[np.int32]) -> tuple[Any, Any, Any]:
        with self._evaluating() as network:
            inputs = torch.from_numpy(ids).to(self._device)
            features, starts = network.winning_windows(inputs)
            logits = network.fc(features)
            if isinstance(network, TextCNNWithLinearTerm):
                logits = network.linear(inputs, logits)
            logits, features = logits.float(), features.float()
        return logits.numpy(force=True), features.numpy(force=True), starts.numpy(force=True)

    def _table(self) -> Callable[[Tensor], Tensor]:
        """Frozen from the weights as they are now. Edits through `.data` leave no other trace."""
        weights = self._network.state_dict() if self.may_be_edited else {}
        if self._frozen is None or not _are_equal(self._frozen[0], weights):
            counts = torch.as_tensor(self._token_counts)
            table = freeze(self._network, self._memory_budget, token_counts=counts)
            self._frozen = {name: tensor.clone() for name, tensor in weights.items()}, table
        return self._frozen[1]

    @contextmanager
    def _evaluating(self) -> Iterator[Any]:
        """The network, without dropout or gradients whatever mode its user left it in."""
        was_training = self._network.training
        try:
            with torch.no_grad():
                yield self._network.eval() if was_training else self._network
        finally:
            if was_training:
                self._network.train()


def _are_equal(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)
