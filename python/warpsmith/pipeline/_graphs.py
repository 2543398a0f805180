"""Replays a function as a CUDA graph, one for each shape of item."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from .._capture import capturing
from ._nested import map_tensors, signature, tensors_of

_MOST_GRAPHS = 16
_MOST_SHAPES = 1024


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    item: Any
    result: Any


class Replayer:
    """Its results last only until the next call.

    A shape's first item runs as it is. That warms the function up with no extra call, and spares
    the capture for a shape that never comes again.
    """

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self._seen: set[Hashable] = set()
        self._graphs: OrderedDict[Hashable, _Graph] = OrderedDict()

    def _capture(self, item: Any) -> _Graph:
        graph = torch.cuda.CUDAGraph()
        # They never run side by side, and so can share their memory.
        pool = next((other.graph.pool() for other in self._graphs.values()), None)
        own = map_tensors(torch.clone, item)
        # Autocast's copies of the weights would be freed under the graph.
        torch.clear_autocast_cache()
        with capturing(graph, pool):
            try:
                # In containers of its own, which the function may change.
                result = self._function(map_tensors(lambda tensor: tensor, own))
            finally:
                torch.clear_autocast_cache()
        return _Graph(graph, own, result)

    def __call__(self, item: Any) -> Any:
        shape = signature(item)
        key = (
            shape,
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
            getattr(self._function, "training", None),
        )
        if key not in self._graphs:
            if shape is None or key not in self._seen:
                self._seen = {key} if len(self._seen) >= _MOST_SHAPES else self._seen | {key}
                return self._function(item)
            self._graphs[key] = self._capture(item)
            if len(self._graphs) > _MOST_GRAPHS:
                self._seen.discard(self._graphs.popitem(last=False)[0])
        self._graphs.move_to_end(key)
        graph, own, result = self._graphs[key]
        for target, source in zip(tensors_of(own), tensors_of(item), strict=True):
            target.copy_(source)
        graph.replay()
        return result
