"""The processes that share a training run, of which there is usually one."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class Cluster:
    """Every process holds all the data and takes its share of each batch."""

    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls, device: torch.device) -> "Cluster":
        """The processes that torchrun started."""
        if not distributed.is_initialized():
            if device.type == "cuda":
                torch.cuda.set_device(device)
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        return cls(distributed.get_rank(), distributed.get_world_size())

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def from_first(self, value: Any) -> Any:
        """The first process's `value`."""
        values = [value]
        if self.size > 1:
            distributed.broadcast_object_list(values)
        return values[0]

    def sum_gradients(self, parameters: Iterable[Tensor]) -> None:
        if self.size == 1:
            return
        dense = []
        for parameter in parameters:
            if (grad := parameter.grad) is None:
                continue
            if not grad.is_sparse:
                dense.append(grad)
            elif grad.is_cuda:  # NCCL has no sparse reduction
                parameter.grad = self.sum(grad.to_dense()).to_sparse(1)
            else:
                parameter.grad = self.sum(grad.coalesce())
        total = self.sum(torch.cat([grad.flatten() for grad in dense]))
        for grad, part in zip(dense, total.split([grad.numel() for grad in dense]), strict=True):
            grad.copy_(part.view(grad.shape))
