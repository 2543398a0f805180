"""Run a program under Nsight Compute and say what limits each kernel, or show its timeline."""

import argparse
import gzip
import importlib.util
import itertools
import json
import re
import shlex
import shutil
import zlib
from pathlib import Path

from .._native.cache import say
from .._native.errors import UnavailableError
from ..profile import ncu, report, roofline, tracing
from ..profile.timeline import Timeline, read_timelines
from .output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "command",
        nargs=argparse.REMAINDER,
        metavar="-- COMMAND",
        help="or a saved .ncu-rep or trace to read",
    )
    add("--timeline", action="store_true", help="show streams and idle gaps; needs no ncu")
    add("-o", "--output", type=Path, metavar="FILE", help="where the report or trace is kept")
    add("-k", "--kernel", metavar="REGEX", help="only kernels whose names match")
    add(
        "--skip",
        type=int,
        default=0,
        metavar="N",
        help="pass over N launches of each configuration",
    )
    add("--launches", type=int, default=1, metavar="N", help="then profile N of each (1)")
    add("--top", type=int, default=10, metavar="N", help="show the N slowest in full (10)")
    add("--roofline", type=Path, metavar="FILE", help="draw a roofline (needs matplotlib)")
    add(
        "--ncu-options",
        default="",
        metavar="OPTIONS",
        help="as in --ncu-options=--clock-control=base",
    )


def _destination(chosen: Path | None, suffix: str) -> Path:
    """Unless one is chosen, a name that no earlier profile has."""
    if chosen is not None:
        return chosen if chosen.name.endswith(suffix) else chosen.with_name(chosen.name + suffix)
    return next(
        path for n in itertools.count(1) if not (path := Path(f"profile-{n}{suffix}")).exists()
    )


def _check(options: argparse.Namespace) -> None:
    """Before the program runs, which may take minutes."""
    if min(options.skip, options.launches - 1, options.top) < 0:
        raise ValueError("wanted --skip and --top of 0 or more, and --launches of 1 or more")
    for path in filter(None, (options.output, options.roofline)):
        if not path.parent.is_dir():
            raise ValueError(f"{path} cannot be written: there is no folder {path.parent}")
    try:
        re.compile(options.kernel or "")
    except re.error as error:
        raise ValueError(
            f"--kernel is {options.kernel!r}; wanted a regular expression ({error})"
        ) from None
    if options.timeline and (options.roofline or options.kernel or options.ncu_options):
        raise ValueError("--roofline, --kernel and --ncu-options are not for --timeline")
    if options.roofline and options.roofline.suffix not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--roofline is {options.roofline}; wanted a .png, .svg or .pdf")
    if options.roofline and importlib.util.find_spec("matplotlib") is None:
        raise UnavailableError("--roofline needs matplotlib. Run `pip install matplotlib`.")


def _show_counters(file: Path, options: argparse.Namespace) -> None:
    launches = ncu.read(file, options.kernel, options.top)
    first, rest = launches[: options.top], launches[options.top :]
    if options.json:
        print_json({"report": str(file), "kernels": [*map(report.launch_data, launches)]})
    else:
        print(
            *(f"{report.launch_text(launch)}\n" for launch in first),
            *map(report.launch_line, rest),
            sep="\n",
        )
    if options.roofline:
        points = [(report.short_name(k.name, 50), p) for k in first if (p := roofline.point_of(k))]
        if not points:
            raise ValueError(
                "there is no roofline to draw: no kernel did floating-point arithmetic, "
                "or the report was recorded without --roofline"
            )
        roofline.save_roofline(points, options.roofline)


# What damaged compression, damaged JSON and fields of the wrong kind raise.
_DAMAGE = (
    *(EOFError, OSError, zlib.error, RecursionError),
    *(ValueError, LookupError, TypeError, AttributeError, ArithmeticError),
)


def _read_trace(file: Path) -> list[Timeline]:
    try:
        data = (
            gzip.decompress(file.read_bytes())
            if file.suffix.lower() == ".gz"
            else file.read_bytes()
        )
        return read_timelines(json.loads(data, strict=False))
    except _DAMAGE as error:
        raise ValueError(f"{file} is not a whole trace of torch.profiler ({error})") from None


def _show_timelines(files: list[Path], options: argparse.Namespace) -> None:
    timelines = {file: _read_trace(file) for file in files}
    if options.json:
        traces = [
            {"trace": str(file), "gpus": [*map(report.timeline_data, timelines[file])]}
            for file in files
        ]
        print_json({"traces": traces})
        return
    for file in files:
        texts = [report.timeline_text(timeline, options.top) for timeline in timelines[file]]
        print(f"{file}, which Perfetto opens", *(texts or ["It has no work on a GPU."]), sep="\n\n")


def run(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise ValueError("profile what? Wanted such as `warpsmith profile -- python train.py`")
    _check(options)
    code, files = 0, [Path(command[0])]
    if command[0].lower().endswith((".ncu-rep", ".json", ".json.gz")):
        if len(command) > 1 or not files[0].is_file():
            raise ValueError(
                f"`{shlex.join(command)}` is not one existing file; options go before it"
            )
        options.timeline = files[0].suffix.lower() != ".ncu-rep"
    elif shutil.which(command[0]) is None:
        raise ValueError(
            f"`{command[0]}` is no program. For a script, write `python {command[0]}`."
        )
    elif options.timeline:
        code, files = tracing.record(command, _destination(options.output, ".json"))
    else:
        files = [_destination(options.output, ".ncu-rep")]
        code = ncu.record(
            command,
            files[0],
            kernel=options.kernel,
            skip=options.skip,
            launches=options.launches,
            roofline=options.roofline is not None,
            extra=shlex.split(options.ncu_options),
        )
        say(f"the report is kept as {files[0]}")
    if options.timeline:
        _show_timelines(files, options)
    else:
        _show_counters(files[0], options)
    if code:
        say(f"`{command[0]}` exited with {code}")
    return int(code != 0)
