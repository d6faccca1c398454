"""What the two GPU backends share: allocation, the device, precision, and the rarer routes.

Each function takes the backend's launcher, which fills the tensors it is given, and then the
arguments in `interface`. Nothing here waits for the GPU, so all of it can be captured in a graph.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Launcher = Callable[..., None]

MAX_LRN_WINDOW = 17  # channels; the kernels keep a window in registers or shared memory
MAX_ROWS = 2**30  # of a table, and positions in a batch; only offsets in elements are 64-bit
_ALREADY_CURRENT = nullcontext()


def why_not(device_type: str, dtype: torch.dtype) -> str | None:
    if device_type != "cuda":
        return f"it takes CUDA tensors, not {device_type} ones"
    if torch.version.cuda is None:
        return "this PyTorch was built without CUDA; install a CUDA build"
    if not torch.cuda.is_available():
        return "PyTorch finds no GPU; check the NVIDIA driver"
    return why_not_dtype(dtype)


def why_not_dtype(dtype: torch.dtype) -> str | None:
    return "it has no float64 kernels; use float32" if dtype == torch.float64 else None


def device_of(tensor: Tensor) -> AbstractContextManager[Any]:
    """Make the tensor's device current. Launchers then use that device's current stream."""
    if tensor.is_cuda and tensor.get_device() != torch.cuda.current_device():
        return torch.cuda.device(tensor.get_device())
    return _ALREADY_CURRENT


def check_size(ids: Tensor | None, table_shape: Sequence[int]) -> None:
    batch, length = table_shape[:2] if ids is None else ids.shape
    if max(batch * length, batch, table_shape[0]) >= MAX_ROWS:
        raise ValueError(
            f"the GPU kernels take fewer than {MAX_ROWS:,} positions in a batch and rows in a "
            f"table, not {batch:,} x {length:,} and {table_shape[0]:,}"
        )


def allows_tf32() -> bool:
    """PyTorch's setting for convolutions."""
    return torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def conv_pool_forward(
    launcher: Launcher, ids: Tensor | None, table: Tensor, *arguments: Any
) -> tuple[Tensor, Tensor]:
    static_table, weights, biases, lengths, padding, dtype = arguments
    check_size(ids, table.shape)
    shape = ((table if ids is None else ids).shape[0], sum(w.shape[0] for w in weights))
    features = table.new_empty(shape, dtype=dtype)
    windows = table.new_empty(shape, dtype=torch.int32)
    inputs = (ids, table, static_table, weights, biases, lengths, padding)
    with device_of(table):
        launcher(features, windows, *inputs, allows_tf32())
    return features, windows


def conv_pool_backward(
    launcher: Launcher,
    grad: Tensor,
    windows: Tensor,
    ids: Tensor | None,
    table: Tensor,
    static_table: Tensor | None,
    weights: Sequence[Tensor],
    padding: Sequence[int],
    padding_idx: int,
    table_grad: str,
    weight_grads: Sequence[bool],
    bias_grads: bool,
) -> list[Tensor]:
    pairs = zip(weights, weight_grads, strict=True)
    filter_grads = [weight.new_empty(weight.shape) if asked else None for weight, asked in pairs]
    bias_grad = weights[0].new_empty(grad.shape[1]) if bias_grads else None
    # Atomics on the table's own rows need float32, and add in no fixed order.
    by_token = (
        ids is not None
        and table_grad == "dense"
        and table.dtype == torch.float32
        and not torch.are_deterministic_algorithms_enabled()
    )
    sums = None
    if table_grad != "none":
        shape = table.shape if ids is None or by_token else (ids.numel(), table.shape[1])
        sums = table.new_zeros(shape, dtype=torch.float32)
    inputs = (grad, windows, ids, table, static_table, weights, padding, padding_idx)
    with device_of(table):
        launcher(filter_grads, bias_grad, sums, by_token, *inputs, allows_tf32())

    grads = [g for g in (*filter_grads, bias_grad) if g is not None]
    if sums is None:
        return grads
    if sums.dtype != table.dtype:
        sums = sums.to(table.dtype)
    if ids is None or by_token:
        return [sums, *grads]
    if table_grad == "sparse":
        return [ids.flatten().clone(), sums, *grads]
    by_row = torch.ops.aten.embedding_dense_backward.default
    return [by_row(sums, ids.flatten(), table.shape[0], padding_idx, False), *grads]


def lrn_forward(launcher: Launcher, x: Tensor, *options: Any) -> Tensor:
    return _lrn(launcher, None, x, *options)


def lrn_backward(launcher: Launcher, grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    return _lrn(launcher, grad, x, *options)


def _lrn(
    launcher: Launcher,
    grad: Tensor | None,
    x: Tensor,
    channels_last: bool,
    pool: int,
    size: int,
    alpha: float,
    beta: float,
    k: float,
) -> Tensor:
    dim = 2 if channels_last else 1
    farthest = x.shape[dim] - 1 if size else 0
    before, after = min(size // 2, farthest), min(abs(size - 1) // 2, farthest)
    constants = (alpha / max(size, 1), beta, k)
    if before + after >= MAX_LRN_WINDOW:
        pooling = (channels_last, pool, 0, alpha, beta, k)
        pooled = _lrn(launcher, None, x, *pooling) if pool else x
        result = _wide_lrn(grad, pooled, dim, before, after, *constants)
        return _lrn(launcher, result, x, *pooling) if pool and grad is not None else result
    shrink = pool if pool and grad is None else 1
    result = x.new_empty(x.shape[0], x.shape[1] // shrink, x.shape[2])
    with device_of(x):
        launcher(result, grad, x, channels_last, pool, size > 0, before, after, *constants)
    return result


def _wide_lrn(
    grad: Tensor | None,
    x: Tensor,
    dim: int,
    before: int,
    after: int,
    alpha: float,
    beta: float,
    k: float,
) -> Tensor:
    """The output or the gradient in PyTorch's operators, for windows too wide for the kernels."""

    def window_sums(values: Tensor, *reach: int) -> Tensor:
        padded = F.pad(values, reach if dim == 2 else (0, 0, *reach))
        return padded.unfold(dim, before + after + 1, 1).sum(-1)

    wide = x.float()
    base = window_sums(wide * wide, before, after).mul_(alpha).add_(k)
    if grad is None:
        return (wide / base.pow_(beta)).to(x.dtype).contiguous()
    direct = grad / base.pow(beta)
    shares = window_sums(direct * wide / base, after, before)
    return direct.addcmul_(wide, shares, value=-2 * alpha * beta).to(x.dtype).contiguous()
