"""Local response normalisation, alone or behind ReLU + max-pool. See `backends.interface`."""

from typing import Any

import torch
from torch import Tensor

from fastcnn import backends
from fastcnn.ops.registry import is_traced, refuse_second_derivatives, register

_OPTIONS = "bool channels_last, int pool, int size, float alpha, float beta, float k"


def _forward_fake(backend: str, x: Tensor, channels_last: bool, pool: int, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], x.shape[1] // max(pool, 1), x.shape[2])


def _forward(backend: str, x: Tensor, channels_last: bool, pool: int, *constants: Any) -> Tensor:
    if x.numel() == 0:
        return _forward_fake(backend, x, channels_last, pool)
    return backends.get(backend).lrn_forward(x.contiguous(), channels_last, pool, *constants)


def _backward_fake(backend: str, grad: Tensor, x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _backward(backend: str, grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    if x.numel() == 0:
        return _backward_fake(backend, grad, x)
    return backends.get(backend).lrn_backward(grad.contiguous(), x.contiguous(), *options)


forward_op = register(
    f"lrn_forward(str backend, Tensor x, {_OPTIONS}) -> Tensor", _forward, _forward_fake
)
backward_op = register(
    f"lrn_backward(str backend, Tensor grad, Tensor x, {_OPTIONS}) -> Tensor",
    _backward,
    _backward_fake,
)


def lrn(x: Tensor, backend: str, options: tuple[Any, ...]) -> Tensor:
    if x.requires_grad and torch.is_grad_enabled():
        return LRN.apply(x, backend, options)
    return (forward_op if is_traced(x) else _forward)(backend, x, *options)


class LRN(torch.autograd.Function):
    """Saves only the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, backend: str, options: tuple[Any, ...]) -> Tensor:
        ctx.backend, ctx.options = backend, options
        ctx.save_for_backward(x)
        return lrn(x, backend, options)  # gradients are off in here

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        refuse_second_derivatives()
        run = backward_op if is_traced(grad) else _backward
        return run(ctx.backend, grad, *ctx.saved_tensors, *ctx.options), None, None
