"""Replays a function as a CUDA graph, one for each shape of item."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from ._capture import GraphPool
from ._nested import map_tensors, signature, tensors_of

_MOST_GRAPHS = 16


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    item: Any
    result: Any


def _outermost(function: Any) -> list[torch.nn.Module]:
    return [function, *function.children()] if isinstance(function, torch.nn.Module) else []


class Replayer:
    """Its results last only until the next call.

    A shape's first item runs as it is. That warms the function up with no extra call, and spares
    the capture for a shape that never comes again. With `checks`, a function that cannot be
    captured raises CaptureError, and has then done nothing.
    """

    def __init__(self, function: Callable[[Any], Any], *, checks: bool = False) -> None:
        self._function = function
        self._pool = GraphPool(checks=checks)
        self._graphs: OrderedDict[Hashable, _Graph] = OrderedDict()

    def _capture(self, item: Any) -> _Graph:
        own = map_tensors(torch.clone, item)
        # Autocast's copies of the weights would be freed under the graph.
        torch.clear_autocast_cache()
        try:
            # In containers of its own, which the function may change.
            graph, result = self._pool.capture(
                lambda: self._function(map_tensors(lambda x: x, own))
            )
        finally:
            torch.clear_autocast_cache()
        return _Graph(graph, own, result)

    def __call__(self, item: Any) -> Any:
        return self.run(item)[0]

    def run(self, item: Any) -> tuple[Any, bool]:
        """The result, and whether it is a graph's."""
        shape = signature(item)
        key = (
            shape,
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
            tuple(part.training for part in _outermost(self._function)),
        )
        if key not in self._graphs:
            if shape is None or not self._pool.is_warm(key):
                return self._function(item), False
            self._graphs[key] = self._capture(item)
            if len(self._graphs) > _MOST_GRAPHS:
                self._pool.forget(self._graphs.popitem(last=False)[0])
        self._graphs.move_to_end(key)
        graph, own, result = self._graphs[key]
        for target, source in zip(tensors_of(own), tensors_of(item), strict=True):
            target.copy_(source)
        graph.replay()
        return result, True
