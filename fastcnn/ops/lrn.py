"""Local response normalisation, alone or behind ReLU + max-pool. See `backends.interface`."""

from typing import Any

import torch
from torch import Tensor

from fastcnn import backends
from fastcnn.backends.records import LrnOptions
from fastcnn.ops.registry import backward_backend, eager_apply, is_traced, register

_OPTIONS = "bool channels_last, int pool, int size, float alpha, float beta, float k"


def _empty_output(x: Tensor, options: LrnOptions) -> Tensor:
    return x.new_empty(x.shape[0], x.shape[1] // max(options.pool, 1), x.shape[2])


def _forward(backend: str, x: Tensor, options: LrnOptions) -> Tensor:
    if x.numel() == 0:
        return _empty_output(x, options)
    return backends.get(backend).lrn_forward(x.contiguous(), options)


def _backward(backend: str, grad: Tensor, x: Tensor, options: LrnOptions) -> Tensor:
    if x.numel() == 0:
        return x.new_empty(x.shape)
    return backends.get(backend).lrn_backward(grad.contiguous(), x.contiguous(), options)


forward_op = register(
    f"lrn_forward(str backend, Tensor x, {_OPTIONS}) -> Tensor",
    lambda backend, x, *options: _forward(backend, x, LrnOptions(*options)),
    lambda backend, x, *options: _empty_output(x, LrnOptions(*options)),
)
backward_op = register(
    f"lrn_backward(str backend, Tensor grad, Tensor x, {_OPTIONS}) -> Tensor",
    lambda backend, grad, x, *options: _backward(backend, grad, x, LrnOptions(*options)),
    lambda backend, grad, x, *options: x.new_empty(x.shape),
)


def lrn(x: Tensor, backend: str, options: LrnOptions) -> Tensor:
    if x.requires_grad and torch.is_grad_enabled():
        return (LRN.apply if torch.compiler.is_compiling() else _apply_eagerly)(x, backend, options)
    return forward_op(backend, x, *options) if is_traced(x) else _forward(backend, x, options)


class LRN(torch.autograd.Function):
    """Saves only the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, backend: str, options: LrnOptions) -> Tensor:
        ctx.backend, ctx.options = backend, options
        ctx.save_for_backward(x)
        return lrn(x, backend, options)  # gradients are off in here

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (x,) = ctx.saved_tensors
        if is_traced(grad):
            return backward_op(ctx.backend, grad, x, *ctx.options), None, None
        return _backward(backward_backend(ctx.backend), grad, x, ctx.options), None, None


_apply_eagerly = eager_apply(LRN)
