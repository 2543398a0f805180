"""The tensors and arrays in an item, found by PyTorch's pytree."""

import copy
import dataclasses
from collections import UserDict, deque
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ._arrays import as_tensor


class _Opened(NamedTuple):
    """A container whose class pytree does not know. Registering the class would change what
    torch.compile and torch.export make of it.
    """

    parts: Any
    rebuild: Callable[[Any], Any]


def _copy_with(container: Any, put: Callable[[Any, Any, Any], None], parts: Any) -> Any:
    rebuilt = copy.copy(container)
    for key, part in parts.items():
        put(rebuilt, key, part)
    return rebuilt


def _opened(value: Any) -> _Opened | None:
    if isinstance(value, dict | UserDict | list | deque):
        parts: dict[Any, Any] = dict(value if isinstance(value, Mapping) else enumerate(value))
        return _Opened(parts, lambda new: _copy_with(value, type(value).__setitem__, new))
    if isinstance(value, Mapping):  # a copy of it may write to the same place
        return _Opened(dict(value), dict)
    if isinstance(value, tuple):
        return _Opened(list(value), type(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, SimpleNamespace):
        parts = vars(value)
    else:
        return None
    return _Opened(parts, lambda new: _copy_with(value, object.__setattr__, new))  # may be frozen


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` in containers of its own, with each tensor or array changed."""

    def on_leaf(leaf: Any) -> Any:
        if (tensor := as_tensor(leaf)) is not None:
            return change(tensor.detach())
        opened = _opened(leaf)
        return leaf if opened is None else opened.rebuild(map_tensors(change, opened.parts))

    return on_leaf(value) if isinstance(value, Tensor) else pytree.tree_map(on_leaf, value)


def tensors_of(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    found = []
    for leaf in pytree.tree_leaves(value):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif opened := _opened(leaf):
            found += tensors_of(opened.parts)
    return found


def _signature_of_leaf(leaf: Any) -> tuple[Any, ...] | None:
    if isinstance(leaf, Tensor):
        is_plain = leaf.layout == torch.strided and not leaf.is_nested
        return (leaf.shape, leaf.stride(), leaf.dtype) if is_plain else None
    if opened := _opened(leaf):
        inner = signature(opened.parts)
        return inner and (type(leaf), inner)
    # Any other object might have changed inside.
    is_constant = isinstance(leaf, (type(None), int, float, str, bytes, torch.dtype))
    return (type(leaf), repr(leaf)) if is_constant else None


def signature(value: Any) -> tuple[Any, ...] | None:
    """Equal for items that differ only in their tensors' contents. None if that cannot be told."""
    leaves, structure = pytree.tree_flatten(value)
    parts = tuple(map(_signature_of_leaf, leaves))
    return None if None in parts else (repr(structure), parts)
