"""What the two GPU backends share: allocation, the device, precision, and checking new kernels.

A launcher serves one kind of call: one model's shapes, types and options on one device, at any
batch size and length. Each of its routes is checked before its first use. After that nothing here
waits for the GPU, so all of it can be captured in a graph.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastcnn.backends import plain
from fastcnn.backends.records import ConvInputs, Gradients, LrnOptions, Wanted
from fastcnn.backends.support import self_check
from fastcnn.backends.support.launchers import BackwardLauncher, ForwardLauncher, LrnLauncher
from fastcnn.backends.support.row_sums import sum_rows, wants_repeatable_sums
from fastcnn.torch_private import constant_when_compiled, convolutions_use_tf32

MAX_LRN_WINDOW = 17  # channels; the kernels keep a window in registers or shared memory
MAX_ROWS = 2**30  # of a table, and positions in a batch; only offsets in elements are 64-bit
_ALREADY_CURRENT = nullcontext()


class TooLarge(ValueError):
    """An input past the GPU kernels' limits."""


class Known(NamedTuple):
    launcher: Any
    checked: set[str]  # the routes that have passed


known: dict[tuple[object, ...], Known] = {}


def remember(kind: tuple[object, ...], launcher: object) -> Known:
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


def on_device(index: int) -> AbstractContextManager[object]:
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


@constant_when_compiled
def prefers_one_hot(symbols: int, dtype: torch.dtype) -> bool:
    """Whether the character net's first layer should convolve one-hot vectors, or gather."""
    from fastcnn_kernels import routes

    prices = routes.first_layer(symbols, dtype.itemsize, convolutions_use_tf32())
    return routes.cheapest(prices) == routes.ONE_HOT


@dataclass(frozen=True, eq=False)
class Primitives:
    """Those of `interface`, on one backend's launchers."""

    forward: type[ForwardLauncher]
    backward: type[BackwardLauncher]
    lrn: type[LrnLauncher]

    def conv_pool_forward(
        self,
        inputs: ConvInputs,
        biases: Sequence[Tensor],
        lengths: Tensor | None,
        dtype: torch.dtype,
        relu: bool,
    ) -> tuple[Tensor, Tensor]:
        batch, length, tokens = inputs.sizes()
        check_size(batch, length, tokens)
        device, tf32 = inputs.table.get_device(), convolutions_use_tf32()
        kind = (
            self.forward,
            device,
            dtype,
            tf32,
            lengths is None,
            relu,
            *_model_kind(inputs, biases),
        )
        with on_device(device):
            launcher, checked = known.get(kind) or remember(kind, self.forward(inputs, dtype, tf32))
            route = launcher.route(batch, length, tokens)
            if route not in checked:
                run = partial(_forward, launcher, route, dtype, relu)
                self_check.forward(run, inputs, biases, lengths, relu)
                checked.add(route)
            return _forward(launcher, route, dtype, relu, inputs, biases, lengths)

    def conv_pool_backward(
        self, inputs: ConvInputs, grad: Tensor, windows: Tensor, wanted: Wanted
    ) -> Gradients:
        batch, length, tokens = inputs.sizes()
        device, tf32 = inputs.table.get_device(), convolutions_use_tf32()
        ordered = wants_repeatable_sums()
        kind = (self.backward, device, grad.dtype, tf32, ordered, wanted, *_model_kind(inputs, ()))
        with on_device(device):
            if (found := known.get(kind)) is None:
                # Atomics on the table's own rows need float32, and add in no fixed order.
                dense = inputs.ids is not None and wanted.table == "dense"
                launcher = self.backward(
                    inputs,
                    grad.dtype,
                    tf32,
                    trained=wanted.weights,
                    input_grad=wanted.table != "none",
                    into_table=dense and inputs.table.dtype == torch.float32 and not ordered,
                    ordered=ordered,
                )
                found = remember(kind, launcher)
            launcher, checked = found
            route = launcher.route(batch, length, 0 if wanted.table == "sparse" else tokens)
            if route not in checked:
                run = partial(_backward, launcher, route)
                self_check.backward(run, inputs, grad, windows, wanted)
                checked.add(route)
            return _backward(launcher, route, inputs, grad, windows, wanted)

    def lrn_forward(self, x: Tensor, options: LrnOptions) -> Tensor:
        return self._lrn(None, x, options)

    def lrn_backward(self, grad: Tensor, x: Tensor, options: LrnOptions) -> Tensor:
        return self._lrn(grad, x, options)

    def _lrn(self, grad: Tensor | None, x: Tensor, options: LrnOptions) -> Tensor:
        channels = x.shape[2 if options.channels_last else 1]
        before, after = options.reach(channels)
        if before + after >= MAX_LRN_WINDOW:
            return plain.lrn(grad, x, options)
        device = x.get_device()
        window = (options.channels_last, options.pool, options.size > 0, before, after)
        places = alignments(x, grad)
        kind = (self.lrn, device, x.dtype, channels, window, options.beta == 0.75, *places)
        with on_device(device):
            launcher, checked = known.get(kind) or remember(
                kind, self.lrn(x, *window, options.beta)
            )
            if not checked:
                self_check.lrn(partial(_lrn, launcher), grad, x, options)
                checked.add("lrn")
            return _lrn(launcher, grad, x, options)


def _model_kind(inputs: ConvInputs, biases: Sequence[Tensor]) -> tuple[object, ...]:
    ids, table, static_table, weights, padding = inputs
    shapes = [weight.shape for weight in weights]
    places = alignments(table, static_table, *weights, *biases)
    return (ids is None, table.dtype, weights[0].dtype, *shapes, *padding, *places)


def _forward(
    launcher: ForwardLauncher,
    route: str,
    dtype: torch.dtype,
    relu: bool,
    inputs: ConvInputs,
    biases: Sequence[Tensor],
    lengths: Tensor | None,
) -> tuple[Tensor, Tensor]:
    features = inputs.table.new_empty(inputs.sizes()[0], launcher.features, dtype=dtype)
    windows = torch.empty_like(features, dtype=torch.int32)
    launcher(route, features, windows, inputs, biases, lengths, relu)
    return features, windows


def _backward(
    launcher: BackwardLauncher,
    route: str,
    inputs: ConvInputs,
    grad: Tensor,
    windows: Tensor,
    wanted: Wanted,
) -> Gradients:
    ids, table, _, weights, _ = inputs
    pairs = zip(weights, wanted.weights, strict=True)
    weight_grads = [torch.empty_like(weight) if asked else None for weight, asked in pairs]
    bias_grad = weights[0].new_empty(grad.shape[1]) if wanted.biases else None
    sums, by_token = launcher(
        route, weight_grads, bias_grad, inputs, grad, windows, wanted.padding_idx
    )

    if sums is not None and sums.dtype != table.dtype:
        sums = sums.to(table.dtype)
    if sums is None or by_token:
        return Gradients(sums, None, weight_grads, bias_grad)
    if ids is None:
        return Gradients(sums.view(table.shape), None, weight_grads, bias_grad)
    if wanted.table == "sparse":
        return Gradients(sums, ids.flatten().clone(), weight_grads, bias_grad)
    table_grad = sum_rows(ids.flatten(), sums, table.shape[0], wanted.padding_idx)
    return Gradients(table_grad, None, weight_grads, bias_grad)


def _lrn(launcher: LrnLauncher, grad: Tensor | None, x: Tensor, options: LrnOptions) -> Tensor:
    shrink = options.pool if options.pool and grad is None else 1
    result = x.new_empty(x.shape[0], x.shape[1] // shrink, x.shape[2])
    launcher(result, grad, x, options.alpha / max(options.size, 1), options.beta, options.k)
    return result
