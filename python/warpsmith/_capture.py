"""CUDA graphs that take turns, and so can share their memory."""

import contextlib
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Result = TypeVar("Result")

_MOST_KEYS = 1024
# PyTorch's generator and allocator take part in one capture at a time.
_capture_turn = threading.Lock()
_spare_streams: defaultdict[int, list[torch.cuda.Stream]] = defaultdict(list)


def _private_stream() -> torch.cuda.Stream:
    """Not from PyTorch's pool, whose 32 streams it hands out again and again."""
    from cuda.bindings import runtime

    device = torch.cuda.current_device()
    with contextlib.suppress(IndexError):
        return _spare_streams[device].pop()
    runtime.cudaSetDevice(device)
    error, stream = runtime.cudaStreamCreateWithFlags(runtime.cudaStreamNonBlocking)
    if error != 0:
        raise RuntimeError(f"warpsmith: CUDA error in making a stream: {error.name}")
    return torch.cuda.ExternalStream(int(stream), device)


class CaptureError(RuntimeError):
    """The work cannot be a CUDA graph. None of it has run."""


def _involves_host(func: Any, args: Any, kwargs: Any) -> bool:
    aten = torch.ops.aten
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    if func is aten._to_copy.default:
        return kwargs.get("device", args[0].device).type != args[0].device.type
    if not any(x.is_cuda and x.numel() > 0 for x in tensors):
        return False
    if func.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        return any(x is not None and (x.is_cpu or x.dtype == torch.bool) for x in args[1])
    if func is aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    if "grouped_mm" in func.name():  # elsewhere PyTorch loops over the groups on the host
        return args[0].dtype != torch.bfloat16 or torch.cuda.get_device_capability()[0] != 9
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    is_copy = func is aten.copy_.default and args[0].is_cuda != args[1].is_cuda
    return is_copy or func is aten.lift_fresh.default or not tags.isdisjoint(func.tags)


class HostWork(TorchDispatchMode):
    """Notes an op that a graph cannot hold, because it waits for the GPU or copies to it.

    Within a capture it `refuses` one, which would otherwise leave CUDA's generator unusable.
    """

    def __init__(self, *, refuses: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._refuses = refuses
        self.obstacle: str | None = None
        self.is_random = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.is_random |= torch.Tag.nondeterministic_seeded in func.tags
        if func.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):  # under inference_mode
            with self:
                return func.decompose(*args, **kwargs)
        if _involves_host(func, args, kwargs):
            self.obstacle = f"it calls {func.overloadpacket}, which involves the host"
            if self._refuses:
                raise CaptureError(self.obstacle)
        return func(*args, **kwargs)


class GraphPool:
    """One pool of memory and one stream, on which nothing runs but captures.

    cuBLAS keeps a workspace for each stream, and PyTorch 2.12 to 2.14 free it when any graph of
    that stream ends. Here it is always allocated in a capture, and so stays in the pool.
    """

    def __init__(self, *, checks: bool = False) -> None:
        self._checks = checks
        self._stream: torch.cuda.Stream | None = None
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self._thread = threading.local()

    def is_warm(self, key: Hashable) -> bool:
        """Whether this thread has asked before, and so has run such work uncaptured. cuBLAS and
        cuDNN make a handle for each thread at first use, which a capture does not allow.
        """
        met = self._thread.__dict__.setdefault("met", set())
        if key in met:
            return True
        if len(met) >= _MOST_KEYS:
            met.clear()
        met.add(key)
        return False

    def forget(self, key: Hashable) -> None:
        self._thread.__dict__.get("met", set()).discard(key)

    def capture(self, work: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
        """Without `torch.cuda.graph`, which first waits for the whole GPU. Other threads may go on
        using CUDA meanwhile.
        """
        if self._stream is None:
            self._stream = _private_stream()
            spare = _spare_streams[self._stream.device.index]
            weakref.finalize(self, spare.append, self._stream).atexit = False
        graph, other = torch.cuda.CUDAGraph(), next(iter(self._graphs), None)
        # A capture begins by resetting the generator's state, which a replay may be reading.
        current = torch.cuda.current_stream()
        self._stream.wait_stream(current)
        with _capture_turn, torch.cuda.stream(self._stream):
            pool = None if other is None else other.pool()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                with HostWork(refuses=True) if self._checks else contextlib.nullcontext():
                    result = work()
            except BaseException:
                # The stream must leave the capture, and the first error is the one to report.
                with contextlib.suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
        current.wait_stream(self._stream)
        self._graphs.add(graph)
        return graph, result
