"""What the two GPU backends share: allocation, the device, precision, and checking new kernels.

Each primitive takes a backend's class of launchers, and then the arguments in `interface`. A
launcher serves one kind of call: one model's shapes, types and options on one device, at any batch
size and length. Each of its routes is checked before its first use. After that nothing here waits
for the GPU, so all of it can be captured in a graph.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastcnn.backends import plain, self_check
from fastcnn.backends.row_sums import sum_rows, wants_repeatable_sums

MAX_LRN_WINDOW = 17  # channels; the kernels keep a window in registers or shared memory
MAX_ROWS = 2**30  # of a table, and positions in a batch; only offsets in elements are 64-bit
_ALREADY_CURRENT = nullcontext()


class TooLarge(ValueError):
    """An input past the GPU kernels' limits."""


class Known(NamedTuple):
    launcher: Any
    checked: set[str]  # the routes that have passed


known: dict[tuple[Any, ...], Known] = {}


def remember(kind: tuple[Any, ...], launcher: Any) -> Known:
    """`kind` must hold all that the launcher's kernels are compiled for."""
    return known.setdefault(kind, Known(launcher, set()))


def alignments(*tensors: Tensor | None) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() % 16 for tensor in tensors]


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


def on_device(index: int) -> AbstractContextManager[Any]:
    """Make a device current; -1 is the CPU. Launchers then use that device's current stream."""
    if index >= 0 and index != torch.cuda.current_device():
        return torch.cuda.device(index)
    return _ALREADY_CURRENT


def check_size(batch: int, length: int, rows: int) -> None:
    if batch * length >= MAX_ROWS or batch >= MAX_ROWS or rows >= MAX_ROWS:
        raise TooLarge(
            f"the GPU kernels take fewer than {MAX_ROWS:,} positions in a batch and rows in a "
            f"table, not {batch:,} x {length:,} and {rows:,}"
        )


def allows_tf32() -> bool:
    """`torch.backends.cudnn.conv.fp32_precision`, without that attribute's slow look-up."""
    return torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32"


def prefers_one_hot(symbols: int, dtype: torch.dtype) -> bool:
    """Whether the character net's first layer should convolve one-hot vectors, or gather."""
    from fastcnn_kernels import routes

    prices = routes.first_layer(symbols, dtype.itemsize, allows_tf32())
    return routes.cheapest(prices) == routes.ONE_HOT


prefers_one_hot._dynamo_marked_constant = True  # type: ignore[attr-defined]


def conv_pool_forward(
    launchers: Callable[..., Any],
    ids: Tensor | None,
    table: Tensor,
    static_table: Tensor | None,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    lengths: Tensor | None,
    padding: Sequence[int],
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    batch, length, tokens = _sizes(ids, table)
    check_size(batch, length, tokens)
    device, tf32 = table.get_device(), allows_tf32()
    kind = (launchers, device, dtype, tf32, lengths is None)
    kind += _model_kind(ids, table, static_table, weights, biases, padding)
    inputs = (ids, table, static_table, weights, biases, lengths)
    with on_device(device):
        launcher, checked = known.get(kind) or remember(
            kind, launchers(table, static_table, weights, padding, dtype, tf32)
        )
        route = launcher.route(batch * length, tokens)
        if route not in checked:
            self_check.forward(partial(_forward, launcher, route, dtype), *inputs, padding)
            checked.add(route)
        return _forward(launcher, route, dtype, *inputs)


def _sizes(ids: Tensor | None, table: Tensor) -> tuple[int, int, int]:
    """The batch size, the length, and the table's rows, of which a float input has none."""
    batch, length = table.shape[:2] if ids is None else ids.shape
    return batch, length, 0 if ids is None else table.shape[0]


def _model_kind(
    ids: Tensor | None,
    table: Tensor,
    static_table: Tensor | None,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    padding: Sequence[int],
) -> Any:
    shapes = [weight.shape for weight in weights]
    places = alignments(table, static_table, *weights, *biases)
    return (ids is None, table.dtype, weights[0].dtype, *shapes, *padding, *places)


def _forward(
    launcher: Any, route: str, dtype: torch.dtype, ids: Tensor | None, table: Tensor, *rest: Any
) -> tuple[Tensor, Tensor]:
    batch = (table if ids is None else ids).shape[0]
    features = table.new_empty(batch, launcher.features, dtype=dtype)
    windows = torch.empty_like(features, dtype=torch.int32)
    launcher(route, features, windows, ids, table, *rest)
    return features, windows


def conv_pool_backward(
    launchers: Callable[..., Any],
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
    batch, length, tokens = _sizes(ids, table)
    device, tf32, ordered = table.get_device(), allows_tf32(), wants_repeatable_sums()
    wanted = (table_grad, tuple(weight_grads), bias_grads)
    kind = (launchers, device, grad.dtype, tf32, ordered, wanted)
    kind += _model_kind(ids, table, static_table, weights, (), padding)
    inputs = (grad, windows, ids, table, static_table, weights)
    with on_device(device):
        if (found := known.get(kind)) is None:
            # Atomics on the table's own rows need float32, and add in no fixed order.
            dense = ids is not None and table_grad == "dense"
            launcher = launchers(
                *(weights, padding, table.shape[-1], grad.dtype, tf32),
                trained=weight_grads,
                inputs=table_grad != "none",
                into_table=dense and table.dtype == torch.float32 and not ordered,
                ordered=ordered,
            )
            found = remember(kind, launcher)
        launcher, checked = found
        route = launcher.route(batch, length, 0 if table_grad == "sparse" else tokens)
        if route not in checked:
            run = partial(_backward, launcher, route, wanted)
            self_check.backward(run, *inputs, padding, wanted)
            checked.add(route)
        return _backward(launcher, route, wanted, *inputs, padding_idx)


def _backward(
    launcher: Any,
    route: str,
    wanted: tuple[str, Sequence[bool], bool],
    grad: Tensor,
    windows: Tensor,
    ids: Tensor | None,
    table: Tensor,
    static_table: Tensor | None,
    weights: Sequence[Tensor],
    padding_idx: int,
) -> list[Tensor]:
    table_grad, weight_grads, bias_grads = wanted
    pairs = zip(weights, weight_grads, strict=True)
    filter_grads = [torch.empty_like(weight) if asked else None for weight, asked in pairs]
    bias_grad = weights[0].new_empty(grad.shape[1]) if bias_grads else None
    inputs = (grad, windows, ids, table, static_table, weights, padding_idx)
    sums, by_token = launcher(route, filter_grads, bias_grad, *inputs)

    grads = [g for g in (*filter_grads, bias_grad) if g is not None]
    if sums is None:
        return grads
    if sums.dtype != table.dtype:
        sums = sums.to(table.dtype)
    if by_token:
        return [sums, *grads]
    if ids is None:
        return [sums.view(table.shape), *grads]
    if table_grad == "sparse":
        return [ids.flatten().clone(), sums, *grads]
    return [sum_rows(ids.flatten(), sums, table.shape[0], padding_idx), *grads]


def lrn_forward(launchers: Callable[..., Any], x: Tensor, *options: Any) -> Tensor:
    return lrn_backward(launchers, None, x, *options)


def lrn_backward(
    launchers: Callable[..., Any],
    grad: Tensor | None,
    x: Tensor,
    channels_last: bool,
    pool: int,
    size: int,
    alpha: float,
    beta: float,
    k: float,
) -> Tensor:
    """Without `grad`, the forward pass."""
    channels = x.shape[2 if channels_last else 1]
    before, after = plain.lrn_reach(size, channels)
    if before + after >= MAX_LRN_WINDOW:
        return plain.lrn(grad, x, channels_last, pool, size, alpha, beta, k)
    device, window = x.get_device(), (channels_last, pool, size > 0, before, after)
    kind = (launchers, device, x.dtype, channels, window, beta == 0.75, *alignments(x, grad))
    with on_device(device):
        launcher, checked = known.get(kind) or remember(kind, launchers(x, *window, beta))
        if not checked:
            run = partial(_lrn, launcher, pool, size)
            self_check.lrn(run, grad, x, channels_last, pool, size, beta)
            checked.add("lrn")
        return _lrn(launcher, pool, size, grad, x, alpha, beta, k)


def _lrn(
    launcher: Any,
    pool: int,
    size: int,
    grad: Tensor | None,
    x: Tensor,
    alpha: float,
    beta: float,
    k: float,
) -> Tensor:
    shrink = pool if pool and grad is None else 1
    result = x.new_empty(x.shape[0], x.shape[1] // shrink, x.shape[2])
    launcher(result, grad, x, alpha / max(size, 1), beta, k)
    return result
