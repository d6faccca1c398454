"""Sums of rows by id, repeatable on a GPU when the user asks PyTorch for that."""

import torch
from torch import Tensor


def wants_repeatable_sums() -> bool:
    """The fused op stands in for convolutions, so it follows cuDNN's setting too."""
    return torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()


def sum_rows(ids: Tensor, values: Tensor, rows: int, skipped_id: int = -1) -> Tensor:
    """[rows, D], where row r is the sum of `values[ids == r]`."""
    by_id = torch.ops.aten.embedding_dense_backward.default
    if rows < len(ids) and wants_repeatable_sums():
        # PyTorch sorts the ids and adds in order, except that it uses atomics for very few rows.
        return by_id(values, ids, len(ids), skipped_id, False)[:rows].clone()
    return by_id(values, ids, rows, skipped_id, False)


def _adds_atomically(values: Tensor) -> bool:
    """Whether `index_add_` would."""
    return values.is_cuda and values.numel() > 0


def sum_repeats(rows: Tensor, values: Tensor, slots: Tensor) -> Tensor:
    """Sum each row's values at its first position, which goes into `slots[row]`; zero the rest.

    Unlike `coalesce`, this does not wait for a GPU to report a size.
    """
    positions = torch.arange(len(rows), dtype=slots.dtype, device=slots.device)
    slots.scatter_reduce_(0, rows, positions, "amin", include_self=False)
    firsts = slots.index_select(0, rows)
    if _adds_atomically(values) and wants_repeatable_sums():
        return sum_rows(firsts, values.reshape(len(rows), -1), len(rows)).view(values.shape)
    return torch.zeros_like(values).index_add_(0, firsts, values)
