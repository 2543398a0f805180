"""Finds the tensors and arrays in an item, however it is nested."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .._arrays import as_tensor


def _parts(value: Any) -> list[tuple[Any, Any]] | None:
    """A container's keys and values."""
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, (list, tuple, deque)):
        return list(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return list(vars(value).items()) if isinstance(value, SimpleNamespace) else None


def _rebuilt(container: Any, parts: list[tuple[Any, Any]]) -> Any:
    if isinstance(container, tuple):
        return getattr(container, "_make", type(container))([part for _, part in parts])
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return dict(parts)
    rebuilt = copy.copy(container)
    for key, part in parts:
        if isinstance(container, (MutableMapping, list, deque)):
            rebuilt[key] = part
        else:
            object.__setattr__(rebuilt, key, part)  # a dataclass may be frozen
    return rebuilt


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` in containers of its own, with each tensor or array changed."""
    if (tensor := as_tensor(value)) is not None:
        return change(tensor.detach())
    if (parts := _parts(value)) is None:
        return value
    return _rebuilt(value, [(key, map_tensors(change, part)) for key, part in parts])


def tensors_of(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [tensor for _, part in _parts(value) or () for tensor in tensors_of(part)]


def signature(value: Any) -> tuple[Any, ...] | None:
    """Equal for items that differ only in their tensors' contents. None if that cannot be told."""
    if isinstance(value, Tensor):
        is_plain = value.layout == torch.strided and not value.is_nested
        return (value.shape, value.stride(), value.dtype) if is_plain else None
    if (parts := _parts(value)) is not None:
        inner = tuple((key, signature(part)) for key, part in parts)
        return None if any(part is None for _, part in inner) else (type(value), inner)
    # Any other object might have changed inside.
    is_constant = isinstance(value, (type(None), int, float, str, bytes, torch.dtype))
    return (type(value), repr(value)) if is_constant else None
