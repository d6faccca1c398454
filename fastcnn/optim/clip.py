"""`torch.nn.utils`' gradient clipping, for sparse gradients as well."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from fastcnn.backends.support.row_sums import sum_repeats
from fastcnn.torch_private import rows_and_values, sparse_rows


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients down to a joint norm of at most `max_norm`; return the norm before."""
    if not float(norm_type) > 0:
        raise ValueError(f"norm_type must be positive, not {norm_type}")
    grads = _gradient_values(parameters)
    norm = get_total_norm(grads, norm_type, error_if_nonfinite, foreach)
    scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    if not (scale.is_cpu and scale == 1):  # only on the CPU is it free to look
        for grad in grads:
            grad.mul_(scale.to(grad.device))
    return norm


@torch.no_grad()
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Clamp every element of the gradients to `[-clip_value, clip_value]`."""
    for grad in _gradient_values(parameters):
        grad.clamp_(-clip_value, clip_value)


def _gradient_values(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    """Dense tensors, to edit in place, that hold each non-zero element of the gradients once."""
    found = []
    for param in [parameters] if isinstance(parameters, Tensor) else parameters:
        if param.grad is None:
            continue
        if param.grad.is_sparse:
            param.grad = without_repeats(param.grad)
        values = rows_and_values(param.grad)[1] if param.grad.is_sparse else param.grad
        if values.numel():
            found.append(values)
    return found


def without_repeats(grad: Tensor) -> Tensor:
    """A copy: autograd lets sparse gradients share their values, which would be clipped twice."""
    if grad.is_coalesced() or grad.sparse_dim() != 1:
        return grad.coalesce().clone()
    rows, values = rows_and_values(grad)
    sums = sum_repeats(rows, values, rows.new_empty(len(grad), dtype=torch.int32))
    return sparse_rows(rows, sums, grad.shape)
