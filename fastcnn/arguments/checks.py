"""Argument checks, with messages that name the offending value."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastcnn.torch_private import under_torch_func

FLOAT_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def floats(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, float64, bfloat16 or float16, not {tensor.dtype}")


def integers(name: str, tensor: Tensor, rank: int, device: torch.device) -> Tensor:
    """Return `tensor` as int64."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    wide = tensor.dtype == torch.int64
    if not wide and tensor.dtype != torch.int32:
        raise TypeError(f"{name} must be int64 or int32, not {tensor.dtype}")
    if tensor.dim() != rank:
        shape = "[batch, length]" if rank == 2 else "[batch]"
        raise ValueError(f"{name} must have the shape {shape}, not {list(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the weights are on {device}")
    return tensor if wide else tensor.long()


def text_lengths(lengths: Tensor, batch: int, device: torch.device) -> Tensor:
    if isinstance(lengths, Tensor) and lengths.is_cpu:  # as pack_padded_sequence wants them
        lengths = lengths.to(device)
    lengths = integers("lengths", lengths, 1, device)
    if lengths.shape[0] != batch:
        raise ValueError(f"lengths has {lengths.shape[0]} entries for a batch of {batch}")
    return lengths


def flat_batch(
    texts: Tensor, lengths: Tensor | None, inner: int
) -> tuple[Tensor, Tensor | None, torch.Size]:
    """Join the dimensions before the last `inner` into one, and return their sizes too."""
    leading = texts.shape[:-inner]
    if isinstance(lengths, Tensor):
        if lengths.shape != leading:
            raise ValueError(f"lengths has the shape {list(lengths.shape)}, not {list(leading)}")
        lengths = lengths.flatten()
    return texts.flatten(0, -inner - 1), lengths, leading


def values(ids: Tensor | None, rows: int, lengths: Tensor | None = None) -> None:
    """The checks that kernels make as they read, for code made of PyTorch's own operators."""
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    if traced or under_torch_func():
        return
    if ids is not None and ids.is_cpu and ids.numel():
        for extreme in map(int, ids.aminmax()):
            if not 0 <= extreme < rows:
                raise IndexError(f"id {extreme} is outside the table's {rows} rows")
    if lengths is not None and lengths.is_cpu and bool((lengths < 0).any()):
        raise ValueError(f"lengths holds the negative value {int(lengths.min())}")


def is_capturing(tensor: Tensor) -> bool:
    """Whether a CUDA graph is being recorded, so that nothing may wait for the tensor's values."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def compute_dtype(device_type: str, dtype: torch.dtype) -> torch.dtype:
    """The dtype that a convolution of such inputs has here."""
    if dtype != torch.float64 and device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return dtype


def filters(
    source: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], dtype: torch.dtype
) -> None:
    """Check weights and biases against the table or float input that they convolve."""
    if len(weights) == 0:
        raise ValueError("weights is empty: at least one filter width is needed")
    if len(biases) != len(weights):
        raise ValueError(f"there are {len(weights)} weights but {len(biases)} biases")
    dim, device = source.shape[-1], source.device
    for index, weight in enumerate(weights):
        floats("each weight", weight)
        shape, bias = weight.shape, biases[index]
        conv1d = len(shape) == 3 and shape[1] == dim
        conv2d = len(shape) == 4 and shape[1] == 1 and shape[3] == dim
        if not (conv1d or conv2d) or 0 in shape:
            raise ValueError(
                f"weights[{index}] has the shape {list(shape)}, not [filters, {dim}, width] "
                f"or [filters, 1, width, {dim}] with every size positive"
            )
        if bias is not None and bias.shape != (shape[0],):
            raise ValueError(f"biases[{index}] has the shape {list(bias.shape)}, not [{shape[0]}]")
        for name, tensor in (("weights", weight), ("biases", bias)):
            if tensor is None:
                continue
            if tensor.device != device:
                raise ValueError(f"{name}[{index}] is on {tensor.device}, the input on {device}")
            if tensor.dtype != weights[0].dtype or (
                tensor.dtype != source.dtype and compute_dtype(device.type, tensor.dtype) != dtype
            ):
                raise TypeError(
                    f"{name}[{index}] is {tensor.dtype}, but the input is {source.dtype} "
                    f"and weights[0] is {weights[0].dtype}"
                )


def second_table(static_table: Tensor, table: Tensor) -> None:
    found, wanted = ((list(t.shape), t.dtype, t.device) for t in (static_table, table))
    if found != wanted:
        raise ValueError(f"static_table is {found}, but table is {wanted}")


def lrn_arguments(x: Tensor, size: int, smallest_size: int) -> None:
    floats("the input", x)
    if x.dim() < 3:
        raise ValueError(f"the input must be [batch, channels, ...], not {list(x.shape)}")
    if not isinstance(size, int) or size < smallest_size:
        raise ValueError(f"size must be an integer of at least {smallest_size}, not {size!r}")
