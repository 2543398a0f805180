"""Work that is done again and again on the same tensors, as CUDA graphs."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from .._capture import GraphPool


class Graphs:
    def __init__(self) -> None:
        self._pool = GraphPool()
        self._captured: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def run(self, key: Hashable, work: Callable[[], Tensor]) -> Tensor:
        """The result holds until the next call.

        The first time, the work runs as it is: that loads its kernels, and it may never come again.
        """
        if key not in self._captured:
            if not self._pool.is_warm(key):
                return work()
            self._captured[key] = self._pool.capture(work)
        graph, result = self._captured[key]
        graph.replay()
        return result
