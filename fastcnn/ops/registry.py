"""Registration of a backend primitive as the operator `fastcnn::<name>`."""

from collections.abc import Callable
from typing import Any

import torch

from fastcnn.torch_private import under_dispatch_mode, under_torch_func

# Library, not custom_op: a call costs a third as much, and importing it does not load Dynamo.
_library = torch.library.Library("fastcnn", "DEF")


def register(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastcnn::{name}", fake, lib=_library)
    return getattr(torch.ops.fastcnn, name).default


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether a call must go through its operator. Eager calls skip it, and 20 us of dispatch."""
    return (
        torch.compiler.is_compiling()
        or type(tensor) not in (torch.Tensor, torch.nn.Parameter)
        or under_dispatch_mode()
        or under_torch_func()
    )


def eager_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` without its 20 us of Python for torch.func, which gets the reference."""
    return super(torch.autograd.Function, function).apply


def backward_backend(forward_backend: str) -> str:
    """With create_graph=True, the backward pass must be made of operators that autograd knows."""
    return "plain" if torch.is_grad_enabled() else forward_backend


def refuse_second_derivatives() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "the character net's kernels have no second derivatives (create_graph=True): "
            'run the forward pass under fastcnn.use_backend("reference")'
        )
