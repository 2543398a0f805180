"""Reads the CSV that Nsight Compute prints: each launch's counters, and its hottest source line."""

import contextlib
import csv
import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from .._native.gpus import integrated_bandwidth

_STALL = re.compile(r"smsp__average_warps_issue_stalled_(\w+)_per_issue_active\.ratio")
_OCCUPANCY_LIMITS = {
    "warps": "threads",
    "shared_mem": "shared memory",
    "registers": "registers",
    "blocks": "blocks",
}
_OF_PEAK = ".avg.pct_of_peak_sustained_elapsed"
# A Jetson has no counters of DRAM. These count the sectors that pass between it and L2.
SYSTEM_MEMORY_SECTORS = (
    "lts__d_sectors_fill_sysmem.sum",
    "lts__t_sectors_aperture_sysmem_op_write.sum",
)


class HotLine(NamedTuple):
    file: str
    line: int
    text: str
    share: float  # of the samples of where warps were


@dataclass
class Launch:
    """One profiled launch. Shares run from 0 to 1; what the report lacks is None."""

    place: int
    name: str
    grid: str
    block: str
    metrics: dict[str, float]
    hot_line: HotLine | None = None

    def count(self, *names: str) -> float:
        """Their sum. ncu leaves out some counters of what never happened."""
        return sum(self.metrics.get(name, 0.0) for name in names)

    def share(self, name: str) -> float | None:
        return self.metrics[name] / 100 if name in self.metrics else None

    @property
    def microseconds(self) -> float:
        return self.metrics["gpu__time_duration.sum"] / 1e3

    @property
    def memory(self) -> float | None:
        """Of the bandwidth of the GPU's memory."""
        if not self.count("device__attribute_integrated"):
            return self.share(f"gpu__dram_throughput{_OF_PEAK}")
        traffic, peak = self.bandwidths
        return traffic / peak if traffic and peak else None

    @property
    def bandwidths(self) -> tuple[float, float]:
        """The bytes a second to and from memory, and the most that there can be. 0 is unknown."""
        if not self.count("device__attribute_integrated"):
            clock = self.count("dram__cycles_elapsed.avg.per_second")
            peak = self.count("dram__bytes.sum.peak_sustained") * clock
            return self.count("dram__bytes.sum.per_second"), peak
        major, minor, sms = (
            int(self.count(f"device__attribute_{name}"))
            for name in (
                "compute_capability_major",
                "compute_capability_minor",
                "multiprocessor_count",
            )
        )
        traffic = 32 * self.count(*SYSTEM_MEMORY_SECTORS) / self.microseconds * 1e6
        return traffic, integrated_bandwidth(f"{major}.{minor}", sms) or 0

    @property
    def caches(self) -> float | None:
        """Of the busiest part of the memory system, L1 and L2 included."""
        return self.share(f"gpu__compute_memory_throughput{_OF_PEAK}")

    @property
    def compute(self) -> float | None:
        """Of the busiest part of an SM."""
        return self.share(f"sm__throughput{_OF_PEAK}")

    @property
    def occupancy(self) -> float | None:
        return self.share("sm__warps_active.avg.pct_of_peak_sustained_active")

    @property
    def occupancy_limit(self) -> str | None:
        limits = {
            label: self.metrics.get(f"launch__occupancy_limit_{name}")
            for name, label in _OCCUPANCY_LIMITS.items()
        }
        return min(
            (label for label in limits if limits[label]),
            key=lambda label: limits[label] or 0,
            default=None,
        )

    @property
    def l1_hit_rate(self) -> float | None:
        return self.share("l1tex__t_sector_hit_rate.pct")

    @property
    def l2_hit_rate(self) -> float | None:
        return self.share("lts__t_sector_hit_rate.pct")

    @property
    def main_stall(self) -> tuple[str, float] | None:
        """Why warps most often could not issue, and that reason's share of their time."""
        stalls = {
            found[1]: cycles
            for name, cycles in self.metrics.items()
            if (found := _STALL.fullmatch(name))
        }
        total = sum(stalls.values())
        stalls.pop("selected", None)  # those are issuing
        if not any(stalls.values()):
            return None
        reason = max(stalls, key=stalls.__getitem__)
        return reason.replace("_", " "), stalls[reason] / total


def read_launches(raw_page: str) -> list[Launch]:
    """From `ncu --csv --page raw --print-units base`."""
    launches = []
    for record in csv.DictReader(line for line in raw_page.splitlines() if line.startswith('"')):
        if not record.get("ID"):  # the units
            continue
        metrics = {}
        for name, text in record.items():
            with contextlib.suppress(ValueError, AttributeError):  # a name, or no value
                if math.isfinite(value := float(text.replace(",", ""))):
                    metrics[name] = value
        if "gpu__time_duration.sum" in metrics:
            grid, block = (record.get(column, "") for column in ("Grid Size", "Block Size"))
            launches.append(Launch(int(record["ID"]), record["Kernel Name"], grid, block, metrics))
    return launches


def read_hot_line(source_page: str) -> HotLine | None:
    """From `ncu --csv --page source --print-source cuda,sass` for one launch."""
    samples: Counter[tuple[str, int, str]] = Counter()
    file, header = "", []
    # A line of a CRLF file brings its carriage return along.
    for line in re.sub(r'[\r\n]+",', '",', source_page).split("\n"):
        # Not with `csv`: a line of source may hold quotes and commas of its own.
        cells = line.strip().removeprefix('"').removesuffix('"').split('","')
        if cells[0] == "File Path":
            file = cells[-1]
        elif cells[0] == "Line No":
            header = cells
        elif cells[0].isdigit() and "# Samples" in header and len(cells) >= len(header):
            count = cells[header.index("# Samples") - len(header)].replace(",", "")
            text = '","'.join(cells[1 : len(cells) - len(header) + 2]).strip()
            samples[file, int(cells[0]), text] += int(count) if count.isdigit() else 0
    if not samples.total():
        return None
    ((place, most),) = samples.most_common(1)
    return HotLine(*place, most / samples.total())
