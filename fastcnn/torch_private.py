"""Every private name of PyTorch's that fastcnn uses, so that a rename there is one change here.

Each is looked up when it is called, never on import.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module


def constant_when_compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """`torch.compiler.disable`, without importing Dynamo until the function is called."""
    return getattr(torch, "_disable_dynamo", torch.compiler.disable)(function)


def compiler_needs_one_graph() -> bool:
    """To be asked while Dynamo traces: whether breaking the graph would be an error."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    return bool(tracer.one_graph or tracer.error_on_graph_break)


def is_compiled_wrapper(layer: Any) -> bool:
    """Whether `torch.compile` made it, around another module."""
    return "_orig_mod" in layer._modules


def under_any_autocast() -> bool:
    return torch._C._is_any_autocast_enabled()


def under_torch_func() -> bool:
    return torch._C._are_functorch_transforms_active()


def under_forward_ad() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def under_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def convolutions_use_tf32() -> bool:
    """`torch.backends.cudnn.conv.fp32_precision`, without that attribute's slow look-up."""
    return torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32"


def current_stream_handle(device: int) -> int:
    """`torch.cuda.current_stream(device).cuda_stream`, without building a Stream."""
    return torch._C._cuda_getCurrentRawStream(device)


def has_hooks(layer: nn.Module) -> bool:
    """Whether calling `layer` would run any hook, its own or a global one."""
    return bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def hook_ids(layer: nn.Module) -> tuple[int, ...]:
    """Numbers that tell apart the hooks which calling `layer` would run."""
    return (
        *layer._forward_hooks,
        *layer._forward_pre_hooks,
        *layer._backward_hooks,
        *layer._backward_pre_hooks,
    )


def global_hook_ids() -> tuple[int, ...]:
    return (
        *torch_module._global_forward_hooks,
        *torch_module._global_forward_pre_hooks,
        *torch_module._global_backward_hooks,
        *torch_module._global_backward_pre_hooks,
    )


def sublayers(layer: Any) -> Iterable[nn.Module | None]:
    """`layer.children()`, without its search for repeats."""
    return layer._modules.values()


def on_replication(layer: Any, replicate: Callable[[], nn.Module]) -> None:
    """Have DataParallel get its copies of `layer` from `replicate`."""
    layer._replicate_for_data_parallel = replicate


def replica_of(layer: Any) -> nn.Module:
    return type(layer)._replicate_for_data_parallel(layer)


def autograd_context() -> tuple[bool, bool]:
    """Changes inside a custom autograd function, inference mode, and activation checkpointing."""
    return torch._C._is_fwd_grad_enabled(), saves_through_hooks()


def saves_through_hooks() -> bool:
    """As under activation checkpointing, which needs a second run to save the same tensors."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def tensor_without_memory[Subclass: Tensor](
    kind: type[Subclass], shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Subclass:
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def become(tensor: Tensor, value: Tensor, kind: type[Tensor]) -> None:
    """`torch.utils.swap_tensors`, which would refuse tensors that autograd or a weakref holds."""
    value.__class__, tensor.__class__ = type(tensor), kind
    torch._C._swap_tensor_impl(tensor, value)


def subclasses_ignored() -> AbstractContextManager[None]:
    """Inside it, no tensor's `__torch_function__` is called."""
    return torch._C.DisableTorchFunctionSubclass()


def remove_function_mode(mode: object) -> bool:
    """Leave a `TorchFunctionMode` for now, if it is the innermost; entering it puts it back."""
    count = torch._C._len_torch_function_stack()
    if not count or torch._C._get_function_stack_at(count - 1) is not mode:
        return False
    torch._C._pop_torch_function_stack()
    return True


def weight_and_bias(layer: Any) -> tuple[Tensor, Tensor | None]:
    """Faster than the attributes, which only a parametrized layer needs."""
    own = layer._parameters
    if "weight" in own and "bias" in own:
        return own["weight"], own["bias"]
    return layer.weight, layer.bias


def edit_count(tensor: Tensor) -> int:
    """How often `tensor` has been changed in place."""
    return tensor._version


def sparse_rows(rows: Tensor, values: Tensor, shape: Sequence[int], **options: bool) -> Tensor:
    """A table's sparse gradient, unchecked. `sparse_coo_tensor` warns of that even when told to."""
    return torch.ops.aten._sparse_coo_tensor_unsafe.default(rows[None], values, shape, **options)


def rows_and_values(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """What a sparse gradient stores, repeats included. The public methods would sum those first."""
    return sparse._indices()[0], sparse._values()


def may_use_amx() -> bool:
    """Asks the operating system for the use of the processor's AMX tiles."""
    return torch.cpu._init_amx()
