"""Check every op and variant against its reference on this GPU."""

import argparse
import itertools
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import __version__
from .._backend import backend
from .._native import crossovers, sources
from .._native.status import status
from ..bench.report import Table
from ..errors import UnsupportedError
from ..specs import FAMILIES, SPECS, decoding
from ..specs.spec import Spec
from ..testing.harness import check_sample
from .output import print_json, print_table, with_progress

# From the root, or a drive, to the end of its phrase, since a path may hold spaces.
_PATH = re.compile(r"(?<![\w.<>])(?:[A-Za-z]:)?[/\\](?! )[^()'\"`,:;\n]*")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="OP", help="ops or families; all by default")
    parser.add_argument(
        "--require-native", action="store_true", help="fail where the kernels do not run"
    )
    parser.add_argument(
        "--report",
        type=Path,
        metavar="FILE",
        help="also write all that a bug report needs, as JSON",
    )


def _specs_named(names: list[str]) -> list[Spec]:
    known = {name: [spec] for name, spec in SPECS.items()}
    known |= {name: list(family.specs) for name, family in FAMILIES.items()}
    known["decoding"] = decoding.SPECS
    for name in names:
        if name not in known:
            raise ValueError(f"{name!r} is no op or family; wanted one of {', '.join(known)}")
    names = names or [*FAMILIES, "decoding"]
    return list({spec.name: spec for name in names for spec in known[name]}.values())


def _verify(spec: Spec, variant: str | None, device: str) -> dict[str, Any]:
    """A forced variant skips what it does not fit. The op's own choice must take everything."""
    checked, worst, failures = 0, 0.0, []
    layouts = ("contiguous",) if variant else spec.layouts
    typed = [(sample, dtype) for sample in spec.samples for dtype in spec.dtypes_of(sample)]
    for (sample, dtype), layout in itertools.product(typed, layouts):
        try:
            worst = max(
                worst, check_sample(spec, sample, dtype, device, layout=layout, variant=variant)
            )
        except (AssertionError, UnsupportedError) as failure:
            if variant and isinstance(failure, UnsupportedError):
                continue
            failures.append(str(failure))
        checked += 1
    name = variant or ("auto" if device == "cuda" else "fallback")
    return {
        "op": spec.name,
        "variant": name,
        "cases": checked,
        "tolerance_used": worst,
        "failures": failures,
    }


def _line(row: dict[str, Any]) -> list[str]:
    verdict = "FAILED" if row["failures"] else "ok" if row["cases"] else "not for this GPU"
    return [row["op"], row["variant"], str(row["cases"]), f"{row['tolerance_used']:.0%}", verdict]


def _without_paths(value: Any, private: Sequence[str]) -> Any:
    """`private` are whole paths, which may hold spaces."""
    if isinstance(value, dict):
        return {key: _without_paths(entry, private) for key, entry in value.items()}
    if isinstance(value, list):
        return [_without_paths(entry, private) for entry in value]
    if not isinstance(value, str):
        return value
    for path in private:
        value = value.replace(path, "/")
    return _PATH.sub("<path>", value)


def _write_report(path: Path, machine: dict[str, Any], rows: list[dict[str, Any]]) -> None:
    private = [str(Path.home()), str(sources.PACKAGE), *machine["overrides"].values()]
    private = sorted((x for x in private if Path(x).is_absolute()), key=len, reverse=True)
    report = {
        "warpsmith": __version__,
        "csrc_hash": sources.csrc_hash(),
        "status": machine,
        "crossovers": [entry._asdict() for entry in crossovers.stored()],
        "results": rows,
    }
    path.write_text(json.dumps(_without_paths(report, private), indent=1) + "\n")


def run(options: argparse.Namespace) -> int:
    specs = _specs_named(options.names)
    if options.report and (options.report.is_dir() or not options.report.parent.is_dir()):
        raise ValueError(f"--report is {options.report}; wanted a file in a folder that exists")
    report = status()
    native = report["native"]
    if not native:
        print(f"No kernel can be checked. {report['error']}", file=sys.stderr)
        if options.require_native:
            if options.report:
                _write_report(options.report, report, [])
            return 1
        print("Checking the fallback on the CPU instead.", file=sys.stderr)

    jobs = [
        (spec, variant)
        for spec in specs
        for variant in (None, *(spec.op.variants if native else ()))
    ]
    with backend("native" if native else "auto"):
        rows = [
            _verify(spec, variant, "cuda" if native else "cpu")
            for spec, variant in with_progress(jobs, lambda job: f"{job[0].name} {job[1] or ''}")
        ]
    if options.report:
        _write_report(options.report, report, rows)
    failures = [failure for row in rows for failure in row["failures"]]
    if options.json:
        print_json({"native": native, "passed": not failures, "rows": rows})
    else:
        header = ["Op", "Variant", "Cases", "Tolerance used", "Result"]
        print_table(Table("Forward and backward, against float64", header, [*map(_line, rows)]))
        passed = sum(row["cases"] for row in rows) - len(failures)
        print(*failures, f"{passed} passed, {len(failures)} failed", sep="\n")
    return int(bool(failures))
