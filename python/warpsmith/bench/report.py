"""Results as tables of text, for the terminal and for the docs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .runner import OURS, Row
from .suite import Results

Ceilings = Mapping[str, float] | None

_PEER_TITLES = {
    "eager": "Eager",
    "compile": "Compiled",
    "cudnn": "cuDNN",
    "flash": "FlashAttention-2",
    "ws.linear": "Our unquantised",
}


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    lines: Sequence[Sequence[str]]


def format_time(microseconds: float | None) -> str:
    if microseconds is None:
        return ""
    return f"{microseconds:,.0f}" if microseconds >= 1000 else f"{microseconds:.1f}"


def _figure(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}"


def _rate_header(row: Row) -> list[str]:
    return ["TFLOP/s"] * ("flops" in row) + ["GB/s", "Of ceiling"]


def _rate(
    row: Row, microseconds: float, ceiling: float | None, teraflops: Ceilings = None
) -> list[str]:
    """The share is of whichever ceiling is nearer: memory's or, for a product, arithmetic's."""
    if not row["bytes"]:
        return [""] * len(_rate_header(row))
    rates = [row["bytes"] / microseconds / 1e3]
    shares = [rates[0] / ceiling] if ceiling else []
    if "flops" in row:
        rates.insert(0, row["flops"] / microseconds / 1e6)
        shares += [rates[0] / teraflops[str(row["bits"])]] if teraflops else []
    return [*map(_figure, rates), f"{max(shares):.0%}" if shares else ""]


def misses_bar(row: Row) -> bool:
    peaks = row.get("peak_megabytes", {})
    if "memory_bar" in row and peaks[OURS] > row["memory_bar"] * peaks["eager"]:
        return True
    return row.get("bar") is not None and row["ratio"] < row["bar"]


def _peaks(row: Row) -> str:
    peaks = row.get("peak_megabytes", {})
    return " / ".join(f"{peaks[name]:,.0f}" for name in (OURS, "eager", "compile") if name in peaks)


def _peers_of(row: Row) -> tuple[str, ...]:
    timed = row["microseconds"].keys()
    if "ws.linear" in timed:
        return ("eager", "ws.linear")
    return ("eager", "cudnn", "flash") if timed & {"cudnn", "flash"} else ("eager", "compile")


def peer_table(
    title: str, rows: Sequence[Row], ceiling: float | None, teraflops: Ceilings = None
) -> Table:
    """The rows have the same peers, and are all of products or none is."""
    peers = [x for x in _peers_of(rows[0]) if any(x in row["microseconds"] for row in rows)]
    titles = [f"{_PEER_TITLES[peer]} µs" for peer in peers]
    header = ["Case", "Kernel", "µs", *_rate_header(rows[0]), *titles, "Ratio"]
    has_peaks = any("peak_megabytes" in row for row in rows)
    header += ["Peak MB: ours / eager" + " / compiled" * ("compile" in peers)] * has_peaks
    lines = []
    for row in rows:
        times = row["microseconds"]
        lines.append(
            [
                row["case"],
                row["variant"],
                format_time(times[OURS]),
                *_rate(row, times[OURS], ceiling, teraflops),
                *(format_time(times.get(peer)) for peer in peers),
                f"{row['ratio']:.2f}",
                *[_peaks(row)] * has_peaks,
            ]
        )
    return Table(title, header, lines)


def peer_tables(
    title: str, rows: Sequence[Row], ceiling: float | None, teraflops: Ceilings = None
) -> list[Table]:
    """Rows with other columns have a table of their own."""
    groups: dict[tuple[bool, tuple[str, ...]], list[Row]] = {}
    for row in rows:
        groups.setdefault(("flops" in row, _peers_of(row)), []).append(row)
    return [peer_table(title, groups[key], ceiling, teraflops) for key in sorted(groups)]


def ladder_table(row: Row, ceiling: float | None, teraflops: Ceilings = None) -> Table:
    lines = [
        [name, format_time(time), *_rate(row, time, ceiling, teraflops)]
        for name, time in row["microseconds"].items()
    ]
    return Table(row["case"], ["Step", "µs", *_rate_header(row)], lines)


def _reference_table(rows: Sequence[Row]) -> Table:
    times = [(row, row["microseconds"]["reference"]) for row in rows]
    lines = [[row["case"], format_time(time), _rate(row, time, None)[-2]] for row, time in times]
    return Table("PyTorch's reference, on the CPU", ["Case", "µs", "GB/s"], lines)


def tables(results: Results) -> list[Table]:
    rows, ceiling = results["rows"], results["ceiling_gb_per_s"]
    if not results["native"]:
        return [_reference_table(rows)]
    if any("launched" in row for row in rows):
        lines = [[row["case"], ", ".join(row["launched"])] for row in rows]
        return [Table("Launched once each", ["Case", "Kernels"], lines)]
    teraflops = results.get("ceiling_teraflops")
    found = [ladder_table(row, ceiling, teraflops) for row in rows if row["section"] == "ladder"]
    title = f"{results['gpu']}, ceiling {ceiling:,} GB/s. Ratio: the best peer's time over ours"
    found += peer_tables(title, [r for r in rows if r["section"] != "ladder"], ceiling, teraflops)
    return found
