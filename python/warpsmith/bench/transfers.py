"""Times the kinds of host memory, and Pipeline against loops written by hand."""

import collections
import gc
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..memory import host_empty
from ..pipeline import Pipeline
from .report import Table
from .runner import OURS, Row

_BATCH_BYTES = 32 << 20
_BATCHES = 48
_COPY_BYTES = 256 << 20
_DEPTH = 3
_ROUNDS = 7
# One loop's time moves by a tenth from run to run.
_RACES = 31
_BARS = {"pinned, from a list": 0.98, "pinned, from a generator": 0.95, "pageable": 1.0}

Work = Callable[[], object]
Loop = Callable[[Sequence[Tensor]], Iterable[Tensor]]


def _seconds(work: Work) -> float:
    """By the host's clock, since some of this work waits for the GPU."""

    def settle() -> None:
        for device in range(min(torch.cuda.device_count(), 2)):
            torch.cuda.synchronize(device)

    settle()
    start = time.perf_counter()
    work()
    settle()
    return time.perf_counter() - start


def _rate(case: str, work: Work, prepare: Work = lambda: None) -> Row:
    samples = []
    for _ in range(_ROUNDS):
        prepare()
        samples.append(_seconds(work))
    return {"case": case, "gb_per_s": round(_COPY_BYTES / statistics.median(samples) / 1e9, 1)}


def _copies() -> Iterator[Row]:
    on_gpu = torch.randint(256, (_COPY_BYTES,), dtype=torch.uint8, device="cuda")
    pinned = host_empty(_COPY_BYTES, torch.uint8)
    for kind, on_host in (("pageable", on_gpu.cpu()), ("pinned", pinned.copy_(on_gpu))):
        yield _rate(f"{kind}, to the GPU", partial(on_gpu.copy_, on_host, non_blocking=True))
        yield _rate(f"{kind}, from the GPU", partial(on_host.copy_, on_gpu, non_blocking=True))

    managed = host_empty(_COPY_BYTES, torch.uint8, "managed")
    written = partial(managed.cpu.copy_, pinned)
    read = partial(torch.bitwise_not, managed.gpu, out=on_gpu)
    yield _rate("managed, to the GPU by page faults", read, written)
    yield _rate("managed, to the GPU by prefetch", lambda: (managed.prefetch(), read()), written)  # type: ignore[func-returns-value]
    if torch.cuda.device_count() > 1:
        first, second = on_gpu.to("cuda:0"), on_gpu.to("cuda:1")
        yield _rate("GPU 0 to GPU 1", partial(second.copy_, first))


def _compute(batch: Tensor) -> Tensor:
    return (batch * 2).sin_()


def _plain_loop(batches: Sequence[Tensor]) -> Iterator[Tensor]:
    return (_compute(batch.cuda()).cpu() for batch in batches)


class _Ring:
    """Three streams and fixed slots. Unlike Pipeline's, a result lasts only until the next."""

    def __init__(self, model: Tensor) -> None:
        like = partial(torch.empty_like, model)
        self._streams = [torch.cuda.Stream() for _ in range(3)]
        self._slots = [
            (like(pin_memory=not model.is_pinned()), like(device="cuda"), like(pin_memory=True))
            for _ in range(_DEPTH + 1)
        ]

    def __call__(self, batches: Sequence[Tensor]) -> Iterator[Tensor]:
        uploading, computing, downloading = self._streams
        pending: collections.deque[tuple[torch.cuda.Event, Tensor, Tensor]] = collections.deque()
        for number, batch in enumerate(batches):
            staged, on_gpu, result = self._slots[number % len(self._slots)]
            with torch.cuda.stream(uploading):
                on_gpu.copy_(batch if batch.is_pinned() else staged.copy_(batch), non_blocking=True)
            computing.wait_stream(uploading)
            with torch.cuda.stream(computing):
                computed = _compute(on_gpu)
            downloading.wait_stream(computing)
            with torch.cuda.stream(downloading):
                result.copy_(computed, non_blocking=True)
            pending.append((downloading.record_event(), computed, result))
            while len(pending) >= (_DEPTH if number + 1 < len(batches) else 1):
                done, _, result = pending.popleft()
                done.synchronize()
                yield result


def _race(loops: Mapping[str, Loop], batches: Sequence[Tensor]) -> dict[str, float]:
    """Milliseconds for each loop. They take turns, after a check of their results."""
    corners = [_compute(batch[:8].cuda()).tolist() for batch in batches]
    for name, loop in loops.items():
        if [result[:8].tolist() for result in loop(batches)] != corners:
            raise RuntimeError(f"{name} gave wrong results")
    samples = collections.defaultdict(list)
    for turn in range(_RACES):
        for name, loop in loops.items():
            if turn == 0 or loop is not _plain_loop:
                samples[name].append(_seconds(partial(collections.deque, loop(batches), 0)))
    return {name: round(1e3 * statistics.median(times), 1) for name, times in samples.items()}


def _first_run(make: Callable[[], Loop], batches: Sequence[Tensor]) -> float:
    """Milliseconds from nothing. Pinning the buffers takes longer than all the copies do."""

    def once() -> float:
        gc.collect()
        torch.cuda.empty_cache()
        torch._C._host_emptyCache()  # type: ignore[attr-defined]
        return _seconds(lambda: collections.deque(make()(batches), 0))

    return round(1e3 * statistics.median(once() for _ in range(_ROUNDS)), 1)


def _row(kind: str, times: dict[str, float], bar: float) -> Row:
    case = f"{_BATCHES} batches of {_BATCH_BYTES >> 20} MiB, {kind}"
    ratio = round(min(times["ring"], times["plain"]) / times[OURS], 3)
    return {"case": case, "milliseconds": times, "ratio": ratio, "bar": bar}


def _pipelines() -> Iterator[Row]:
    pageable = [torch.randn(_BATCH_BYTES // 4) for _ in range(8)]
    repeats = _BATCHES // len(pageable)
    pageable, pinned = pageable * repeats, [batch.pin_memory() for batch in pageable] * repeats
    makers: dict[str, Callable[[], Loop]] = {
        OURS: partial(Pipeline, _compute),
        "ring": partial(_Ring, pinned[0]),
        "plain": lambda: _plain_loop,
    }
    times = {name: _first_run(make, pinned) for name, make in makers.items()}
    yield _row("pinned, the first run with its set-up", times, 0.95)

    pipeline = Pipeline(_compute)

    def from_generator(batches: Sequence[Tensor]) -> Iterable[Tensor]:
        """Which might overwrite each batch, so that Pipeline must wait for its upload."""
        return pipeline(batch for batch in batches)

    for kind, bar in _BARS.items():
        ours: Loop = from_generator if "generator" in kind else pipeline
        batches = pinned if "pinned" in kind else pageable
        loops: dict[str, Loop] = {OURS: ours, "ring": _Ring(batches[0]), "plain": _plain_loop}
        yield _row(kind, _race(loops, batches), bar)


def run() -> dict[str, Any]:
    if not torch.cuda.is_available():
        raise ValueError("`transfers` times copies to and from a GPU, and there is none")
    return {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "host_threads": torch.get_num_threads(),
        "copies": list(_copies()),
        "pipelines": list(_pipelines()),
    }


def tables(results: Mapping[str, Any]) -> list[Table]:
    copies = [[row["case"], f"{row['gb_per_s']:.1f}"] for row in results["copies"]]
    loops = [
        [
            row["case"],
            *(f"{ms:,.1f}" for ms in row["milliseconds"].values()),
            f"{row['ratio']:.2f}",
        ]
        for row in results["pipelines"]
    ]
    header = ["Up, computed and down", "Pipeline, ms", "Ring by hand", "Plain loop", "Ratio"]
    return [
        Table(f"Copies on an {results['gpu']}", [f"{_COPY_BYTES >> 20} MiB", "GB/s"], copies),
        Table("Serial and overlapped", header, loops),
    ]
