"""Gives one module another `forward`. Its class, parameters and children stay as they are."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules import module as every_module

from ..ops._op import constant_when_compiled
from ._bound import BoundMethod

Model = TypeVar("Model", bound=nn.Module)
Forward = TypeVar("Forward", bound=Callable[..., Any])

_REPLICATE = "_replicate_for_data_parallel"
# accelerate, which places layers on devices, wraps `forward` and keeps the inner one here.
_INNER = "_old_forward"
_OURS: set[Callable[..., Any]] = set()
# The methods other than `forward` that a module may get, by name.
METHODS: dict[str, Callable[..., Any]] = {}
_LIBRARIES = ("torch", "transformers", "timm", "peft", "kernels", "warpsmith")
# What trainers leave around a model's `forward`, by where it is defined, and the variable that
# holds what it wraps. None of them changes what a call without labels means.
_TRAINERS = {
    "accelerate.utils.operations": "model_forward",
    "torch.amp.autocast_mode": "func",
    "trl.trainer.utils": "original_forward",
}


def as_forward(function: Forward) -> Forward:
    """accelerate binds it anew, as one of Python's methods, which pickle finds by their names."""
    function.__name__ = "forward"
    _OURS.add(function)
    return function


def as_method(function: Forward) -> Forward:
    METHODS[function.__name__] = function
    return function


def bind(module: nn.Module, name: str) -> None:
    module.__dict__[name] = BoundMethod(METHODS[name], module, name)


def unbind(module: nn.Module, name: str) -> None:
    if type(module.__dict__.get(name)) is BoundMethod:
        del module.__dict__[name]


def _home_of(function: Any) -> str:
    """Unlike `__module__`, functools.wraps does not copy it."""
    return getattr(function, "__globals__", {}).get("__name__") or type(function).__module__


@functools.cache
def _is_original(function: Any) -> bool:
    inner = getattr(function, "__wrapped__", None)
    return _home_of(function).partition(".")[0] in _LIBRARIES and (
        inner is None or _is_original(inner)
    )


@constant_when_compiled
def is_original(function: Any) -> bool:
    """Whether a library's function is the library's own, and not someone's patch."""
    return _is_original(function)


def type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def _slot(module: nn.Module) -> str:
    return _INNER if _INNER in module.__dict__ else "forward"


def _function_in(module: nn.Module) -> Any:
    own = module.__dict__.get(_slot(module))
    return type(module).forward if own is None else getattr(own, "__func__", own)


def _within_trainers(function: Any) -> Any:
    function = getattr(function, "__func__", function)
    if (name := _TRAINERS.get(_home_of(function))) is None:
        return function
    is_function = inspect.isfunction(function)
    variables = inspect.getclosurevars(function).nonlocals if is_function else vars(function)
    return _within_trainers(variables[name]) if name in variables else function


def is_installed(module: nn.Module) -> bool:
    """Whether it has a function of ours, even if something has wrapped it since."""
    function = _function_in(module)
    while function is not None:
        function = _within_trainers(function)
        if function in _OURS:
            return True
        function = getattr(function, "__wrapped__", None)
    return False


def was_installed(module: nn.Module) -> bool:
    return _REPLICATE in module.__dict__


def _is_hub_kernel(module: nn.Module) -> bool:
    """transformers takes these from its hub by default, as equals of the class's `forward`."""
    # Another patch may have come since, and `kernels` would not have noted it.
    package = sys.modules.get(_home_of(_function_in(module)).partition(".")[0])
    return "_kernel_repo" in module.__dict__ and hasattr(package, "layers")


def behind_hub(value: Any) -> Any:
    """If `kernels` has made a module of a function, or wrapped a `forward`: what it stands for."""
    function = type(value).forward if isinstance(value, nn.Module) else value
    if not inspect.isfunction(function) or _home_of(function).partition(".")[0] != "kernels":
        return value
    variables = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if hasattr(function, "__wrapped__") or "func" not in variables:
        return getattr(value, "__wrapped__", value)
    return variables["func"].cell_contents


def has_foreign_forward(module: nn.Module, *, on_class_too: bool = True) -> bool:
    function, plain = _function_in(module), type(module).forward
    is_known = function is plain or function in _OURS or _is_hub_kernel(module)
    return not is_known or (on_class_too and not is_original(plain))


def _is_own_or_ours(module: nn.Module, own: Any) -> bool:
    """`own` is a `forward` that the instance has."""
    plain = type(module).forward
    return isinstance(own, MethodType) and (own.__func__ in _OURS or own.__func__ is plain)


def has_known_forward(module: nn.Module) -> bool:
    own = module.__dict__.get("forward")
    is_known = own is None or type(own) is BoundMethod or _is_own_or_ours(module, own)
    return is_known and is_original(type(module).forward)


def means_its_class(module: nn.Module) -> bool:
    """As `has_known_forward`, but it looks through trainers' wrappers and hub kernels."""
    if "forward" not in module.__dict__ or has_known_forward(module):
        return has_known_forward(module)
    function, plain = _within_trainers(module.forward), type(module).forward
    is_known = function in _OURS or function is plain
    is_kernel = _INNER not in module.__dict__ and _is_hub_kernel(module)
    return (is_known or is_kernel) and is_original(plain)


def has_global_hooks() -> bool:
    return bool(
        every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def has_hooks(module: nn.Module) -> bool:
    """Forward hooks that do something in inference. transformers leaves two idle kinds behind."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    idle = ("output_capturing_hook", "make_inputs_require_grads")
    return any(getattr(hook, "__name__", "") not in idle for hook in hooks)


def is_bare(module: nn.Module) -> bool:
    """Whether calling it does nothing but its class's `forward`, global hooks aside.

    Parents ask at every call, since hooks and adapters come and go.
    """
    state = module.__dict__
    if state["_forward_hooks"] or state["_forward_pre_hooks"] or "_compiled_call_impl" in state:
        return False
    if state["_backward_hooks"] or state["_backward_pre_hooks"]:
        return False
    own = state.get("forward")
    return own is None or type(own) is BoundMethod or _is_own_or_ours(module, own)


@as_method
def _replicate_for_data_parallel(module: nn.Module) -> nn.Module:
    """`nn.DataParallel` copies attributes, which would stay bound to the original."""
    replica = type(module)._replicate_for_data_parallel(module)
    for name, method in list(replica.__dict__.items()):
        if type(method) is BoundMethod:
            replica.__dict__[name] = BoundMethod(method.__func__, replica, method.__name__)
    return replica


def install(module: nn.Module, forward: Callable[..., Any]) -> None:
    module.__dict__[_slot(module)] = BoundMethod(forward, module, "forward")
    bind(module, _REPLICATE)


def uninstall(module: nn.Module) -> None:
    slot = _slot(module)
    if slot in module.__dict__ and _function_in(module) in _OURS:
        del module.__dict__[slot]
        if slot == _INNER:
            module.__dict__[slot] = MethodType(type(module).forward, module)
    module.__dict__.pop(_REPLICATE, None)


def forward_with(model: nn.Module, changes: dict[str, Any], args: Any, kwargs: Any) -> Any:
    """Its class's `forward`, on a shallow copy with other attributes. Another thread may be using
    the model. What the call itself sets is copied back.
    """
    twin, before = object.__new__(type(model)), {**vars(model), **changes}
    vars(twin).update(before)
    output = type(model).forward(twin, *args, **kwargs)
    vars(model).update({k: x for k, x in vars(twin).items() if before.get(k, twin) is not x})
    return output


def check_model(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        came = f"is of type {type(model).__name__}"
        raise TypeError(f"warpsmith.{function}: `model` {came}; wanted a torch.nn.Module")


def own_tensors(module: nn.Module) -> Iterator[torch.Tensor]:
    for tensor in (*module._parameters.values(), *module._buffers.values()):
        if tensor is not None:
            yield tensor
