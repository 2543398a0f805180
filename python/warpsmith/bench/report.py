"""Results as tables of text, for the terminal and for the docs."""

from collections.abc import Sequence
from typing import NamedTuple

from .runner import OURS, Row
from .suite import Results


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    lines: Sequence[Sequence[str]]


def format_time(microseconds: float | None) -> str:
    if microseconds is None:
        return ""
    return f"{microseconds:,.0f}" if microseconds >= 1000 else f"{microseconds:.1f}"


def _rate(row: Row, microseconds: float, ceiling: float | None) -> list[str]:
    """GB/s, and its share of the ceiling."""
    if not row["bytes"]:
        return ["", ""]
    rate = row["bytes"] / microseconds / 1e3
    return [
        f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}",
        f"{rate / ceiling:.0%}" if ceiling else "",
    ]


def misses_bar(row: Row) -> bool:
    return row.get("bar") is not None and row["ratio"] < row["bar"]


def peer_table(title: str, rows: Sequence[Row], ceiling: float | None) -> Table:
    header = [
        "Case",
        "Kernel",
        "µs",
        "GB/s",
        "Of ceiling",
        "Eager µs",
        "Compiled µs",
        "Ratio",
        "Bar",
    ]
    lines = []
    for row in rows:
        times = row["microseconds"]
        bar = (
            "" if row["bar"] is None else f"{row['bar']:g}" + (" missed" if misses_bar(row) else "")
        )
        lines.append(
            [
                row["case"],
                row["variant"],
                format_time(times[OURS]),
                *_rate(row, times[OURS], ceiling),
                format_time(times["eager"]),
                format_time(times.get("compile")),
                f"{row['ratio']:.2f}",
                bar,
            ]
        )
    return Table(title, header, lines)


def ladder_table(row: Row, ceiling: float | None) -> Table:
    lines = [
        [name, format_time(time), *_rate(row, time, ceiling)]
        for name, time in row["microseconds"].items()
    ]
    return Table(row["case"], ["Step", "µs", "GB/s", "Of ceiling"], lines)


def _reference_table(rows: Sequence[Row]) -> Table:
    times = [(row, row["microseconds"]["reference"]) for row in rows]
    lines = [[row["case"], format_time(time), _rate(row, time, None)[0]] for row, time in times]
    return Table("PyTorch's reference, on the CPU", ["Case", "µs", "GB/s"], lines)


def tables(results: Results) -> list[Table]:
    rows, ceiling = results["rows"], results["ceiling_gb_per_s"]
    if not results["native"]:
        return [_reference_table(rows)]
    if any("launched" in row for row in rows):
        lines = [[row["case"], ", ".join(row["launched"])] for row in rows]
        return [Table("Launched once each", ["Case", "Kernels"], lines)]
    found = [ladder_table(row, ceiling) for row in rows if row["section"] == "ladder"]
    if compared := [row for row in rows if row["section"] != "ladder"]:
        title = f"{results['gpu']}, ceiling {ceiling:,} GB/s. Ratio: the best peer's time over ours"
        found.append(peer_table(title, compared, ceiling))
    return found
