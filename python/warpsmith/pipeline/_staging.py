"""Copies between pageable and pinned memory, on several threads: one moves about 10 GB/s."""

import ctypes
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

_MOST_THREADS = 8
# Below this, waking a thread takes about as long as the copy.
_LEAST_BYTES = 1 << 20


def is_plain(tensor: Tensor) -> bool:
    """Whether its bytes are all there is to it."""
    return (
        type(tensor) is Tensor
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )


class Copier:
    def __init__(self) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self._threads = max(1, min(_MOST_THREADS, (cores or 1) // 2))
        self._pool = ThreadPoolExecutor(self._threads, "warpsmith-staging")

    def _pieces(self, target: Tensor, source: Tensor) -> list[Callable[[], object]]:
        if target.stride() != source.stride():
            return [partial(target.copy_, source)]
        size = source.nbytes
        step = max(_LEAST_BYTES, -(-size // self._threads))
        to, start = target.data_ptr(), source.data_ptr()
        return [
            partial(ctypes.memmove, to + at, start + at, min(step, size - at))
            for at in range(0, size, step)
        ]

    def copy(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Each pair is a dense target and a source of its shape, both plain and on the host."""
        pieces = [piece for pair in pairs for piece in self._pieces(*pair)]
        if sum(target.nbytes for target, _ in pairs) <= _LEAST_BYTES:
            for piece in pieces:
                piece()
            return
        running = [self._pool.submit(piece) for piece in pieces]
        # All must have ended before an error lets go of their memory.
        for failure in [piece.exception() for piece in running]:
            if failure is not None:
                raise failure

    def close(self) -> None:
        self._pool.shutdown()
