"""The public class: its arguments, its lanes, and what is left after a run."""

import contextlib
import copy
import itertools
import threading
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, Literal

import torch

from .._replay import Replayer
from ._lanes import GpuLane, HostLane, Lane
from ._schedule import INERT_SOURCES, Schedule, plain_loop
from ._stats import Stats

Device = int | str | torch.device
Function = Callable[[Any], Any]


def _bad(kind: type[Exception], name: str, value: object, wanted: str) -> Exception:
    return kind(f"warpsmith.Pipeline: `{name}` is {value!r}; wanted {wanted}")


def _resolved(given: Device) -> torch.device:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    with contextlib.suppress(RuntimeError, TypeError):
        device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
        if device.type == "cpu" or (device.type == "cuda" and count == 0):
            return torch.device("cpu")
        if device.type == "cuda" and device.index is None:
            return torch.device("cuda", torch.cuda.current_device())
        if device.type == "cuda" and device.index < count:
            return device
    raise _bad(ValueError, "devices", given, f"the CPU or one of this machine's {count} GPUs")


def _devices_of(given: Device | Iterable[Device] | None) -> list[torch.device]:
    if given is None or isinstance(given, (int, str, torch.device)):
        return [_resolved("cuda" if given is None else given)]
    devices = [_resolved(device) for device in given]
    if len({device.type for device in devices}) != 1:
        raise _bad(ValueError, "devices", given, "one or more GPUs, or the CPU")
    return devices if devices[0].type == "cuda" else devices[:1]


def _for_each(function: Function, devices: Sequence[torch.device]) -> list[Function]:
    """A module serves the first of the devices that it is on. The others get a copy."""
    if not isinstance(function, torch.nn.Module):
        return [function] * len(devices)
    places = {
        tensor.device for tensor in itertools.chain(function.parameters(), function.buffers())
    }
    home = next((i for i, device in enumerate(devices) if places <= {device}), None)
    return [
        function if i == home else copy.deepcopy(function).to(device)
        for i, device in enumerate(devices)
    ]


@torch.inference_mode()
def _catch_up(twin: Function, original: Function) -> None:
    """The caller may have trained the module, loaded weights or called `eval` since."""
    if isinstance(twin, torch.nn.Module) and isinstance(original, torch.nn.Module):
        twin.load_state_dict(original.state_dict())
        for own, theirs in zip(twin.modules(), original.modules(), strict=True):
            own.training = theirs.training


class _ByKeyword(torch.nn.Module):
    """A model of transformers takes a tokenizer's or a processor's output as keywords."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Any) -> Any:
        return self.model(**batch) if isinstance(batch, Mapping) else self.model(batch)


def _reads_ahead(batches: object) -> bool:
    """A DataLoader with workers has several batches at once, so it cannot reuse one's memory."""
    return type(batches) is torch.utils.data.DataLoader and batches.num_workers > 0


def _release_pinned_memory() -> None:
    """PyTorch keeps freed pinned memory for reuse, where no other program can have it."""
    release = getattr(getattr(torch.accelerator, "memory", None), "empty_host_cache", None)
    (release or torch._C._host_emptyCache)()


class Pipeline:
    """`for result in Pipeline(fn)(batches)` gives `fn(batch)` for each batch, in order.

    Tensors and arrays reach `fn` as tensors on the GPU, nested as they came. While it runs, the
    next batch is uploaded and the last result is downloaded. With no GPU this is a plain loop.

    Args:
        devices: The GPUs, which take the batches in turn. A module is copied to each of them, and
            its weights and mode are copied again at the start of each run.
        depth: How many batches are in flight on each GPU.
        cuda_graph: Replay `fn` as a CUDA graph, from the second batch of each shape on.
        output: "cpu", or "cuda" to leave the results on the GPU.
        borrow: The source leaves a batch alone until its result has arrived. By default it may
            overwrite a batch as soon as it is asked for the next.
        drop_stale: Read the source all the time, and keep only the newest batch that finds no room.
    """

    def __init__(
        self,
        fn: Function,
        *,
        devices: Device | Iterable[Device] | None = None,
        depth: int = 3,
        cuda_graph: bool = False,
        output: Literal["cpu", "cuda"] = "cpu",
        borrow: bool = False,
        drop_stale: bool = False,
    ) -> None:
        if not callable(fn):
            raise _bad(TypeError, "fn", fn, "a function or a module")
        if not isinstance(depth, int) or depth < 1:
            raise _bad(ValueError, "depth", depth, "a whole number, 1 or more")
        if output not in ("cpu", "cuda"):
            raise _bad(ValueError, "output", output, "'cpu' or 'cuda'")
        if isinstance(fn, torch.nn.Module) and hasattr(fn, "main_input_name"):
            fn = _ByKeyword(fn)
        self.devices = _devices_of(devices)
        self._on_gpus = self.devices[0].type == "cuda"
        self._borrows = borrow
        self._room, self._drop_stale = depth * len(self.devices), drop_stale
        functions = _for_each(fn, self.devices)
        self._function, self._copies = fn, [each for each in functions if each is not fn]
        self._lanes: list[Lane] = [
            GpuLane(
                Replayer(function) if cuda_graph else function,
                device,
                downloads=output == "cpu",
                most_pinned_results=depth + 4,
            )
            if self._on_gpus
            else HostLane(function)
            for function, device in zip(functions, self.devices, strict=True)
        ]
        self._stats = Stats(len(self.devices))
        self._running = threading.Lock()

    def __call__(self, batches: Iterable[Any]) -> Generator[Any, None, None]:
        """Closing or dropping what this returns stops the run."""
        if not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
            raise _bad(TypeError, "batches", batches, "an iterable")
        return self._run(batches)

    def stats(self) -> Stats:
        """Of the latest run, so far."""
        return copy.copy(self._stats)

    def _results(self, batches: Iterable[Any], stats: Stats) -> Generator[Any, None, None]:
        source = iter(batches)
        for twin in self._copies:
            _catch_up(twin, self._function)
        for lane in self._lanes:
            lane.begin(self._borrows or isinstance(source, INERT_SOURCES) or _reads_ahead(batches))
        if self._on_gpus or self._drop_stale:
            yield from Schedule(source, self._lanes, self._room, self._drop_stale, stats)
        else:
            yield from plain_loop(source, self._lanes[0], stats)

    def _run(self, batches: Iterable[Any]) -> Generator[Any, None, None]:
        if not self._running.acquire(blocking=False):
            raise RuntimeError("warpsmith.Pipeline: an earlier run has not ended. Close it first.")
        stats = self._stats = Stats(len(self.devices))
        start = time.perf_counter()
        try:
            with contextlib.closing(self._results(batches, stats)) as results:
                for result in results:
                    stats.items += 1
                    stats.seconds = time.perf_counter() - start
                    yield result
                    del result  # its pinned memory may then serve the next batch
                    stats.caller += time.perf_counter() - start - stats.seconds
        except BaseException:
            # After a whole run it stays with PyTorch, for the next.
            if self._on_gpus:
                for lane in self._lanes:
                    lane.drain()  # freeing pinned memory leaves an event on its stream
                _release_pinned_memory()
            raise
        finally:
            self._running.release()
