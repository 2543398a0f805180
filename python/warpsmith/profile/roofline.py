"""Each kernel's arithmetic against its traffic to memory, under the GPU's two ceilings."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .counters import Launch

_SCALAR = "smsp__sass_thread_inst_executed_op_{}_pred_on.sum.per_cycle_elapsed"
_SCALAR_PEAK = "sm__sass_thread_inst_executed_op_{}fma_pred_on.sum.peak_sustained"
_TENSOR = re.compile(r"(sm__ops_path_tensor_\w+(?<!sparsity_on)\.sum)\.per_cycle_elapsed")


class Point(NamedTuple):
    """Rates are a second, for the unit whose ceiling the kernel is nearest to."""

    unit: str
    flops: float
    peak_flops: float
    traffic: float
    peak_traffic: float


def point_of(launch: Launch) -> Point | None:
    """None for a kernel with no floating-point arithmetic, or a report without these counters."""
    per_cycle = [
        (
            unit,
            # A multiply-add is two operations.
            launch.count(*(_SCALAR.format(letter + op) for op in ("add", "mul", "fma", "fma"))),
            2 * launch.count(_SCALAR_PEAK.format(letter)),
        )
        for unit, letter in (("float32", "f"), ("float64", "d"))
    ]
    per_cycle += [
        ("tensor cores", rate, launch.count(f"{found[1]}.peak_sustained"))
        for name, rate in launch.metrics.items()
        if (found := _TENSOR.fullmatch(name))
    ]
    used = [(unit, rate, peak) for unit, rate, peak in per_cycle if rate and peak]
    clock = launch.count("sm__cycles_elapsed.avg.per_second")
    traffic, bandwidth = launch.bandwidths
    if not (used and clock and traffic and bandwidth):
        return None
    unit, rate, peak = max(used, key=lambda entry: entry[1] / entry[2])
    return Point(unit, rate * clock, peak * clock, traffic, bandwidth)


def save_roofline(named: Sequence[tuple[str, Point]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    intensities = [point.flops / point.traffic for _, point in named]
    roofs = {point.unit: point for _, point in named}
    ridges = [point.peak_flops / point.peak_traffic for point in roofs.values()]
    left, right = min(*intensities, *ridges) / 4, max(*intensities, *ridges) * 4
    for (unit, point), ridge in zip(roofs.items(), ridges, strict=True):
        top = point.peak_flops / 1e12
        axes.loglog(
            [left, ridge, right], [top * left / ridge, top, top], color="black", linewidth=0.8
        )
        axes.annotate(unit, (right, top), ha="right", va="bottom", fontsize=8)
    for (name, point), intensity in zip(named, intensities, strict=True):
        axes.plot(intensity, point.flops / 1e12, "o", label=f"{name} ({point.unit})")
    axes.set(xlabel="FLOPs for each byte to or from memory", ylabel="TFLOP/s")
    axes.legend(fontsize=8, loc="lower right")
    figure.savefig(path, dpi=110)
