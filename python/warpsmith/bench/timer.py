"""Times contenders against each other."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch

Contender = Callable[[], object]
# Runs a contender several times, and gives the microseconds that one call took.
_Round = Callable[[], float]

_ROUND_MICROSECONDS = 2000
_MOST_CALLS_IN_GRAPH = 48
_HOST_CALLS = 200


@dataclass(frozen=True)
class Timing:
    """The median of the rounds. `spread` is their interquartile range over that."""

    microseconds: float
    spread: float
    gigabytes_per_second: float | None = None
    teraflops: float | None = None


def _gpu_microseconds(work: Contender) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1000


def _graph_round(contender: Contender) -> _Round:
    """Replaying a CUDA graph leaves the host out, which would otherwise limit a short kernel."""
    stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        contender()
        estimate = min(_gpu_microseconds(contender) for _ in range(2))
        slow = estimate > _ROUND_MICROSECONDS
        calls = (
            1
            if slow
            else min(_MOST_CALLS_IN_GRAPH, 4 * round(1 + _ROUND_MICROSECONDS / estimate / 4))
        )
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        try:
            for _ in range(calls):
                contender()
        finally:
            graph.capture_end()

    def run() -> float:
        if not slow:
            graph.replay()  # keeps the GPU busy while the timed replay is submitted
        return _gpu_microseconds(graph.replay) / calls

    return run


def _host_round(contender: Contender) -> _Round:
    def timed(calls: int) -> float:
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()  # a full launch queue would make the host wait for the GPU
        start = time.perf_counter()
        for _ in range(calls):
            contender()
        return (time.perf_counter() - start) * 1e6 / calls

    contender()
    calls = max(1, min(_HOST_CALLS, round(_ROUND_MICROSECONDS / max(timed(2), 1e-3))))
    return lambda: timed(calls)


def measure(
    contenders: Mapping[str, Contender],
    bytes: int | None = None,
    flops: int | None = None,
    *,
    clock: Literal["gpu", "host"] | None = None,
    rounds: int = 11,
) -> dict[str, Timing]:
    """Times each function of no arguments. They take turns, since a GPU slows as it heats.

    The "gpu" clock, the default where there is a GPU, captures each in a CUDA graph, so they must
    not synchronise. The "host" clock times the calls themselves, without their kernels.
    Inputs that fit in the L2 cache should be rotated by the functions.
    """
    if clock not in (None, "gpu", "host") or rounds < 2:
        raise ValueError(
            f"warpsmith.bench.measure: got clock={clock!r} and rounds={rounds}; "
            "wanted 'gpu', 'host' or None, and at least 2 rounds"
        )
    on_gpu = clock == "gpu" or (clock is None and torch.cuda.is_available())
    prepare = _graph_round if on_gpu else _host_round
    runs = {name: prepare(contender) for name, contender in contenders.items()}
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            samples[name].append(run())

    timings = {}
    for name, times in samples.items():
        low, median, high = statistics.quantiles(times, n=4)
        timings[name] = Timing(
            median,
            (high - low) / median,
            None if bytes is None else bytes / median / 1e3,
            None if flops is None else flops / median / 1e6,
        )
    return timings
