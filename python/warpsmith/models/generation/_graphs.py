"""Work that is done again and again on the same tensors, as CUDA graphs that share their memory."""

import threading
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from ..._capture import capturing

# PyTorch's generator and allocator take part in one capture at a time.
_capture_turn = threading.Lock()


class Graphs:
    def __init__(self) -> None:
        self._met: set[Hashable] = set()
        self._captured: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def run(
        self, key: Hashable, work: Callable[[], Tensor], side: torch.cuda.Stream | None
    ) -> Tensor:
        """The result holds until the next call. `side` is a stream to capture on.

        The first time, the work runs as it is: that loads its kernels, and it may never come again.
        """
        if side is None:
            return work()
        if key not in self._met:
            # A step's kernels read early what the work before them may still be writing.
            torch.cuda.current_stream().synchronize()
            result = work()
            self._met.add(key)
            return result
        if key not in self._captured:
            pool = next((graph.pool() for graph, _ in self._captured.values()), None)
            graph = torch.cuda.CUDAGraph()
            with _capture_turn, torch.cuda.stream(side), capturing(graph, pool):
                result = work()
            self._captured[key] = graph, result
        graph, result = self._captured[key]
        graph.replay()
        return result
