"""Work that is done again and again on the same tensors, as CUDA graphs."""

from collections.abc import Callable, Hashable

import torch

from .._capture import GraphPool


class Graphs:
    def __init__(self) -> None:
        self._pool = GraphPool()
        self._captured: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def run(self, key: Hashable, work: Callable[[], None]) -> None:
        """The first time, the work runs as it is: that loads its kernels, and it may never come
        again.
        """
        if key not in self._captured:
            if not self._pool.is_warm(key):
                return work()
            self._captured[key], _ = self._pool.capture(work)
        return self._captured[key].replay()

    def clear(self) -> None:
        """For when some of the tensors have moved."""
        self._captured.clear()
