"""Runs many cases, and gathers their rows with what is needed to repeat them."""

import datetime
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from .._native import sources
from .._native.status import status
from ..specs.spec import Case, Family
from . import runner

Results = dict[str, Any]

# Without a GPU, listed cases are cut to this many elements.
_CPU_ELEMENTS = 2**22
_BYTES_PER_COMPILER = 6 << 30


@dataclass(frozen=True)
class Request:
    family: Family
    # Cases of the user's own sizes, which replace the family's.
    sized: Sequence[Case] = ()


@dataclass(frozen=True)
class Task:
    family: str
    section: str  # "cases", "sweep" or "ladder"
    case: Case
    run: Callable[[Case], runner.Row]


def plan(
    requests: Sequence[Request],
    *,
    native: bool,
    ladder: bool = False,
    sweep: bool = False,
    once: bool = False,
    compile_peer: bool = True,
) -> list[Task]:
    """With `ladder`, every variant is timed in place of the peers."""
    tasks = []
    for request in requests:
        family = request.family
        every_variant = ladder or bool(request.sized and family.size_option.ladder)
        sections = {"ladder": family.ladder} if every_variant else {"cases": family.cases}
        if request.sized:
            sections = dict.fromkeys(sections, request.sized)
        if sweep:
            sections["sweep"] = family.sweep
        for section, cases in sections.items():
            run: Callable[[Case], runner.Row]
            if not native:
                run = runner.time_reference
            elif once:
                run = partial(runner.launch_once, ladder=section == "ladder")
            elif section == "ladder":
                run = runner.time_ladder
            else:
                run = partial(runner.time_case, compile_peer=compile_peer)
            for case in cases:
                as_given = native or case in request.sized
                timed = case if as_given else runner.shrunk(case, _CPU_ELEMENTS)
                tasks.append(Task(family.name, section, timed, run))
        if native and not (ladder or once or request.sized):
            tasks += [
                Task(family.name, "cases", case, runner.time_host) for case in family.host_cases
            ]
    return tasks


def _compile_in_this_process() -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"


def compile_peers(tasks: Sequence[Task], jobs: int) -> None:
    """Compiles the `torch.compile` peers in up to `jobs` processes, ahead of the timing."""
    cases = [t.case for t in tasks if t.section != "ladder" and t.run is not runner.time_host]
    cases = list(filter(runner.is_worth_compiling, cases))
    jobs = min(jobs, len(cases), torch.cuda.mem_get_info()[0] // _BYTES_PER_COMPILER)
    if jobs < 2:
        return
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(jobs, context, _compile_in_this_process) as pool:
        list(pool.map(runner.compile_ahead, [cases[start::jobs] for start in range(jobs)]))


def run(task: Task) -> runner.Row:
    """A wrong result or a lack of memory gives a row with an `error`; the rest still run."""
    row: runner.Row = {"family": task.family, "section": task.section, "case": str(task.case)}
    try:
        row |= task.run(task.case)
    except (AssertionError, RuntimeError) as failure:
        row["error"] = f"{type(failure).__name__}: {failure}"
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
    return row


def machine(*, native: bool, measure_ceiling: bool, products: bool = False) -> Results:
    """The arithmetic ceilings are measured only if `products` will be set against them."""
    report = status()
    return {
        "native": native,
        "gpu": torch.cuda.get_device_name() if native else None,
        "ceiling_gb_per_s": runner.memory_ceiling() if native and measure_ceiling else None,
        "ceiling_teraflops": runner.product_ceilings()
        if native and measure_ceiling and products
        else None,
        **{key: report[key] for key in ("driver", "torch", "python", "architectures")},
        "csrc_hash": sources.csrc_hash(),
        "date": datetime.datetime.now(datetime.timezone.utc).date().isoformat(),
    }
