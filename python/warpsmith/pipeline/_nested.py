"""Finds the tensors and arrays in an item, however it is nested."""

import copy
import dataclasses
import sys
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack


def _from_numpy(array: Any) -> Tensor | None:
    numpy = sys.modules["numpy"]
    if array.dtype.kind not in "biufc" or numpy.ma.isMaskedArray(array):
        return None
    if not array.dtype.isnative or any(s < 0 or s % array.itemsize for s in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    elif not array.flags.writeable:
        # PyTorch has no read-only tensors and would warn, though this one is only read.
        interface = array.__array_interface__
        writable = {**interface, "data": (interface["data"][0], False)}
        array = numpy.asarray(SimpleNamespace(__array_interface__=writable, owner=array))
    return torch.from_numpy(array)


def as_tensor(value: object) -> Tensor | None:
    """A view of it, if it is a tensor or an array of numbers."""
    if isinstance(value, Tensor):
        return value.detach()
    if "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray):
        return _from_numpy(value)
    if hasattr(type(value), "__dlpack__"):
        return from_dlpack(value)
    return torch.as_tensor(value) if hasattr(type(value), "__cuda_array_interface__") else None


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
        return change(tensor)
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
