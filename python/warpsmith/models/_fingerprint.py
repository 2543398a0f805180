"""All that a CUDA graph of a model depends on, but the values in its tensors."""

import functools
import inspect
import operator
import weakref
from collections.abc import Hashable, Iterable, Iterator
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from .. import _backend
from .._native import loader
from ._patching import behind_hub

_CONSTANTS = {type(None), bool, int, float, str, torch.dtype}
# What every module has, other than these, has no effect on a forward pass.
_MEMBERS = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
_BOOKKEEPING = set(vars(nn.Module())) - {"training", *_MEMBERS}


@functools.cache
def _places(kind: type, forward: Any) -> list[tuple[Any, str]]:
    """Where the `forward` finds its helpers: the methods and the functions that it names."""
    places: list[tuple[Any, str]] = [(kind, "forward")]
    waiting = [forward]
    while waiting:
        function = inspect.unwrap(waiting.pop())
        for name in function.__code__.co_names if inspect.isfunction(function) else ():
            for holder, names in ((kind, vars(kind)), (function.__globals__, function.__globals__)):
                value = behind_hub(names.get(name))
                is_new = not any(holder is other and name == own for other, own in places)
                if inspect.isfunction(value) and is_new:
                    places.append((holder, name))
                    is_local = inspect.unwrap(value).__globals__ is function.__globals__
                    waiting += [value] if is_local else []
    return places


def functions_of(kinds: Iterable[type]) -> Iterator[tuple[str, Any]]:
    """By name, as they are now."""
    for kind in kinds:
        for holder, name in _places(kind, kind.forward):  # type: ignore[attr-defined]
            found = holder.get(name) if type(holder) is dict else getattr(holder, name, None)
            yield name, found if inspect.isfunction(found) else behind_hub(found)


def _place_of(tensor: Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _summary(value: Any) -> Any:
    # `isinstance` would ask a config for its class, which transformers makes slow.
    kind = type(value)
    if kind in _CONSTANTS or kind in (FunctionType, BuiltinFunctionType):
        return value
    if issubclass(kind, dict):
        return tuple((key, _summary(x)) for key, x in value.items()) if value else ()
    if issubclass(kind, (list, tuple)):
        return tuple(map(_summary, value))
    if issubclass(kind, Tensor):
        return _place_of(value)
    if issubclass(kind, functools.partial):
        return _summary((value.func, value.args, value.keywords))
    return kind


def _configs_of(modules: Iterable[nn.Module]) -> list[Any]:
    configs = (vars(module).get("config") for module in modules)
    unviewed = (getattr(x, "shared", x) for x in {id(x): x for x in configs}.values())
    return list({id(x): x for x in unviewed if hasattr(x, "__dict__")}.values())


def settings() -> Hashable:
    """Of the process, by which ops choose their kernels."""
    return _backend.current(), torch.backends.cuda.matmul.fp32_precision


def fingerprint(modules: list[nn.Module], ignored: Iterable[str] = ()) -> Hashable:
    """It holds no module and no tensor. Attributes with the `ignored` names are left out."""
    skipped = _BOOKKEEPING.union(ignored, ("_modules", "_parameters", "_buffers"))
    states: list[Any] = []
    # Spelled out, since every call of `generate` waits for it.
    for module in modules:
        state = vars(module)
        states += type(module), *state["_modules"]
        for tensor in (*state["_parameters"].values(), *state["_buffers"].values()):
            states.append(None if tensor is None else _place_of(tensor))
        for name in sorted(state.keys() - skipped):
            value = state[name]
            states.append(value if type(value) in _CONSTANTS else _summary(value))
    kinds = tuple(dict.fromkeys(map(type, modules)))
    configs = _summary([vars(config) for config in _configs_of(modules)])
    return tuple(states), tuple(functions_of(kinds)), configs, settings()


def _values_in(containers: list[Any]) -> list[Any]:
    values: list[Any] = []
    for container in filter(None, containers):
        values += container.values() if isinstance(container, dict) else container
    return values


class _Contents:
    """What dictionaries and lists hold, by identity, and where tensors lie."""

    def __init__(self, containers: list[Any], tensors: list[Tensor]) -> None:
        self._containers, self._tensors = containers, tensors
        self._values, self._facts = _values_in(containers), self._read_facts()

    def _read_facts(self) -> Any:
        return list(map(len, self._containers)), list(map(_place_of, self._tensors))

    def is_same(self) -> bool:
        values = _values_in(self._containers)
        return all(map(operator.is_, values, self._values)) and self._read_facts() == self._facts


class Watch:
    """Tells whether a model has changed, much faster than a new fingerprint would.

    It holds the modules' dictionaries, and compares what is in them by identity.
    """

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._kinds = tuple(dict.fromkeys(map(type, modules)))
        containers: list[Any] = []
        for owner in (*modules, *_configs_of(modules)):
            state = vars(owner)
            # The model's own dictionary may refer to the model, which must not be kept alive.
            containers += [state] if owner is not model else []
            containers += [
                value
                for name, value in state.items()
                if name not in _BOOKKEEPING and isinstance(value, dict | list)
            ]
        tensors = [x for x in _values_in(containers) if isinstance(x, Tensor)]
        contents = _Contents if loader.module is None else loader.module.Contents
        self._model, self._contents = weakref.ref(model), contents(containers, tensors)
        self._rest = self._cheap_facts(model)

    def _cheap_facts(self, model: nn.Module) -> Any:
        own = [x for x in vars(model).values() if type(x) in _CONSTANTS]
        return own, list(functions_of(self._kinds)), settings()

    def is_same(self, model: nn.Module) -> bool:
        is_kept = self._model() is model and self._contents.is_same()
        return is_kept and self._cheap_facts(model) == self._rest
