"""Other libraries' arrays as tensors, with no copy and in their own streams' order."""

import inspect
import sys
import threading
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

_CUDA_INTERFACE = "__cuda_array_interface__"
_LEGACY_DEFAULT_STREAM = 1

_lock = threading.Lock()
_being_read: list[tuple[torch.cuda.Event, Tensor]] = []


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


def _cuda_interface(value: object) -> dict[str, Any]:
    # Past any __getattr__, which in a pipeline's items may mean anything.
    is_there = inspect.getattr_static(value, _CUDA_INTERFACE, None) is not None
    return getattr(value, _CUDA_INTERFACE, {}) if is_there else {}


def _stream_of(interface: dict[str, Any], device: torch.device) -> torch.cuda.Stream | None:
    if (handle := interface.get("stream")) is None:
        return None
    if handle == _LEGACY_DEFAULT_STREAM:
        return torch.cuda.default_stream(device)
    return torch.cuda.ExternalStream(handle, device)


def _wait(waiter: torch.cuda.Stream, awaited: torch.cuda.Stream) -> None:
    # A graph cannot wait for work outside it. Whoever replays it orders the two.
    if waiter.cuda_stream != awaited.cuda_stream and not torch.cuda.is_current_stream_capturing():
        waiter.wait_stream(awaited)


def _from_cuda_interface(owner: object, interface: dict[str, Any]) -> Tensor:
    """PyTorch takes no read-only array and no negative stride, and may ignore the stream."""
    address, shape, strides = interface["data"][0], interface["shape"], interface.get("strides")
    backwards = [dim for dim, stride in enumerate(strides or ()) if stride < 0]
    address += sum((shape[dim] - 1) * strides[dim] for dim in backwards) if strides else 0
    plain = {
        "version": 2,
        "shape": tuple(shape),
        "typestr": interface["typestr"],
        "data": (address, False),
        "strides": strides and tuple(map(abs, strides)),
    }
    tensor = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=plain, owner=owner))
    if (producer := _stream_of(interface, tensor.device)) is not None:
        _wait(torch.cuda.current_stream(tensor.device), producer)
    return tensor.flip(backwards) if backwards else tensor


def as_tensor(value: object) -> Tensor | None:
    """A view of it, if it is a tensor or an array of numbers. The current stream may read it."""
    if isinstance(value, Tensor):
        return value
    if "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray):
        return _from_numpy(value)
    has_dlpack = hasattr(type(value), "__dlpack__")
    interface = _cuda_interface(value)
    if interface and not (has_dlpack and min(interface.get("strides") or [0]) >= 0):
        return _from_cuda_interface(value, interface)
    return from_dlpack(value) if has_dlpack else None


def release(borrowed: Sequence[tuple[object, Tensor]]) -> None:
    """For GPU arrays and their views, once the work that reads them is on the current stream.

    A producer that names its stream waits for that work. Any array is kept until the work has
    ended, so that its memory is not given to another meanwhile.
    """
    if torch.cuda.is_current_stream_capturing():
        return
    with _lock:
        _being_read[:] = [entry for entry in _being_read if not entry[0].query()]
        for array, view in borrowed:
            reader = torch.cuda.current_stream(view.device)
            if (producer := _stream_of(_cuda_interface(array), view.device)) is not None:
                _wait(producer, reader)
            _being_read.append((reader.record_event(), view))
