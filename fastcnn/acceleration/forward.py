"""`accelerate`, and what it puts in the place of a module's `forward`.

`torch.save(model)` records this module's classes, and `rebuilt`, by name, so they must stay here.
"""

import copy
import sys
import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastcnn import backends, reference, torch_private
from fastcnn.acceleration.call import Call
from fastcnn.acceleration.fusion import Kernels
from fastcnn.acceleration.plan import Plan
from fastcnn.acceleration.report import Report
from fastcnn.modules.charfcn import LRNCharFCN
from fastcnn.modules.textcnn import TextCNN

FUSED_TWINS = {reference.TextCNN: TextCNN, reference.LRNCharFCN: LRNCharFCN}
_WORTH_FINDING = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.LocalResponseNorm)
# These leave their fast path, which treats padding differently, if anything listens to them.
_ATTENTION = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_MOST_PLANS = 64
_LINEAR_LAYERS_OF_AN_ENCODER = 12  # two transformer blocks; highways and heads have fewer


class _Thread(threading.local):
    inside = False  # a `Followed` forward, so that those of its parts have nothing to do
    call: Call | None = None


_thread = _Thread()


def accelerate[Model: nn.Module](model: Model, verbose: bool = False) -> Model:
    """Make a module run its lookups, convolutions, activations and global maxima on the kernels.

    The module is changed in place, and returned. Whatever cannot be proved to give the same result
    runs as it was written, and so does the first call that needs gradients, which shows what can.

    Args:
        verbose: print what is fused and what stood in the way, whenever that changes.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate takes a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("accelerate cannot follow TorchScript: give it the module as it is written")
    install(model, Report(verbose), Kernels())
    return model


def install(model: nn.Module, report: Report, kernels: Kernels) -> None:
    """Parts get their own `forward` too, since other methods than the model's may call them."""
    for layer in model.modules():
        layer.__class__ = FUSED_TWINS.get(type(layer), type(layer))
        if isinstance(layer, torch.jit.ScriptModule) or torch_private.is_compiled_wrapper(layer):
            continue
        own = vars(layer).get("forward")
        if isinstance(own, Bound):
            own = own.__func__.own
        if own is None and type(layer).forward is nn.Module.forward:
            continue
        if type(layer) in FUSED_TWINS.values() and layer is model:
            return
        if isinstance(layer, _ATTENTION) or type(layer) in FUSED_TWINS.values():
            Bound(Unfollowed(own), layer).attach()
        elif layer is model or _has_findable_parts(layer):
            Bound(Followed(own, _outline(layer), report, kernels), layer).attach()


def could_fuse(model: nn.Module) -> bool:
    """False if it is made only of PyTorch's layers, and none is of a kind that fuses."""
    return any(isinstance(part, _WORTH_FINDING) or not _is_stock(part) for part in model.modules())


def _is_stock(layer: nn.Module) -> bool:
    return type(layer).__module__.startswith("torch.nn.")


def _has_findable_parts(layer: nn.Module) -> bool:
    if isinstance(layer, _WORTH_FINDING):
        return isinstance(layer, nn.LocalResponseNorm)
    return any(isinstance(part, _WORTH_FINDING) for part in layer.modules())


class Bound:
    """A method of one layer alone. Unlike `types.MethodType`, it survives pickling."""

    def __init__(self, function: "Unfollowed | Followed", layer: nn.Module) -> None:
        self.__func__, self.__self__ = function, layer

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Trainers choose the columns of a batch by its signature."""
        return self.__func__.written(self.__self__)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__code__", "__name__", "__qualname__"):  # which exporters read
            raise AttributeError(name)
        return getattr(self.__func__.own or type(self.__self__).forward, name)

    def attach(self) -> None:
        vars(self.__self__)["forward"] = self
        torch_private.on_replication(self.__self__, self.replicate)
        attributes = vars(self.__self__)
        attributes["__prepare_scriptable__"] = self.unaccelerated
        attributes.pop("__reduce_ex__", None)
        if self.__func__.own is None:  # which may refer to the layer, and cannot be saved before it
            attributes["__reduce_ex__"] = self.reduce

    def reduce(self, protocol: int) -> tuple[Any, ...]:
        """How to copy or pickle the layer, so that even a shallow copy has its own `forward`."""
        reduced: Any = type(self.__self__).__reduce_ex__(self.__self__, protocol)
        make, arguments, state, *rest = (*reduced, None)[: max(len(reduced), 3)]
        if isinstance(state, dict):
            state = {name: value for name, value in state.items() if not _is_attached(value)}
        return rebuilt, (make, arguments, self.__func__), state, *rest

    def unaccelerated(self) -> nn.Module:
        """The layer as it was written, for `torch.jit.script`, which edits what it is given."""
        twin = copy.copy(self.__self__)
        for name, value in list(vars(twin).items()):
            if _is_attached(value):
                delattr(twin, name)
            elif isinstance(value, dict):
                vars(twin)[name] = copy.copy(value)
        return twin

    def replicate(self) -> nn.Module:
        """DataParallel's replicas must each run on their own parameters."""
        replica = torch_private.replica_of(self.__self__)
        Bound(self.__func__, replica).attach()
        return replica


def _is_attached(value: Any) -> bool:
    return isinstance(value, Bound) or isinstance(getattr(value, "__self__", None), Bound)


def rebuilt[Model: nn.Module](
    make: Callable[..., Model], arguments: Any, function: "Unfollowed | Followed"
) -> Model:
    layer = make(*arguments)
    Bound(function, layer).attach()
    return layer


class _Forward:
    def __init__(self, own: Callable[..., Any] | None) -> None:
        self.own = own  # a `forward` that the layer had as an attribute

    def written(self, layer: nn.Module) -> Callable[..., Any]:
        return self.own or partial(type(layer).forward, layer)


class Unfollowed(_Forward):
    """Runs a layer that has nothing to gain, with no `Call` listening."""

    def __call__(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        call = None if torch.compiler.is_compiling() else _thread.call
        if call is None or not torch_private.remove_function_mode(call):
            return self.written(layer)(*args, **kwargs)
        try:
            call.release((args, kwargs), f"{type(layer).__name__} needs its whole output")
            call.findings.has_fused_parts |= type(layer) in FUSED_TWINS.values()
            return self.written(layer)(*args, **kwargs)
        finally:
            call.__enter__()


class Followed(_Forward):
    """Runs a layer's `forward` under a `Call`, unless one is under way."""

    def __init__(
        self,
        own: Callable[..., Any] | None,
        outline: tuple[str, bool, bool],
        report: Report,
        kernels: Kernels,
    ) -> None:
        super().__init__(own)
        self.outline, self.report, self.kernels = outline, report, kernels
        self.plans: dict[Hashable, Plan] = {}
        self.fuses = {False: True, True: True}  # by `training`, for all that is known

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "plans": {}}  # they know the parameters by their ids

    def __call__(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            if self.fuses[layer.training] and _stays_eager(*self.outline):
                return _run_eagerly(self._enter, layer, args, kwargs)
            return self.written(layer)(*args, **kwargs)
        if "torch._dynamo" in sys.modules:  # it may have skipped this frame, and take up the next
            return _run_eagerly(self._enter, layer, args, kwargs)
        return self._enter(layer, args, kwargs)

    def _enter(self, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        forward = self.written(layer)
        if _thread.inside or not backends.wanted():
            return forward(*args, **kwargs)
        _thread.inside = True
        try:
            return self._follow(layer, forward, args, kwargs)
        finally:
            _thread.inside = False

    def _follow(
        self, layer: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if obstacle := _setting_in_the_way():
            self.report.of_setting(type(layer).__name__, obstacle)
            return forward(*args, **kwargs)
        kind = kind_of_call(layer, args, kwargs)
        if (plan := self.plans.get(kind)) is None:
            if len(self.plans) >= _MOST_PLANS:
                self.plans = {}
            plan = self.plans[kind] = Plan()
        plan.calls += 1
        if plan.ignores_all():
            return forward(*args, **kwargs)

        call = _thread.call = Call(plan, self.kernels)
        try:
            with call:
                result = forward(*args, **kwargs)
            call.finish()
        finally:
            _thread.call = None
            changed = plan.learn(call.findings)
        self.fuses[layer.training] = not plan.ignores_all()
        if changed or plan.calls <= 2:
            self.report.of_call(layer, call.findings, may_warn=plan.calls <= 2)
        return result


def _outline(layer: nn.Module) -> tuple[str, bool, bool]:
    """The arguments of `_stays_eager`, to which the compiler can pass only constants."""
    _, *parts = layer.modules()
    linear = sum(isinstance(part, nn.Linear) for part in parts)
    callable_parts = (part for part in parts if type(part).forward is not nn.Module.forward)
    has_followed_parts = any(map(_has_findable_parts, callable_parts))
    return type(layer).__name__, linear >= _LINEAR_LAYERS_OF_AN_ENCODER, has_followed_parts


@torch_private.constant_when_compiled
def _stays_eager(name: str, is_encoder: bool, has_followed_parts: bool) -> bool:
    """The compiler cannot trace a `Call`, and on a TextCNN it gains far less than the kernels do.

    A model that is mostly something else, such as an encoder under a head, is left to it.
    """
    if torch.compiler.is_exporting():
        return False
    if torch_private.compiler_needs_one_graph():
        Report(verbose=False).of_setting(name, "torch.compile(fullgraph=True)")
        return False
    if is_encoder and not has_followed_parts:
        Report(verbose=False).of_setting(name, "torch.compile, for the sake of its linear layers")
    return not is_encoder


@torch_private.never_compiled
def _run_eagerly(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def _setting_in_the_way() -> str | None:
    if torch_private.saves_through_hooks():
        return "activation checkpointing, or other hooks on saved tensors"
    if torch_private.under_torch_func() or torch_private.under_forward_ad():
        return "torch.func or forward AD"
    return None


def kind_of_call(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """The switches that commonly send a `forward` another way. Each setting is watched anew."""
    kind: list[Any] = [torch.is_grad_enabled(), torch_private.global_hook_ids(), *kwargs]
    for value in (*args, *kwargs.values()):
        kind.append(
            value.requires_grad if isinstance(value, Tensor) else value is True or type(value)
        )
    layers: list[nn.Module | None] = [model]
    for layer in layers:
        if layer is not None:
            kind += layer.training, torch_private.hook_ids(layer)
            if not _is_stock(layer):
                kind += [name for name, value in vars(layer).items() if value is True]
            layers += torch_private.sublayers(layer)
    return tuple(kind)
