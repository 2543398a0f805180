"""Copies between pageable and pinned memory, on the library's threads or else on PyTorch's."""

import contextlib
import ctypes
import os
import weakref
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from .._native import loader

# Of 16 cores, 8 staged 17 GB/s and 14 staged 21.
_MOST_THREADS = 16
# Below this, waking a thread takes about as long as the copy.
_LEAST_BYTES = 1 << 20
_NO_MEMORY = "warpsmith.Pipeline: the host has no memory left for staging"


def is_plain(tensor: Tensor) -> bool:
    """Whether its bytes are all there is to it."""
    return (
        type(tensor) is Tensor
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )


def is_dense(tensor: Tensor) -> bool:
    return (
        tensor.is_contiguous()
        or torch.empty_like(tensor, device="meta").stride() == tensor.stride()
    )


@cache
def _library() -> ctypes.CDLL | None:
    """With the functions of core/host_copier.h and kernels/runtime/transfers.h, if it is built."""
    with contextlib.suppress(OSError):
        if (found := loader.find_library()) is not None:
            library = ctypes.CDLL(str(found.file))
            library.warpsmith_open_copier.restype = ctypes.c_void_p
            library.warpsmith_copy.restype = ctypes.c_bool
            library.warpsmith_copy.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
            pointer, size = ctypes.c_void_p, ctypes.c_size_t
            copies, tail = (pointer, size), (pointer, size)
            library.warpsmith_upload.argtypes = (pointer, *copies, *tail, pointer, pointer)
            library.warpsmith_download.argtypes = (pointer, pointer, size, pointer)
            library.warpsmith_close_copier.argtypes = (ctypes.c_void_p,)
            return library
    return None


def download(target: Tensor, source: Tensor, stream: torch.cuda.Stream) -> Tensor:
    """Queues a copy on that stream, the current one. Both tensors must be held until it ends."""
    if (library := _library()) is None or target.stride() != source.stride() or not source.nbytes:
        return target.copy_(source, non_blocking=True)
    pointers = target.data_ptr(), source.data_ptr()
    if error := library.warpsmith_download(*pointers, source.nbytes, stream.cuda_stream):
        raise RuntimeError(f"warpsmith.Pipeline: a download failed with CUDA error {error}")
    return target


def _threads() -> int:
    """The pipeline's own threads need cores too."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(_MOST_THREADS, (cores or 1) - 2))


def _copies(pairs: Sequence[tuple[Tensor, Tensor]]) -> "ctypes.Array[ctypes.c_size_t]":
    words = [word for to, of in pairs for word in (to.data_ptr(), of.data_ptr(), of.nbytes)]
    return (ctypes.c_size_t * len(words))(*words)


class _Team:
    """Its threads end when the last copy that uses it has let go of it."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self.handle = library.warpsmith_open_copier(_threads())
        if not self.handle:
            raise MemoryError(_NO_MEMORY)
        weakref.finalize(self, library.warpsmith_close_copier, self.handle).atexit = False

    def copy(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        if not self._library.warpsmith_copy(self.handle, _copies(pairs), len(pairs)):
            raise MemoryError(_NO_MEMORY)


class Copier:
    def __init__(self) -> None:
        self._team: _Team | None = None

    def copy(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Each pair is a dense target and a source of its shape, both plain and on the host."""
        is_large = sum(target.nbytes for target, _ in pairs) > _LEAST_BYTES
        library = _library() if is_large else None
        as_bytes = []
        for target, source in pairs:
            if library is not None and target.stride() == source.stride():
                as_bytes.append((target, source))
            else:
                target.copy_(source)
        if library is not None and as_bytes:
            team = self._team = self._team or _Team(library)
            team.copy(as_bytes)

    def upload(
        self,
        pairs: Sequence[tuple[Tensor, Tensor]],
        tail: Tensor,
        stream: torch.cuda.Stream,
        released: torch.cuda.Event,
    ) -> bool:
        """As `warpsmith_upload`. Returns whether it has queued the copies."""
        if (library := _library()) is None:
            return False
        team = self._team = self._team or _Team(library)
        handles = stream.cuda_stream, released.cuda_event
        error = library.warpsmith_upload(
            team.handle, _copies(pairs), len(pairs), tail.data_ptr(), tail.nbytes, *handles
        )
        if error > 0:
            raise RuntimeError(f"warpsmith.Pipeline: an upload failed with CUDA error {error}")
        return error == 0

    def close(self) -> None:
        self._team = None
