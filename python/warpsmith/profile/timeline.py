"""Reads a trace of torch.profiler: what each stream did, and why the GPU stood idle in between."""

import bisect
import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Interval = tuple[float, float]

_ACTIVITIES = {"kernel": "kernel", "gpu_memcpy": "copy", "gpu_memset": "copy"}
_COMMUNICATION = re.compile(r"^(nccl|gloo:|c10d::|_c10d_functional::)", re.I)
_WAITS = re.compile(r"Synchronize|^cudaFree|^cudaMemcpy$")
# All times are in microseconds. A host that takes longer than this between two launches is doing
# more than launching.
_LAUNCHING = 100
# The time in which a host that has waited for the GPU is still catching up.
_CATCHING_UP = 500
_WARM_UP_STEPS = 2

ADVICE = {
    "host work": "Move it off this thread or onto the GPU, as with a DataLoader's workers.",
    "synchronisation": "Read results less often; copy from pinned memory with non_blocking=True.",
    "communication": "Overlap it with compute, or send less.",
    "launches": "The kernels are shorter than their launches: fuse them, or replay a CUDA graph.",
}


class Event(NamedTuple):
    start: float
    end: float
    name: str
    category: str
    details: Mapping[str, Any]

    @property
    def duration(self) -> float:
        return self.end - self.start


@dataclass
class Stream:
    number: int
    kernels: list[Interval]
    copies: list[Interval]


class Idle(NamedTuple):
    """The gaps of one cause. `during` has what the host was mostly doing, with its microseconds."""

    cause: str
    microseconds: float
    gaps: int
    during: list[tuple[str, float]]


@dataclass
class Timeline:
    """One GPU of one process, over `span`."""

    device: int
    span: Interval
    steps: int  # of an optimizer, if the span is that of whole ones
    streams: list[Stream]
    busy: float
    overlapped: float  # when more than one stream was busy
    idle: list[Idle]
    kernels: list[tuple[str, float]]  # the total of each, the largest first


def merged(intervals: Iterable[Interval]) -> list[Interval]:
    result: list[Interval] = []
    for start, end in sorted(intervals):
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(result[-1][1], end))
        else:
            result.append((start, end))
    return result


def length(intervals: Iterable[Interval]) -> float:
    return sum(end - start for start, end in merged(intervals))


def _overlap(event: Event, interval: Interval) -> float:
    return min(event.end, interval[1]) - max(event.start, interval[0])


def _time_with_several(groups: Sequence[Sequence[Interval]]) -> float:
    edges = sorted(
        edge for group in groups for start, end in merged(group) for edge in ((start, 1), (end, -1))
    )
    depths = itertools.accumulate(change for _, change in edges)
    return sum(
        b[0] - a[0]
        for (a, b), depth in zip(itertools.pairwise(edges), depths, strict=False)
        if depth > 1
    )


class _Sweep:
    """The events that meet each of a rising sequence of intervals."""

    def __init__(self, events: Iterable[Event]) -> None:
        self._later = sorted(events, key=lambda event: -event.start)
        self._open: list[Event] = []

    def meeting(self, interval: Interval) -> list[Event]:
        while self._later and self._later[-1].start < interval[1]:
            self._open.append(self._later.pop())
        self._open = [event for event in self._open if event.end > interval[0]]
        return self._open


def _is_call(event: Event) -> bool:
    return event.category in ("cuda_runtime", "cuda_driver")


def _doing(events: Sequence[Event], gap: Interval) -> str:
    """The innermost event that covers most of the gap."""
    covering = [event for event in events if _overlap(event, gap) > (gap[1] - gap[0]) / 2]
    return min(covering, key=lambda event: event.duration).name if covering else "Python"


def _cause_of(
    gap: Interval, events: Sequence[Event], launch: Event | None, previous_launch: float
) -> tuple[str, str]:
    """`launch` is the call that ended the gap, and `previous_launch` when the one before began."""
    talking = [event for event in events if _COMMUNICATION.match(event.name)]
    if (name := _doing(talking, gap)) != "Python":
        return "communication", name
    if launch is None or launch.end <= gap[0]:
        if gap[1] - gap[0] < _LAUNCHING:
            return "launches", "between queued kernels"
        if launch is None:
            return "host work", "a launch that the trace lacks"
        return "synchronisation", "a stream waits for an event"
    waits = [
        event
        for event in events
        if _is_call(event) and _WAITS.search(event.name) and event.start < launch.start
    ]
    if (
        waits
        and launch.start - (wait := max(waits, key=lambda event: event.end)).end < _CATCHING_UP
    ):
        callers = [
            e
            for e in events
            if e.category == "cpu_op" and e.start <= wait.start and wait.end <= e.end
        ]
        return "synchronisation", max(callers or [wait], key=lambda event: event.duration).name
    if launch.start - previous_launch < _LAUNCHING and launch.duration < _LAUNCHING:
        return "launches", "one launch after another"
    return "host work", _doing(events, gap)


def _idle_time(work: Sequence[Event], others: Sequence[Event], span: Interval) -> list[Idle]:
    calls = {event.details.get("correlation"): event for event in others if _is_call(event)}
    launches = {event.start: calls.get(event.details.get("correlation")) for event in work}
    launch_times = sorted({call.start for call in launches.values() if call})
    busy = merged((event.start, event.end) for event in work)
    sweep = _Sweep(others)
    during: dict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    gaps: Counter[str] = Counter()
    for (_, start), (end, _) in itertools.pairwise(busy):
        gap = (max(start, span[0]), min(end, span[1]))
        if gap[0] < gap[1]:
            launch = launches[end]
            place = bisect.bisect_left(launch_times, launch.start) if launch else 0
            previous = launch_times[place - 1] if place else start
            cause, name = _cause_of(gap, sweep.meeting(gap), launch, previous)
            during[cause][name] += gap[1] - gap[0]
            gaps[cause] += 1
    found = (
        Idle(cause, sum(names.values()), gaps[cause], _largest_first(names)[:3])
        for cause, names in during.items()
    )
    return sorted(found, key=lambda idle: -idle.microseconds)


def _largest_first(totals: Mapping[str, float]) -> list[tuple[str, float]]:
    return sorted(totals.items(), key=lambda item: -item[1])


def _span(activities: Sequence[Event], host: Sequence[Event]) -> tuple[Interval, int]:
    """A training loop's steps after the first few, which load kernels and allocate; else all."""
    whole = (min(event.start for event in activities), max(event.end for event in activities))
    ends = sorted(
        e.end
        for e in host
        if e.category == "user_annotation" and e.name.startswith("Optimizer.step#")
    )
    if len(ends) > _WARM_UP_STEPS and whole[0] < ends[_WARM_UP_STEPS - 1] < whole[1]:
        return (ends[_WARM_UP_STEPS - 1], min(ends[-1], whole[1])), len(ends) - _WARM_UP_STEPS
    return whole, 0


def _timeline(device: int, activities: Sequence[Event], host: Sequence[Event]) -> Timeline:
    span, steps = _span(activities, host)
    streams: dict[int, Stream] = {}
    totals: defaultdict[str, float] = defaultdict(float)
    working = []
    for event in activities:
        inside = (max(event.start, span[0]), min(event.end, span[1]))
        if inside[0] < inside[1]:
            number = event.details.get("stream", 0)
            stream = streams.setdefault(number, Stream(number, [], []))
            (stream.kernels if _ACTIVITIES[event.category] == "kernel" else stream.copies).append(
                inside
            )
            totals[event.name] += inside[1] - inside[0]
            working += [] if _COMMUNICATION.match(event.name) else [inside]
    # A GPU that only communicates is idle, though NCCL does that with kernels.
    talking = [event for event in activities if _COMMUNICATION.match(event.name)]
    work = [event for event in activities if not _COMMUNICATION.match(event.name)]
    return Timeline(
        device,
        span,
        steps,
        [streams[number] for number in sorted(streams)],
        length(working),
        _time_with_several([[*stream.kernels, *stream.copies] for stream in streams.values()]),
        _idle_time(work, [*host, *talking], span),
        _largest_first(totals),
    )


def read_timelines(trace: Any) -> list[Timeline]:
    """One for each GPU in the trace, which is in Chrome's format."""
    records = trace.get("traceEvents") if isinstance(trace, dict) else trace
    if not isinstance(records, list):
        raise ValueError("it is no trace: it has no `traceEvents`")
    events = [
        Event(
            float(r["ts"]),
            float(r["ts"]) + float(r["dur"]),
            str(r["name"]),
            str(r.get("cat", "")),
            dict(r.get("args", {})),
        )
        for r in records
        if r.get("ph") == "X"
    ]
    if not all(math.isfinite(event.end) for event in events):
        raise ValueError("an event's time is not a number")
    host = [e for e in events if e.category in ("cpu_op", "user_annotation") or _is_call(e)]
    by_device = defaultdict(list)
    for event in events:
        if event.category in _ACTIVITIES and event.duration > 0:
            by_device[event.details.get("device", 0)].append(event)
    return [_timeline(device, by_device[device], host) for device in sorted(by_device)]
