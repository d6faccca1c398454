"""A TextCNN that trains through torch: on a GPU, in several processes, or by any optimizer."""

import numpy as np
import torch
from torch import Tensor

from fastcnn.functional import embed_conv_pool
from fastcnn.networks.architecture import Architecture
from fastcnn.networks.build import build_network
from fastcnn.ops.conv_pool import sparse_rows
from fastcnn.runtime.scorer import Floats
from fastcnn.text.lexicon import PAD, Ids
from fastcnn.training.learner import State
from fastcnn.training.machine import Machine
from fastcnn.training.recipe import Recipe
from fastcnn.training.textcnn.network import TextCNNNetwork
from fastcnn.training.textcnn.row_optimizers import RowAdadelta, RowAdagrad
from fastcnn.training.torch_network import TorchNetwork, make_optimizer


def _table_optimizer(recipe: Recipe, table: Tensor) -> torch.optim.Optimizer:
    if recipe.optimizer == "adamw":
        return RowAdagrad(table, recipe.embedding_learning_rate)
    if recipe.optimizer == "adadelta":
        return RowAdadelta(table, recipe.learning_rate)
    return make_optimizer(recipe, [table])


class TorchTextCNN(TorchNetwork, TextCNNNetwork):
    def __init__(
        self,
        recipe: Recipe,
        architecture: Architecture,
        weights: State,
        static_table: Floats | None,
        first_tokens: Ids,
        machine: Machine,
    ) -> None:
        module = build_network(architecture, weights).to(machine.device).requires_grad_()
        table = module.embedding.weight.requires_grad_(recipe.embedding != "frozen")
        optimizers = [make_optimizer(recipe, (p for p in module.parameters() if p is not table))]
        if table.requires_grad:
            optimizers.append(_table_optimizer(recipe, table))
        super().__init__(module, optimizers, machine)
        self._recipe, self._paddings = recipe, architecture["padding"]
        self._static = None if static_table is None else self._tensor(static_table)
        self._first_tokens, self._places = first_tokens, np.empty(len(first_tokens), np.int64)

    def read(self, ids: Ids) -> None:
        """The small table has tokens, those that start its pairs included, and then the pairs."""
        is_used = np.zeros(len(self._places), bool)
        is_used[ids] = is_used[self._first_tokens[ids]] = is_used[PAD] = True
        rows = np.flatnonzero(is_used)
        self._places[rows], firsts = np.arange(len(rows)), self._first_tokens[rows]
        self._ids, self._rows = self._tensor(self._places[ids]), self._tensor(rows)
        self._pair_firsts = self._tensor(self._places[firsts[firsts != rows]])
        tokens, whole = len(rows) - len(self._pair_firsts), self.module.embedding.weight
        vectors = whole.detach().index_select(0, self._rows)
        if self._static is not None:
            vectors[:tokens] += self._static.index_select(0, self._rows[:tokens])
        vectors[tokens:] += vectors.index_select(0, self._pair_firsts)
        self._vectors = vectors.requires_grad_(whole.requires_grad or self._recipe.adversarial > 0)

    def _compute_logits(self) -> Tensor:
        convs = self.module.convs
        filters = [conv.weight for conv in convs], [conv.bias for conv in convs]
        options = {"padding": self._paddings, "padding_idx": PAD}
        return self.module.classify(embed_conv_pool(self._ids, self._vectors, *filters, **options))

    @torch.no_grad()
    def move_against(self, size: float) -> None:
        grad = self._vectors.grad
        assert grad is not None
        self._vectors.addcmul_(grad, size / (grad.norm() + 1e-12))

    @torch.no_grad()
    def step(self, rate_factor: float) -> None:
        whole, grad = self.module.embedding.weight, self._vectors.grad
        if whole.requires_grad and grad is not None:
            tokens = len(grad) - len(self._pair_firsts)
            grad.index_add_(0, self._pair_firsts, grad[tokens:].clone())
            whole.grad = sparse_rows(self._rows, grad, whole.shape, is_coalesced=True)
        super().step(rate_factor)
        if self._recipe.max_norm:
            self.module.fc.weight.renorm_(2, 0, self._recipe.max_norm)
