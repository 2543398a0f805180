"""Time our kernels against PyTorch's on this GPU, so that `auto` takes the faster."""

import argparse
import collections
from collections.abc import Sequence

import torch

from .._native import crossovers, loader
from .._native.crossovers import Crossovers
from .._native.errors import UnavailableError
from .._native.status import status
from ..bench import tuning
from ..bench.report import Table
from .output import print_json, print_table, with_progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = ", ".join(tuning.FAMILIES)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"of {names}; all by default")
    parser.add_argument("--reset", action="store_true", help="go back to the built-in rules")


def described(entry: Crossovers) -> str:
    """Who takes the calls, from the smallest to the largest."""
    names = ("warpsmith", "PyTorch")[:: 1 if entry.wins_smallest else -1]
    changes = (
        f", then {names[1 - i % 2]} from {flops / 1e9:.3g} GFLOP"
        for i, flops in enumerate(entry.flops)
    )
    return names[0] + "".join(changes)


def _measure(gpu: str, families: Sequence[str]) -> list[Crossovers]:
    jobs = [
        (family, series, dtype)
        for family in families
        for series in tuning.FAMILIES[family]
        for dtype in series.dtypes
    ]
    points: dict[tuple[str, str], list[tuning.Point]] = collections.defaultdict(list)
    for family, series, dtype in with_progress(jobs, lambda job: job[0]):
        points[family, str(dtype).removeprefix("torch.")] += tuning.points_of(series, dtype)
    return [entry for key in points for entry in tuning.crossovers_of(gpu, *key, points[key])]


def run(options: argparse.Namespace) -> int:
    families = list(dict.fromkeys(options.families or tuning.FAMILIES))
    if unknown := [name for name in families if name not in tuning.FAMILIES]:
        raise ValueError(f"{unknown[0]!r} is not tuned; wanted one of {', '.join(tuning.FAMILIES)}")
    if not (report := status())["native"] or loader.module is None:
        raise UnavailableError(f"There is nothing to tune. {report['error']}")
    binding = loader.module
    gpu = binding.device_facts(torch.cuda.current_device())["name"]

    # Under the built-in rules, so that an earlier run has no say in what is measured.
    crossovers.follow(binding, [])
    try:
        found = [] if options.reset else _measure(gpu, families)
        for family in families:
            crossovers.replace(gpu, family, [entry for entry in found if entry.family == family])
    finally:
        crossovers.follow(binding)

    if options.json:
        print_json({"gpu": gpu, "crossovers": [entry._asdict() for entry in found]})
    elif options.reset:
        print(f"On the {gpu}, the built-in rules hold again for {', '.join(families)}.")
    else:
        lines = [[entry.kind, entry.dtype, described(entry)] for entry in found]
        print_table(Table(f"What `auto` runs on the {gpu}", ["Calls", "Type", "By size"], lines))
    return 0
