"""Plain matrix products, which cuBLAS and cuDNN do better than a kernel of ours would.

They stand in for convolutions, so they use TF32 when PyTorch's convolutions do. cuBLAS has a
setting of its own, which is global and by default differs. Where it does, the same product goes
to cuDNN as a 1 x 1 convolution.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

_NO_AUTOCAST = nullcontext()


def float32_vectors(table: Tensor, static_table: Tensor | None) -> Tensor:
    """The tokens' vectors. TF32 holds every value of the half types exactly."""
    return table.float() if static_table is None else table.float() + static_table


def row_products(a: Tensor, b: Tensor, tf32: bool) -> Tensor:
    """C[M x N] = A[M x K] * B[N x K]^T, all contiguous."""
    with _in_own_dtype(a):
        if _suits_cublas(a, tf32):
            return F.linear(a, b)
        result = F.conv2d(_as_image(a), b.view(*b.shape, 1, 1))
    return result.permute(0, 2, 3, 1).contiguous().view(a.shape[0], -1)


def column_products(a: Tensor, b: Tensor, tf32: bool) -> Tensor:
    """C[M x N] = A[K x M]^T * B[K x N], all contiguous."""
    with _in_own_dtype(a):
        if _suits_cublas(a, tf32):
            return torch.mm(a.T, b)
        shape = (a.shape[1], b.shape[1])
        result = conv2d_weight(_as_image(b), (*shape, 1, 1), _as_image(a))
    return result.contiguous().view(shape)


def _suits_cublas(operand: Tensor, tf32: bool) -> bool:
    cublas_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return operand.dtype != torch.float32 or cublas_tf32 == tf32


def _as_image(matrix: Tensor) -> Tensor:
    """A channels-last view with one pixel for each row."""
    rows, columns = matrix.shape
    return matrix.as_strided((1, columns, rows, 1), (rows * columns, 1, columns, columns))


def _in_own_dtype(operand: Tensor) -> AbstractContextManager[object]:
    device = "cuda" if operand.is_cuda else "cpu"
    if torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return _NO_AUTOCAST
