"""Results as bar charts. Needs matplotlib, which is imported only here."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .report import format_time
from .runner import OURS, Row
from .suite import Results

_OURS, _PEER = "#1f77b4", "#a0a0a0"
_INCHES_A_BAR = 0.27


def _bars(axes: Axes, bars: Sequence[tuple[str, float, str, str]], title: str, unit: str) -> None:
    """Each bar is a name, a length, a label and a colour."""
    names, lengths, labels, colours = zip(*bars, strict=True)
    axes.bar_label(
        axes.barh(range(len(bars)), lengths, color=colours), labels, padding=3, fontsize=8
    )
    axes.set_yticks(range(len(bars)), names, fontsize=9)
    axes.set_ylim(len(bars) - 0.4, -0.6)
    axes.set_title(title, fontsize=10, loc="left")
    axes.set_xlabel(unit, fontsize=9)
    axes.margins(x=0.14)
    axes.spines[["top", "right"]].set_visible(False)


def _ladder(axes: Axes, row: Row, ceiling: float) -> None:
    work = row["flops"] / 1e6 if "flops" in row else row["bytes"] / 1e3
    bars = [
        (
            name,
            work / time,
            f"{format_time(time)} µs",
            _PEER if name == "eager" else _OURS,
        )
        for name, time in row["microseconds"].items()
    ]
    if "flops" in row:
        _bars(axes, bars, row["case"], "TFLOP/s")
        return
    axes.axvline(ceiling, color="black", linewidth=0.8, linestyle=":")
    _bars(axes, bars, row["case"], "GB/s (dotted: a plain copy)")


def _ratios(axes: Axes, rows: Sequence[Row]) -> None:
    bars = [(row["case"], row["ratio"], f"{row['ratio']:.2f}", _OURS) for row in rows]
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
    _bars(axes, bars, "Against PyTorch", "the best peer's time over ours")


def _reference_times(axes: Axes, rows: Sequence[Row]) -> None:
    times = [(row["case"], row["microseconds"]["reference"]) for row in rows]
    bars = [(case, time, format_time(time), _PEER) for case, time in times]
    _bars(axes, bars, "PyTorch's reference, on the CPU", "µs")


def save_plot(results: Results, path: Path) -> None:
    """The format follows the file's suffix."""
    rows = results["rows"]
    ladders = [row for row in rows if results["native"] and row["section"] == "ladder"]
    others = [row for row in rows if row not in ladders]
    heights = [len(row["microseconds"]) + 3 for row in ladders] + [len(others) + 3] * bool(others)
    figure = Figure(figsize=(8, _INCHES_A_BAR * sum(heights) + 0.5), layout="constrained")
    panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    for axes, row in zip(panels, ladders, strict=False):
        _ladder(axes, row, results["ceiling_gb_per_s"])
    if others:
        (_ratios if results["native"] else _reference_times)(panels[-1], others)
    figure.suptitle(f"{results['gpu'] or 'No GPU'}, PyTorch {results['torch']}", fontsize=10)
    figure.savefig(path, dpi=110)


def save_length_plot(results: Results, rows: Mapping[int, Row], path: Path) -> None:
    """Attention's speed and memory, from a row for each length."""
    names = {
        OURS: OURS,
        "cudnn": "cuDNN",
        "flash": "FlashAttention-2",
        "unfused": "PyTorch, scores in memory",
    }
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    speed, memory = figure.subplots(1, 2)
    for name, label in names.items():
        own = {length: row for length, row in rows.items() if name in row["microseconds"]}
        rates = [row["flops"] / row["microseconds"][name] / 1e6 for row in own.values()]
        style = "o-" if name == OURS else ".--"
        speed.plot([*own], rates, style, label=label)
        memory.plot([*own], [row["peak_megabytes"][name] for row in own.values()], style)
    memory.set_yscale("log")
    for axes, unit in ((speed, "TFLOP/s"), (memory, "Peak MB, beyond the inputs")):
        axes.set_xscale("log", base=2)
        axes.set_xticks([*rows], [f"{length:,}" for length in rows])
        axes.set(xlabel="Tokens", ylabel=unit)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(names), frameon=False)
    figure.suptitle(f"{results['gpu']}, PyTorch {results['torch']}", fontsize=10)
    figure.savefig(path, dpi=110)


def save_loss_plot(row: Row, path: Path) -> None:
    """A curve for each run. Each point is the mean of some steps."""
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    for (name, losses), style in zip(row["losses"].items(), ("-", "--"), strict=True):
        steps = [row["steps_a_point"] * (i + 1) for i in range(len(losses))]
        axes.plot(steps, losses, style, label=f"{name}, which ends at {losses[-1]:.3f}")
    axes.set(xlabel="Step", ylabel="Training loss")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def save_fine_tuning_plot(curves: Mapping[str, Mapping[str, Sequence[float]]], path: Path) -> None:
    """A panel for each method, with a curve for each run. Each point is the mean of five steps."""
    figure = Figure(figsize=(9, 3), layout="constrained")
    panels = figure.subplots(1, len(curves), sharey=True, squeeze=False)[0]
    for axes, (method, runs) in zip(panels, curves.items(), strict=True):
        for (name, losses), style in zip(runs.items(), ("-", "--"), strict=True):
            ends = range(5, len(losses) + 1, 5)
            means = [sum(losses[end - 5 : end]) / 5 for end in ends]
            axes.plot(ends, means, style, label=name)
        axes.set(title=method, xlabel="Step")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    panels[0].set(ylabel="Training loss")
    figure.savefig(path, dpi=110)
