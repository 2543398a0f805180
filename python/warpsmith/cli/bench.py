"""Time the ops against PyTorch eager and torch.compile."""

import argparse
import importlib.util
import sys
from pathlib import Path

from .._native.status import status
from ..bench import report, suite, transfers
from ..specs import FAMILIES
from .output import print_json, print_table, with_progress

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def _positive(text: str) -> int:
    if not text.replace("_", "").isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"got {text!r}; wanted a whole number, 1 or more")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "families",
        nargs="*",
        metavar="FAMILY",
        help=f"of {', '.join(FAMILIES)}; all by default. Or, alone, transfers",
    )
    add("--ladder", action="store_true", help="time every variant, simplest first")
    add("--sweep", action="store_true", help="add odd shapes, layouts and backward passes")
    add("--plot", type=Path, metavar="FILE", help="draw the results (.png, .svg or .pdf)")
    add("--once", action="store_true", help="launch each kernel once, untimed, for a profiler")
    add("--no-compile", action="store_true", help="leave out torch.compile, about 5 s a case")
    add("--jobs", type=_positive, default=1, help="processes that compile the peers beforehand")
    for name, family in FAMILIES.items():
        sizes = family.size_option.sizes
        add(
            family.size_option.flag,
            dest=name,
            type=_positive,
            nargs=len(sizes),
            metavar=tuple(sizes),
            help=f"time the {name} family at this size",
        )


def _requests(options: argparse.Namespace) -> list[suite.Request]:
    for name in options.families:
        if name not in FAMILIES:
            raise ValueError(f"{name!r} is not a family; wanted one of {', '.join(FAMILIES)}")
    sizes = {name: given for name in FAMILIES if (given := getattr(options, name))}
    return [
        suite.Request(family, family.size_option.cases(*sizes[name]) if name in sizes else ())
        for name, family in FAMILIES.items()
        if name in options.families or name in sizes or not (options.families or sizes)
    ]


def _check_plot(options: argparse.Namespace) -> None:
    """Before the timing, so that no results are lost to a slip."""
    if options.once:
        raise ValueError("--once times nothing, so --plot has nothing to draw")
    if options.plot.suffix.lower() not in _PLOT_SUFFIXES or not options.plot.parent.is_dir():
        raise ValueError(
            f"--plot is {options.plot}; wanted a .png, .svg or .pdf in a folder that exists"
        )
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib. Run `pip install matplotlib`.")


def _run_transfers(options: argparse.Namespace) -> int:
    others = ("ladder", "sweep", "plot", "once", *FAMILIES)
    if len(options.families) > 1 or any(getattr(options, name) for name in others):
        raise ValueError("`transfers` goes with no family, and with no flag but --json")
    results = transfers.run()
    if options.json:
        print_json(results)
    else:
        for table in transfers.tables(results):
            print_table(table)
    return 0


def run(options: argparse.Namespace) -> int:
    if "transfers" in options.families:
        return _run_transfers(options)
    requests = _requests(options)
    if options.plot:
        _check_plot(options)
    state = status()
    native = state["native"]
    if not native:
        cause = state["error"] if state["gpus"] else f"There is no GPU to use. {state['error']}"
        print(f"{cause}\nTiming PyTorch's reference on the CPU instead.", file=sys.stderr)

    tasks = suite.plan(
        requests,
        native=native,
        ladder=options.ladder,
        sweep=options.sweep,
        once=options.once,
        compile_peer=not options.no_compile,
    )
    if native and not (options.once or options.no_compile):
        suite.compile_peers(tasks, options.jobs)
    products = any(spec.count_flops for request in requests for spec in request.family.specs)
    results = suite.machine(native=native, measure_ceiling=not options.once, products=products)
    rows = [suite.run(task) for task in with_progress(tasks, lambda task: str(task.case))]
    results["rows"] = [row for row in rows if "error" not in row]
    results["failures"] = [row for row in rows if "error" in row]
    for row in results["failures"]:
        print(f"warpsmith: {row['case']} was not timed. {row['error']}", file=sys.stderr)

    if options.json:
        print_json(results)
    else:
        for table in report.tables(results):
            print_table(table)
    if options.plot and results["rows"]:
        from ..bench.plot import save_plot

        save_plot(results, options.plot)
    return int(bool(results["failures"]))
