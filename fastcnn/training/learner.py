"""A network under training: its first weights, its gradients and its optimizers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fastcnn.functional import embed_conv_pool
from fastcnn.networks.architecture import padding_margin
from fastcnn.networks.build import build_network
from fastcnn.ops.conv_pool import sparse_rows
from fastcnn.optim import Adam
from fastcnn.text.lexicon import PAD, UNKNOWN
from fastcnn.text.ragged import Ragged
from fastcnn.text.vocabulary import Vocabulary
from fastcnn.training.optimizers import ADADELTA, RowAdadelta, RowAdagrad
from fastcnn.training.recipe import Recipe

Loss = Callable[[Tensor], Tensor]


def _optimizer(recipe: Recipe, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
    rate = recipe.learning_rate
    if recipe.optimizer == "adadelta":
        return torch.optim.Adadelta(parameters, rate, ADADELTA["rho"], ADADELTA["eps"])
    decay = 0.01 if recipe.optimizer == "adamw" else 0.0
    return Adam(parameters, rate, weight_decay=decay, decoupled_weight_decay=True)


class Learner(ABC):
    """Trains any network that maps ids to logits."""

    def __init__(self, recipe: Recipe, architecture: dict[str, Any], device: torch.device) -> None:
        self.recipe, self.architecture, self.device = recipe, architecture, device
        self.margin = padding_margin(architecture)
        self.network = self._new_network().to(device)
        self.optimizers = self._new_optimizers()

    def _new_network(self) -> Any:
        return build_network(self.architecture)

    def _new_optimizers(self) -> list[torch.optim.Optimizer]:
        return [_optimizer(self.recipe, self.network.parameters())]

    @property
    def output_layer(self) -> Any:
        return self.network.output

    def logits(self, ids: Tensor) -> Tensor:
        return self.network(ids.to(self.device))

    @abstractmethod
    def backward(self, texts: Ragged, loss_of: Loss, random: np.random.Generator) -> Tensor:
        """Set the gradients of the loss on `texts`, and return that loss."""

    def step(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()
        self.network.zero_grad()

    @abstractmethod
    def weights(self) -> dict[str, Tensor]:
        """The state dict of the network that `architecture` describes."""


class TextCNNLearner(Learner):
    """Works on a small table of just the batch's ids.

    A pair's vector is its first token's plus its own row, which starts at zero, so a rare pair
    is no worse than its token. `weights` adds the two, and a frozen second channel, for good.
    """

    def __init__(
        self,
        recipe: Recipe,
        architecture: dict[str, Any],
        device: torch.device,
        vocabulary: Vocabulary,
        vectors: tuple[NDArray[np.float32], NDArray[np.bool_]] | None,
    ) -> None:
        self._token_count, self._first_tokens = len(vocabulary.tokens), vocabulary.first_tokens()
        self._vectors = vectors
        super().__init__(recipe, architecture, device)
        table = self.network.embedding.weight
        self._static = table.detach().clone() if recipe.embedding == "two-channel" else None
        self._paddings = [conv.padding[0] for conv in self.network.convs]

    @torch.no_grad()
    def _new_network(self) -> Any:
        network, init = build_network(self.architecture), self.recipe.init
        table = network.embedding.weight
        if init != "torch":
            for layer in (*network.convs, network.fc):
                layer.bias.zero_()
                if init == "xavier":
                    nn.init.xavier_normal_(layer.weight)
                elif init == "kim":
                    layer.weight.uniform_(-0.01, 0.01).mul_(layer is not network.fc)
        if init == "kim":
            table.uniform_(-0.25, 0.25)
        elif init == "small":
            table.mul_(0.1)
        if self._vectors is not None:
            vectors, found = map(torch.from_numpy, self._vectors)
            # Tokens without a vector start at the scale of those with one.
            table.mul_(vectors[found].square().mean().sqrt() / table.std())
            table[: self._token_count][found] = vectors[found]
        table[[PAD, UNKNOWN]] = 0
        table[self._token_count :] = 0
        table.requires_grad_(self.recipe.embedding != "frozen")
        return network

    def _new_optimizers(self) -> list[torch.optim.Optimizer]:
        recipe, table = self.recipe, self.network.embedding.weight
        optimizers = [_optimizer(recipe, (p for p in self.network.parameters() if p is not table))]
        if not table.requires_grad:
            return optimizers
        if recipe.optimizer == "adamw":
            return [*optimizers, RowAdagrad(table, recipe.embedding_learning_rate)]
        if recipe.optimizer == "adadelta":
            return [*optimizers, RowAdadelta(table, recipe.learning_rate)]
        return [*optimizers, _optimizer(recipe, [table])]

    @property
    def output_layer(self) -> Any:
        return self.network.fc

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def _gather(self, ids: NDArray[np.int32]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Ids into a small table, that table, its rows' ids, and where its pairs' tokens are."""
        first_tokens = self._first_tokens
        used = np.zeros(len(first_tokens), bool)
        used[ids] = used[PAD] = True
        used[first_tokens[np.flatnonzero(used)]] = True
        rows = np.flatnonzero(used)
        places = np.empty(len(used), np.int64)
        places[rows] = np.arange(len(rows))
        pairs = rows[np.searchsorted(rows, self._token_count) :]
        local, indices, tokens = map(self._tensor, (places[ids], rows, places[first_tokens[pairs]]))
        table = self.network.embedding.weight.detach().index_select(0, indices)
        if self._static is not None:
            table += self._static.index_select(0, indices)
        table[len(rows) - len(pairs) :] += table.index_select(0, tokens)
        return local, table, indices, tokens

    def _logits(self, ids: Tensor, table: Tensor) -> Tensor:
        convs = self.network.convs
        filters = [conv.weight for conv in convs], [conv.bias for conv in convs]
        features = embed_conv_pool(ids, table, *filters, padding=self._paddings, padding_idx=PAD)
        return self.network.classify(features)

    def logits(self, ids: Tensor) -> Tensor:
        return self._logits(*self._gather(ids.numpy())[:2])

    def _disturbed(self, texts: Ragged, random: np.random.Generator) -> Ragged:
        recipe = self.recipe
        draws = random.random(len(texts.ids))
        ids = np.where(draws >= 1 - recipe.pair_dropout, self._first_tokens[texts.ids], texts.ids)
        ids[draws < recipe.token_dropout] = PAD
        return Ragged(ids, texts.lengths)

    def backward(self, texts: Ragged, loss_of: Loss, random: np.random.Generator) -> Tensor:
        recipe, weight = self.recipe, self.network.embedding.weight
        padded = self._disturbed(texts, random).padded(recipe.max_length, self.margin)
        ids, table, rows, tokens = self._gather(padded)
        table.requires_grad_(weight.requires_grad or recipe.adversarial > 0)
        loss = loss_of(self._logits(ids, table))
        loss.backward()
        if (grad := table.grad) is None:
            return loss.detach()
        if recipe.adversarial:
            # Learn also from the vectors moved the way that raises the loss fastest.
            size = recipe.adversarial * len(texts) ** 0.5 / (grad.norm() + 1e-12)
            loss_of(self._logits(ids, table.addcmul(grad.clone(), size))).backward()
        if weight.requires_grad:
            token_rows, pair_rows = grad.split([len(rows) - len(tokens), len(tokens)])
            token_rows.index_add_(0, tokens, pair_rows.clone())
            weight.grad = sparse_rows(rows, grad, weight.shape, is_coalesced=True)
        return loss.detach()

    def step(self) -> None:
        super().step()
        if self.recipe.max_norm:
            with torch.no_grad():
                self.network.fc.weight.renorm_(2, 0, self.recipe.max_norm)

    def weights(self) -> dict[str, Tensor]:
        state = self.network.state_dict()
        table = state["embedding.weight"] + (0 if self._static is None else self._static)
        table[self._token_count :] += table[self._tensor(self._first_tokens[self._token_count :])]
        return {**state, "embedding.weight": table}
