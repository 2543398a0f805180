"""What the benchmarks print: each row as it is measured, and then all of them as JSON."""

import argparse
import gc
import json
import sys
from collections.abc import Iterable

import torch

import warpsmith as ws
from warpsmith._native import sources
from warpsmith.bench.runner import Row


def require_kernels(parser: argparse.ArgumentParser) -> None:
    if not ws.status()["native"]:
        parser.error("the kernels cannot run here; `warpsmith status` says why")


def collect(parts: Iterable[Iterable[Row]]) -> list[Row]:
    """Each row goes to stderr at once, so that a run that is cut short keeps its figures."""
    rows = []
    for part in parts:
        for row in part:
            print(row, file=sys.stderr, flush=True)
            rows.append(row)
        # The next part's peak memory must not count this one's models.
        torch.compiler.reset()
        gc.collect()
    return rows


def print_results(rows: list[Row], **facts: object) -> None:
    """In the form of benchmarks/results."""
    about = {
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "torch": torch.__version__,
        "csrc_hash": sources.csrc_hash(),
    }
    print(json.dumps({**about, **facts, "rows": rows}, indent=1))
