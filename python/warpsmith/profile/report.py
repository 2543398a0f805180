"""Profiles and timelines as text, and as data for JSON."""

import textwrap
from collections.abc import Sequence
from typing import Any

from .counters import Launch
from .diagnosis import diagnose
from .timeline import ADVICE, Interval, Timeline, length, merged

_WIDTH = 100
_LANE = 60
_LEVELS = " ▁▂▃▄▅▆▇█"


def short_name(kernel: str, width: int = 80) -> str:
    name = kernel.removeprefix("void ")
    return name if len(name) <= width else f"{name[: width - 1]}…"


def _percent(share: float | None) -> str:
    return "?" if share is None else f"{share:.0%}"


def _field(label: str, text: str) -> str:
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=f"  {label:<14}",
        subsequent_indent=" " * 16,
        break_long_words=False,
    )


def launch_data(launch: Launch) -> dict[str, Any]:
    figures = (
        "name",
        "grid",
        "block",
        "microseconds",
        "memory",
        "compute",
        "occupancy",
        "occupancy_limit",
        "l1_hit_rate",
        "l2_hit_rate",
        "main_stall",
    )
    return {
        **{name: getattr(launch, name) for name in figures},
        "hot_line": launch.hot_line and launch.hot_line._asdict(),
        "findings": [finding._asdict() for finding in diagnose(launch)],
    }


def launch_text(launch: Launch) -> str:
    stall, hot = launch.main_stall, launch.hot_line
    limit = f", limited by {launch.occupancy_limit}" if launch.occupancy_limit else ""
    fields = [
        ("time", f"{launch.microseconds:,.1f} µs; grid {launch.grid}, block {launch.block}"),
        ("ceilings", f"memory {_percent(launch.memory)}, compute {_percent(launch.compute)}"),
        ("occupancy", _percent(launch.occupancy) + limit),
        ("hit rates", f"L1 {_percent(launch.l1_hit_rate)}, L2 {_percent(launch.l2_hit_rate)}"),
        ("main stall", f"{stall[0]} ({stall[1]:.0%} of the warps' time)" if stall else "?"),
        (
            "hottest line",
            f"{hot.file}:{hot.line} ({hot.share:.0%})" if hot else "? (needs -lineinfo)",
        ),
        *([("", hot.text)] if hot and hot.text else []),
    ]
    for place, (diagnosis, evidence, advice) in enumerate(diagnose(launch)):
        fields += [("also" if place else "diagnosis", f"{diagnosis}: {evidence}"), ("try", advice)]
    return "\n".join([short_name(launch.name, _WIDTH), *(_field(*field) for field in fields)])


def launch_line(launch: Launch) -> str:
    diagnosis = diagnose(launch)[0].diagnosis
    return f"{launch.microseconds:10,.1f} µs  {diagnosis:<24}{short_name(launch.name, 60)}"


def _lane(intervals: Sequence[Interval], span: Interval) -> str:
    """Each character is a slice of the span, as tall as it is full."""
    scale = _LANE / (span[1] - span[0])
    fullness = [0.0] * _LANE
    for start, end in merged(intervals):
        first, last = (start - span[0]) * scale, (end - span[0]) * scale
        for place in range(int(first), min(int(last) + 1, _LANE)):
            fullness[place] += min(last, place + 1) - max(first, place)
    return "".join(_LEVELS[max(round(8 * share), share > 1e-9)] for share in fullness)


def _time(microseconds: float) -> str:
    return f"{microseconds / 1e3:,.1f} ms" if microseconds >= 1e3 else f"{microseconds:.0f} µs"


def timeline_data(timeline: Timeline) -> dict[str, Any]:
    """Times are in microseconds."""
    return {
        "device": timeline.device,
        "steps": timeline.steps,
        "span": timeline.span[1] - timeline.span[0],
        "busy": timeline.busy,
        "overlapped": timeline.overlapped,
        "streams": [
            {
                "stream": stream.number,
                "kernels": length(stream.kernels),
                "copies": length(stream.copies),
            }
            for stream in timeline.streams
        ],
        "idle": [idle._asdict() for idle in timeline.idle],
        "kernels": dict(timeline.kernels),
    }


def timeline_text(timeline: Timeline, top: int) -> str:
    span = timeline.span[1] - timeline.span[0]
    steps = f", {timeline.steps} training steps after the warm-up" if timeline.steps else ""
    lines = [
        f"GPU {timeline.device}: {_time(span)}{steps}. Busy {timeline.busy / span:.0%} of that, "
        f"with streams overlapping for {timeline.overlapped / span:.0%}.",
        "",
    ]
    for stream in timeline.streams:
        for kind, intervals in (("kernels", stream.kernels), ("copies", stream.copies)):
            if intervals:
                label = f"stream {stream.number} {kind}"
                lines.append(
                    f"  {label:<19}|{_lane(intervals, timeline.span)}| "
                    f"{len(intervals)}, {_time(length(intervals))}"
                )
    for idle in timeline.idle:
        lines += [
            "",
            f"Idle for {idle.cause}: {_time(idle.microseconds)} "
            f"({idle.microseconds / span:.0%}) in {idle.gaps} gaps",
            _field(
                "during",
                ", ".join(f"{short_name(name, 40)} ({_time(time)})" for name, time in idle.during),
            ),
            _field("try", ADVICE[idle.cause]),
        ]
    lines += ["", "The most time on the GPU:"]
    lines += [f"  {_time(time):>10}  {short_name(name)}" for name, time in timeline.kernels[:top]]
    return "\n".join(lines)
