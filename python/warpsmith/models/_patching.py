"""Gives one module another `forward`. Its class, parameters and children stay as they are."""

from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules import module as every_module

Model = TypeVar("Model", bound=nn.Module)
Forward = TypeVar("Forward", bound=Callable[..., Any])

_REPLICATE = "_replicate_for_data_parallel"
# accelerate, which places layers on devices, wraps `forward` and keeps the inner one here.
_INNER = "_old_forward"
_OURS: set[Callable[..., Any]] = set()


def as_forward(function: Forward) -> Forward:
    """Pickle finds a method by its name, so a pickled model comes back as a plain one."""
    function.__name__ = "forward"
    _OURS.add(function)
    return function


def type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def _slot(module: nn.Module) -> str:
    return _INNER if _INNER in module.__dict__ else "forward"


def _function_in(module: nn.Module) -> Any:
    own = module.__dict__.get(_slot(module))
    return type(module).forward if own is None else getattr(own, "__func__", own)


def is_installed(module: nn.Module) -> bool:
    """Whether it has a function of ours, even if something has wrapped it since."""
    function = module.__dict__.get(_slot(module))
    while function is not None:
        function = getattr(function, "__func__", function)
        if function in _OURS:
            return True
        function = getattr(function, "__wrapped__", None)
    return False


def has_foreign_forward(module: nn.Module) -> bool:
    function = _function_in(module)
    return function is not type(module).forward and function not in _OURS


def has_known_forward(module: nn.Module) -> bool:
    own = module.__dict__.get("forward")
    if own is None:
        return True
    return isinstance(own, MethodType) and (
        own.__func__ in _OURS or own.__func__ is type(module).forward
    )


def has_global_hooks() -> bool:
    return bool(
        every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def is_bare(module: nn.Module) -> bool:
    """Whether calling it does nothing but its class's `forward`, so that a parent may fuse it.

    Parents ask at every call, since hooks and adapters come and go.
    """
    if module._forward_hooks or module._forward_pre_hooks:
        return False
    if module._backward_hooks or module._backward_pre_hooks or has_global_hooks():
        return False
    return "forward" not in module.__dict__ or has_known_forward(module)


def is_fusable(module: nn.Module, forward: Callable[..., Any]) -> bool:
    """Whether calling it does nothing but that function of ours."""
    own = module.__dict__.get("forward")
    return isinstance(own, MethodType) and own.__func__ is forward and is_bare(module)


def _replicate_for_data_parallel(module: nn.Module) -> nn.Module:
    """`nn.DataParallel` copies attributes, which would stay bound to the original."""
    replica = type(module)._replicate_for_data_parallel(module)
    for name in ("forward", _REPLICATE):
        method = replica.__dict__.get(name)
        if isinstance(method, MethodType) and method.__self__ is module:
            replica.__dict__[name] = MethodType(method.__func__, replica)
    return replica


def install(module: nn.Module, forward: Callable[..., Any]) -> None:
    module.__dict__[_slot(module)] = MethodType(forward, module)
    module.__dict__[_REPLICATE] = MethodType(_replicate_for_data_parallel, module)


def uninstall(module: nn.Module) -> None:
    slot = _slot(module)
    if _function_in(module) in _OURS:
        del module.__dict__[slot]
        if slot == _INNER:
            module.__dict__[slot] = MethodType(type(module).forward, module)
    module.__dict__.pop(_REPLICATE, None)


def check_model(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        came = f"is of type {type(model).__name__}"
        raise TypeError(f"warpsmith.{function}: `model` {came}; wanted a torch.nn.Module")


def own_tensors(module: nn.Module) -> Iterator[torch.Tensor]:
    for tensor in (*module._parameters.values(), *module._buffers.values()):
        if tensor is not None:
            yield tensor
