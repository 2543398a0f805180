"""A method that one module has in place of its class's."""

import copy
import inspect
import weakref
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import nn
from torch.fx import Proxy

# An attribute of a model that asked for CUDA graphs.
USES_GRAPHS = "_warpsmith_uses_graphs"


def _release(state: dict[str, Any], _: object) -> None:
    for name in [name for name, value in state.items() if type(value) is BoundMethod]:
        del state[name]


def unsharded(kind: Any) -> Any:
    """FSDP2 gives a module a subclass that adds methods of its own, and means the same."""
    is_sharded = [base.__name__ for base in kind.__bases__[:-1]] == ["FSDPModule"]
    return kind.__bases__[-1] if is_sharded else kind


class BoundMethod:
    """As Python's own, but without the reference cycle that would keep a deleted model's memory.

    It refers to the module weakly and to the module's attributes strongly, and leaves those
    attributes when the module ends. If someone still holds it then, it runs on a new module that
    has them.
    """

    __slots__ = ("__func__", "__weakref__", "_heir", "_kind", "_name", "_plain", "_ref", "_state")

    def __init__(self, function: Callable[..., Any], module: nn.Module, name: str) -> None:
        self.__func__, self._name = function, name
        self._kind, self._state = type(module), module.__dict__
        self._plain = getattr(self._kind, name)
        self._ref = weakref.ref(module, partial(_release, self._state))

    @property
    def __self__(self) -> nn.Module:
        module = self._ref()
        if module is None:
            module = self._heir = object.__new__(self._kind)
            module.__dict__.update(self._state)
            self._ref = weakref.ref(module)
        return module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._ref()
        if module is None:
            module = self.__self__
        kind = type(module)
        plain = getattr(kind if kind is self._kind else unsharded(kind), self._name)
        # Someone has patched the class since, or torch.fx traces, which cannot follow our checks.
        if plain is not self._plain or (args and isinstance(args[0], Proxy)):
            return getattr(kind, self._name)(module, *args, **kwargs)
        return self.__func__(module, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(MethodType(self._plain, self.__self__))

    @property
    def __name__(self) -> str:
        return self._name

    @property
    def __code__(self) -> Any:
        return self.__func__.__code__

    def __deepcopy__(self, memo: dict[int, Any]) -> "BoundMethod":
        twin = BoundMethod(self.__func__, copy.deepcopy(self.__self__, memo), self._name)
        twin._plain = self._plain
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        from . import _unpickle_method

        return _unpickle_method, (self.__self__, self._name, USES_GRAPHS in self._state)
