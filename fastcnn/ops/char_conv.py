"""The character net's linear layers, on channels-last texts.

The CPU kernels serve eager mode, where they are measurably faster than oneDNN: their backward pass
skips the zeros that ReLU and pooling leave in the gradient. Everything else goes to PyTorch's own
operators. For half types the kernels' results are in float32, so that no sum between two layers,
such as the blank tail's gradient, is taken in 8 bits.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcnn import backends
from fastcnn.arguments.checks import compute_dtype
from fastcnn.backends.interface import CharacterKernels
from fastcnn.backends.support import gpu
from fastcnn.ops.registry import refuse_second_derivatives


def _kernels(x: Tensor, weight: Tensor) -> CharacterKernels | None:
    if torch.compiler.is_compiling():
        return None
    backend = backends.choose(weight.device.type, weight.dtype)
    return (
        None if backend == backends.REFERENCE or not x.numel() else backends.get(backend).characters
    )


def _widened(values: Tensor) -> Tensor:
    return values.float() if values.itemsize < 4 else values


def _is_symbolic(size: int) -> bool:
    if not torch.compiler.is_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import

    return not has_static_value(size)


def look_up(ids: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Conv1d of one-hot ids [B, L], as a sum of one column of weights per tap: [B, T, F]."""
    on_gpu = backends.choose(weight.device.type, weight.dtype) not in ("cpu", backends.REFERENCE)
    dtype = compute_dtype(weight.device.type, weight.dtype)
    if on_gpu and gpu.prefers_one_hot(int(weight.shape[1]), dtype):
        return _convolve_one_hot(ids, weight, bias, dtype)
    if kernels := _kernels(ids, weight):
        weight = _widened(weight)
    table = F.pad(weight.permute(2, 1, 0), (0, 0, 1, 0))  # a blank adds nothing
    if on_gpu:
        # Most ids are blanks, and a GPU would sum their gradients one after another.
        scores = _sum_columns(ids, table, skip_blanks=True)
        return scores if bias is None else scores + bias
    if bias is not None:
        table = torch.cat([table[:1] + bias, table[1:]])
    if kernels:
        return _LookUp.apply(kernels, ids.contiguous(), table.contiguous())
    return _sum_columns(ids, table, skip_blanks=False)


def _convolve_one_hot(
    ids: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    symbols = weight.shape[1]
    extra = -symbols % 8  # tensor cores take channels in eights
    vectors = torch.eye(symbols, symbols + extra, dtype=dtype, device=weight.device)
    one_hot = F.embedding(ids, F.pad(vectors, (0, 0, 1, 0)))
    return convolve(one_hot, F.pad(weight, (0, 0, 0, extra)), bias)


def _sum_columns(ids: Tensor, table: Tensor, skip_blanks: bool) -> Tensor:
    """`table` is [tap, id, filter]."""
    width, rows, filters = table.shape
    windows = ids.unfold(1, width, 1)
    bags = windows + torch.arange(width, device=ids.device) * rows
    if skip_blanks:
        bags = bags * (windows != 0)
    skipped, columns = 0 if skip_blanks else None, table.flatten(0, 1).contiguous()
    scores = F.embedding_bag(bags.flatten(0, 1), columns, mode="sum", padding_idx=skipped)
    return scores.view(bags.shape[0], bags.shape[1], filters)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Conv1d from [B, L, C] to [B, T, F]."""
    if kernels := _kernels(x, weight):
        x, dtype = _widened(x), compute_dtype(weight.device.type, weight.dtype)
        fits = x.shape[2] == weight.shape[1] and x.shape[1] >= weight.shape[2]
        if not fits or x.dtype != torch.promote_types(weight.dtype, torch.float32):
            raise ValueError(
                f"a {weight.dtype} layer {list(weight.shape)} cannot follow one that gives "
                f"{x.shape[1]} positions of {x.shape[2]} {x.dtype} channels"
            )
        bias = None if bias is None else bias.to(x.dtype).expand(len(weight)).contiguous()
        return _Convolve.apply(kernels, dtype, x.contiguous(), weight.contiguous(), bias)
    if weight.shape[2] == 1:
        return F.linear(x, weight.squeeze(2), bias)
    if _is_symbolic(x.shape[1]):  # Inductor's convolution would fail, or recompile for each length
        return F.linear(x.unfold(1, weight.shape[2], 1).flatten(2), weight.flatten(1), bias)
    # Conv1d would copy its input to channels-first, where the libraries are slower.
    scores = F.conv2d(x.unsqueeze(1).permute(0, 3, 1, 2), weight.unsqueeze(2), bias)
    return scores.squeeze(2).transpose(1, 2)


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: CharacterKernels, ids: Tensor, table: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.kernels, ctx.symbols = kernels, table.shape[1]
        return kernels.look_up(ids, table)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor]:
        refuse_second_derivatives()
        kernels: CharacterKernels = ctx.kernels
        (ids,) = ctx.saved_tensors
        return None, None, kernels.look_up_gradient(grad.contiguous(), ids, ctx.symbols)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        kernels: CharacterKernels,
        dtype: torch.dtype,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.kernels, ctx.dtype = kernels, dtype
        return kernels.convolve(x, weight, bias, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        kernels: CharacterKernels = ctx.kernels
        (x, weight), flowing = ctx.saved_tensors, grad.contiguous()
        _, _, need_x, need_weight, need_bias = ctx.needs_input_grad
        return (
            None,
            None,
            kernels.input_gradient(flowing, x, weight, ctx.dtype) if need_x else None,
            kernels.weight_gradient(flowing, x, weight, ctx.dtype) if need_weight else None,
            grad.sum((0, 1)) if need_bias else None,
        )
