"""`optimize(model, cuda_graphs=True)`: inference replayed as one CUDA graph for each shape."""

import copy
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.utils import _pytree as pytree

from .._capture import CaptureError
from .._native import loader
from .._replay import Replayer
from ._fingerprint import Watch
from ._patching import has_global_hooks, has_hooks, own_tensors
from ._slower import warn_slower


class _Graphs:
    def __init__(self, model: nn.Module, forward: Callable[..., Any]) -> None:
        owner = weakref.ref(model)
        loader.load()  # for the faster Watch; the first op would load it anyway
        self.watch, self.lock = Watch(model), threading.Lock()
        self.replayer = Replayer(lambda call: forward(owner(), *call[0], **call[1]), checks=True)
        self.obstacle = _obstacle_in(model)
        # After it, the last call's inputs and results may be overwritten, from any stream.
        self.done: torch.cuda.Event | None = None


_of_model: weakref.WeakKeyDictionary[nn.Module, _Graphs] = weakref.WeakKeyDictionary()


def forget_graphs(model: nn.Module) -> None:
    _of_model.pop(model, None)


def _obstacle_in(model: nn.Module) -> str | None:
    for name, module in model.named_modules():
        if name and has_hooks(module):
            return f"`{name}` has a hook, which a graph would not run"
    devices = {x.device for module in model.modules() for x in own_tensors(module)}
    return "the model is on several devices" if len(devices) > 1 else None


def _own_copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else copy.deepcopy(value)


def _device_of(args: Any, kwargs: dict[str, Any]) -> torch.device | None:
    """The one GPU that has all of a call's tensors."""
    leaves = (*args, *kwargs.values())
    if not all(isinstance(x, Tensor) or x is None for x in leaves):
        leaves = tuple(pytree.tree_leaves(leaves))
    devices = {x.device for x in leaves if isinstance(x, Tensor)}
    return devices.pop() if len(devices) == 1 and next(iter(devices)).type == "cuda" else None


def replayed(forward: Callable[..., Any], model: nn.Module, args: Any, kwargs: Any) -> Any:
    """`forward(model, *args, **kwargs)`"""
    if is_compiling() or model.training or torch.is_grad_enabled():
        return forward(model, *args, **kwargs)
    device = _device_of(args, kwargs)
    if device is None or torch.cuda.is_current_stream_capturing() or has_global_hooks():
        return forward(model, *args, **kwargs)
    graphs = _of_model.get(model)
    if graphs is None or not graphs.watch.is_same(model):
        graphs = _of_model[model] = _Graphs(model, forward)
    if graphs.obstacle is None:
        with graphs.lock, torch.cuda.device(device):
            try:
                return _replay(graphs, (args, kwargs))
            except CaptureError as error:
                graphs.obstacle = str(error)
    warn_slower("the model runs without CUDA graphs", graphs.obstacle, "Leave `cuda_graphs` out.")
    return forward(model, *args, **kwargs)


def _replay(graphs: _Graphs, call: Any) -> Any:
    if graphs.done is not None:
        graphs.done.wait()
    result, is_shared = graphs.replayer.run(call)
    if is_shared:
        result = pytree.tree_map(_own_copy, result)
        graphs.done = graphs.done or torch.cuda.Event()
        graphs.done.record()
    return result


# Each frees what has been kept for a model. The engine adds its own.
RELEASES: list[Callable[[nn.Module], None]] = [forget_graphs]


def release_kept(model: nn.Module) -> None:
    """Frees the graphs and the KV caches, which may hold on to modules that are being replaced."""
    for module in model.modules():
        for release in RELEASES:
            release(module)
