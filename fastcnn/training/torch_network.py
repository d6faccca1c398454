"""A network that trains as an `nn.Module`, on any device and in any number of processes."""

import contextlib
import io
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, distributed

from fastcnn.optim import Adam
from fastcnn.runtime.scorer import Floats
from fastcnn.text.lexicon import Ids
from fastcnn.training.learner import Network, State
from fastcnn.training.machine import Machine
from fastcnn.training.recipe import ADADELTA, WEIGHT_DECAY, Recipe


def make_optimizer(recipe: Recipe, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
    rate = recipe.learning_rate
    if recipe.optimizer == "adadelta":
        return torch.optim.Adadelta(parameters, rate, ADADELTA["rho"], ADADELTA["eps"])
    decay = WEIGHT_DECAY if recipe.optimizer == "adamw" else 0.0
    return Adam(parameters, rate, weight_decay=decay, decoupled_weight_decay=True)


@contextlib.contextmanager
def seeded(seed: int, device: str = "cpu") -> Iterator[None]:
    """Draws follow from `seed`, and the program's own generators are left as they were."""
    gpus = [torch.device(device)] if device.startswith("cuda") else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield


def _sum_over_processes(parameters: Iterable[Tensor]) -> None:
    dense = []
    for parameter in parameters:
        if (grad := parameter.grad) is None:
            continue
        if not grad.is_sparse:
            dense.append(grad)
            continue
        total = grad.to_dense() if grad.is_cuda else grad.coalesce()  # NCCL has no sparse sum
        distributed.all_reduce(total)
        parameter.grad = total.to_sparse(1) if grad.is_cuda else total
    total = torch.cat([grad.flatten() for grad in dense])
    distributed.all_reduce(total)
    for grad, part in zip(dense, total.split([grad.numel() for grad in dense]), strict=True):
        grad.copy_(part.view(grad.shape))


class TorchNetwork(Network):
    def __init__(
        self, module: Any, optimizers: list[torch.optim.Optimizer], machine: Machine
    ) -> None:
        self.module, self._optimizers, self._machine = module, optimizers, machine
        self._rates = [group["lr"] for group in self._groups()]

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self._machine.device)

    def read(self, ids: Ids) -> None:
        self._ids = self._tensor(ids)

    def _compute_logits(self) -> Tensor:
        return self.module(self._ids)

    def forward(self, seed: int | None) -> Floats:
        is_training = seed is not None
        if self.module.training != is_training:
            self.module.train(is_training)
        with seeded(seed or 0, self._machine.device), torch.set_grad_enabled(is_training):
            self._logits = self._compute_logits().float()
        return self._logits.numpy(force=True)

    def backward(self, logit_gradient: Floats) -> None:
        self._logits.backward(self._tensor(logit_gradient))

    def step(self, rate_factor: float) -> None:
        if self._machine.processes > 1:
            _sum_over_processes(self.module.parameters())
        for group, rate in zip(self._groups(), self._rates, strict=True):
            group["lr"] = rate * rate_factor
        for optimizer in self._optimizers:
            optimizer.step()
        self.module.zero_grad()

    def parameters(self) -> State:
        return {name: value.numpy(force=True) for name, value in self.module.state_dict().items()}

    def load_parameters(self, parameters: Mapping[str, NDArray[Any]]) -> None:
        tensors = {name: torch.from_numpy(array) for name, array in parameters.items()}
        self.module.load_state_dict(tensors, strict=False)

    def settle(self) -> None:
        for optimizer in self._optimizers:
            optimizer.state_dict()  # brings idle rows up to date, which changes their rounding

    def optimizer_state(self) -> State:
        torch.save([optimizer.state_dict() for optimizer in self._optimizers], file := io.BytesIO())
        return {"torch": np.frombuffer(file.getbuffer(), np.uint8)}

    def load_optimizer_state(self, state: State) -> None:
        saved = torch.load(io.BytesIO(state["torch"].data), "cpu", weights_only=True)
        for optimizer, own in zip(self._optimizers, saved, strict=True):
            optimizer.load_state_dict(own)
