"""Host memory that a GPU can reach by itself."""

import ctypes
import math
import weakref
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor


def _runtime() -> Any:
    from cuda.bindings import runtime

    return runtime


def _checked(what: str, answer: tuple[Any, ...]) -> Any:
    if answer[0] != 0:
        raise RuntimeError(f"warpsmith: CUDA error in {what}: {answer[0].name}")
    return answer[-1]


class Managed(NamedTuple):
    """Two views of one allocation, whose pages move to whichever side touches them.

    Wait for the GPU's work on it, as with `torch.cuda.synchronize()`, before the CPU reads it.
    """

    cpu: Tensor
    gpu: Tensor

    def prefetch(self, to: Literal["cuda", "cpu"] = "cuda") -> None:
        """Moves all the pages at once, on the current stream, instead of one fault at a time."""
        if to not in ("cuda", "cpu"):
            raise ValueError(f"warpsmith: prefetch's `to` is {to!r}; wanted 'cuda' or 'cpu'")
        if not self.gpu.is_cuda or self.gpu.numel() == 0:
            return
        runtime = _runtime()
        place, kinds = runtime.cudaMemLocation(), runtime.cudaMemLocationType
        place.type = (
            kinds.cudaMemLocationTypeHost if to == "cpu" else kinds.cudaMemLocationTypeDevice
        )
        place.id = self.gpu.device.index
        # CUDA 13 gave the plain name to this form.
        move = getattr(runtime, "cudaMemPrefetchAsync_v2", runtime.cudaMemPrefetchAsync)
        stream = torch.cuda.current_stream(self.gpu.device).cuda_stream
        _checked("a prefetch", move(self.gpu.data_ptr(), self.gpu.nbytes, place, 0, stream))


def _free(address: int, device: int) -> None:
    torch.cuda.synchronize(device)
    _runtime().cudaFree(address)


class _Allocation:
    """Freed when the last view of it goes."""

    def __init__(self, size: int) -> None:
        runtime, device = _runtime(), torch.cuda.current_device()
        # More would be granted, and can hang the GPU.
        if size > (free := torch.cuda.mem_get_info(device)[0]):
            raise torch.OutOfMemoryError(
                f"warpsmith.host_empty: {size:,} managed bytes; the GPU has only {free:,} free"
            )
        _checked("host_empty", runtime.cudaSetDevice(device))
        self.address = int(
            _checked("host_empty", runtime.cudaMallocManaged(size, runtime.cudaMemAttachGlobal))
        )
        weakref.finalize(self, _free, self.address, device).atexit = False
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.address, False),
            "version": 2,
        }


def _managed(shape: Sequence[int], dtype: torch.dtype) -> Managed:
    size = math.prod(shape) * dtype.itemsize
    if size == 0:
        return Managed(*(torch.empty(shape, dtype=dtype, device=on) for on in ("cpu", "cuda")))
    allocation = _Allocation(size)
    on_host = (ctypes.c_uint8 * size).from_address(allocation.address)
    on_host.allocation = allocation  # type: ignore[attr-defined]
    views = (
        torch.frombuffer(on_host, dtype=torch.uint8),
        torch.as_tensor(allocation, device="cuda"),
    )
    return Managed(*(view.view(dtype).view(shape) for view in views))


@overload
def host_empty(
    shape: int | Sequence[int], dtype: torch.dtype, kind: Literal["pinned"] = ...
) -> Tensor: ...
@overload
def host_empty(
    shape: int | Sequence[int], dtype: torch.dtype, kind: Literal["managed"]
) -> Managed: ...
def host_empty(
    shape: int | Sequence[int], dtype: torch.dtype, kind: Literal["pinned", "managed"] = "pinned"
) -> Tensor | Managed:
    """Allocates a tensor in pinned memory, or managed memory with a `cpu` and a `gpu` view.

    With no GPU, both kinds are ordinary memory.
    """
    if kind not in ("pinned", "managed"):
        raise ValueError(f"warpsmith.host_empty: `kind` is {kind!r}; wanted 'pinned' or 'managed'")
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"warpsmith.host_empty: `dtype` is {dtype!r}; wanted a torch.dtype")
    try:
        sizes = torch.empty(shape, dtype=dtype, device="meta").shape
    except (TypeError, RuntimeError) as error:
        raise type(error)(
            f"warpsmith.host_empty: `shape` is {shape!r}; wanted sizes of 0 or more"
        ) from None
    has_gpu = torch.cuda.is_available()
    if kind == "managed" and has_gpu:
        return _managed(sizes, dtype)
    tensor = torch.empty(sizes, dtype=dtype, device="cpu", pin_memory=has_gpu)
    return tensor if kind == "pinned" else Managed(tensor, tensor)
