"""One device's part of a pipeline. An item is uploaded, launched and finished, in that order.

Pinned and GPU memory come from PyTorch's caching allocators, and so are reused. A job holds on to
all of its own until its last event has passed, which is what makes it safe on several streams.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from .._nested import map_tensors, tensors_of
from ._lent import LentUploader, place_of
from ._staging import Copier, download, is_dense, is_plain
from ._stats import Stats

# A smaller result is copied out of pinned memory, which is scarce, in next to no time.
_LEAST_PINNED_RESULT = 1 << 18


@dataclass(eq=False)
class Job:
    value: Any  # the item, and later its result
    held: list[Any] = field(default_factory=list)
    spans: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # a stage's start and end
    released: Any = None  # an event, after which the source may overwrite the item


class Lane(Protocol):
    def begin(self, borrows: bool) -> None: ...

    def upload(self, item: Any, copier: Copier, stats: Stats) -> Job:
        """On the thread that reads the source."""

    def await_upload(self, job: Job) -> None: ...

    def launch(self, job: Job) -> None:
        """On the caller's thread, whose modes the function then has."""

    def finish(self, job: Job, copier: Copier, stats: Stats) -> None:
        """Waits for the result."""

    def hand_over(self, job: Job) -> Any: ...

    def drain(self) -> None: ...


class HostLane:
    """With no GPU. It copies all the same, so that neither side can overwrite the other's."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def begin(self, borrows: bool) -> None:
        pass

    def upload(self, item: Any, copier: Copier, stats: Stats) -> Job:
        start = time.perf_counter()
        job = Job(map_tensors(lambda tensor: tensor.to("cpu", copy=True), item))
        stats.staging += time.perf_counter() - start
        return job

    def await_upload(self, job: Job) -> None:
        pass

    def launch(self, job: Job) -> None:
        start = time.perf_counter()
        job.value = map_tensors(torch.clone, self._function(job.value))
        job.spans["compute"] = (start, time.perf_counter())

    def finish(self, job: Job, copier: Copier, stats: Stats) -> None:
        start, end = job.spans["compute"]
        stats.compute += end - start
        stats.occupied += end - start

    def hand_over(self, job: Job) -> Any:
        return job.value

    def drain(self) -> None:
        pass


def _mark(stream: torch.cuda.Stream) -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record(stream)
    return event


def _on_host_like(tensor: Tensor, *, pinned: bool) -> Tensor:
    return torch.empty_like(tensor, device="cpu", pin_memory=pinned)


class GpuLane:
    def __init__(
        self,
        function: Callable[[Any], Any],
        device: torch.device,
        *,
        downloads: bool,
        most_pinned_results: int,
    ) -> None:
        self._function, self._device = function, device
        self._downloads, self._borrows = downloads, False
        self._most_pinned_results = most_pinned_results
        self._uploading, self._computing, self._downloading = (
            torch.cuda.Stream(device) for _ in range(3)
        )
        self._lent = LentUploader(self._uploading)
        self._pinned_results: list[list[StorageWeakRef]] = []
        self._last_end: torch.cuda.Event | None = None
        self._last_upload: torch.cuda.Event | None = None

    def begin(self, borrows: bool) -> None:
        self._borrows = borrows
        # The items may be the work of kernels that the caller has only queued.
        self._uploading.wait_stream(torch.cuda.current_stream(self._device))
        self._last_end = None

    def _begin_upload(self) -> torch.cuda.Event:
        """Each mark leaves a gap between two copies, so one that is still to come serves twice."""
        last = self._last_upload
        return _mark(self._uploading) if last is None or last.query() else last

    def upload(self, item: Any, copier: Copier, stats: Stats) -> Job:
        copies: list[tuple[Tensor, Tensor]] = []
        in_place: list[Tensor] = []
        begun = lent = None
        if not self._borrows:
            with self._uploading:
                begun = self._begin_upload()
                lent = self._lent.send(tensors_of(item), copier)
        sent, tail = lent or ({}, None)
        targets = set(map(id, sent.values()))

        def stage(tensor: Tensor) -> Tensor:
            if tensor.is_cpu and is_plain(tensor):
                if sent and place_of(tensor) in sent:
                    return sent.pop(place_of(tensor))
                # PyTorch would gather any other into pageable memory, and wait for that copy.
                if not (tensor.is_pinned() and is_dense(tensor)):
                    with torch.cuda.device(self._device):
                        copies.append((_on_host_like(tensor, pinned=True), tensor))
                    return copies[-1][0]
            if tensor.is_cuda:
                self._uploading.wait_stream(torch.cuda.current_stream(tensor.device))
            in_place.append(tensor)
            return tensor

        def send(tensor: Tensor) -> Tensor:
            is_there = id(tensor) in targets
            return tensor if is_there else tensor.to(self._device, non_blocking=True, copy=True)

        start = time.perf_counter()
        spare = list(sent.values())
        staged = map_tensors(stage, item)
        if copies:
            copier.copy(copies)
        stats.staging += time.perf_counter() - start

        with self._uploading:
            begun = begun if lent else self._begin_upload()
            job = Job(map_tensors(send, staged), [staged, item if lent else None, tail, spare])
            self._last_upload = _mark(self._uploading)
        if not self._borrows and (in_place or lent):
            job.released = self._last_upload if in_place else self._lent.released
        job.held.append(tensors_of(job.value))
        job.spans["upload"] = (begun, self._last_upload)
        return job

    def await_upload(self, job: Job) -> None:
        job.spans["upload"][1].synchronize()

    def launch(self, job: Job) -> None:
        self._computing.wait_event(job.spans["upload"][1])
        # Between two results the caller may have changed what the function reads.
        self._computing.wait_stream(torch.cuda.current_stream(self._device))
        with self._computing:
            begun = _mark(self._computing)
            # The function may return memory that its next call overwrites.
            job.value = map_tensors(torch.clone, self._function(job.value))
            job.spans["compute"] = (begun, _mark(self._computing))
        if not self._downloads:
            return
        job.held.append(job.value)
        self._downloading.wait_event(job.spans["compute"][1])
        # Before the first mark, since new pinned memory takes milliseconds.
        pairs = [
            (
                _on_host_like(tensor, pinned=True) if tensor.is_cuda and is_plain(tensor) else None,
                tensor,
            )
            for tensor in tensors_of(job.value)
        ]
        job.held.append(pairs)
        with self._downloading:
            begun = _mark(self._downloading)
            fetched = (
                tensor.cpu() if target is None else download(target, tensor, self._downloading)
                for target, tensor in pairs
            )
            job.value = map_tensors(lambda _: next(fetched), job.value)
            job.spans["download"] = (begun, _mark(self._downloading))

    def _unpinned_where_wise(self, result: Any, copier: Copier) -> Any:
        """A caller that collects the results would otherwise pin all its memory."""
        kept = [refs for refs in self._pinned_results if not all(ref.expired() for ref in refs)]
        has_room = len(kept) < self._most_pinned_results
        copies: list[tuple[Tensor, Tensor]] = []
        refs: list[StorageWeakRef] = []

        def place(tensor: Tensor) -> Tensor:
            if not is_plain(tensor):
                return tensor
            if has_room and tensor.nbytes >= _LEAST_PINNED_RESULT:
                refs.append(StorageWeakRef(tensor.untyped_storage()))
                return tensor
            copies.append((_on_host_like(tensor, pinned=False), tensor))
            return copies[-1][0]

        result = map_tensors(place, result)
        copier.copy(copies)
        self._pinned_results = [*kept, refs]
        return result

    def finish(self, job: Job, copier: Copier, stats: Stats) -> None:
        end = job.spans["download" if self._downloads else "compute"][1]
        end.synchronize()
        job.held.clear()
        for stage, (begun, ended) in job.spans.items():
            setattr(stats, stage, stats[stage] + begun.elapsed_time(ended) / 1e3)
        starts = (job.spans["upload"][0], self._last_end)
        stats.occupied += min(start.elapsed_time(end) for start in starts if start) / 1e3
        self._last_end = end
        if self._downloads:
            job.value = self._unpinned_where_wise(job.value, copier)

    def hand_over(self, job: Job) -> Any:
        for tensor in tensors_of(job.value):
            if tensor.is_cuda and is_plain(tensor):
                tensor.record_stream(torch.cuda.current_stream(tensor.device))
        return job.value

    def drain(self) -> None:
        for stream in (self._uploading, self._computing, self._downloading):
            stream.synchronize()
        self._lent.forget()
