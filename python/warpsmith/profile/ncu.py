"""Runs Nsight Compute, on a program or on a report."""

import contextlib
import glob
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .._native import toolchain, tools
from .._native.errors import UnavailableError
from .counters import SYSTEM_MEMORY_SECTORS, Launch, read_hot_line, read_launches

SECTIONS = (
    "SpeedOfLight",
    "LaunchStats",
    "Occupancy",
    "MemoryWorkloadAnalysis",
    "ComputeWorkloadAnalysis",
    "WarpStateStats",
    "SourceCounters",
)
ROOFLINE_SECTIONS = ("SpeedOfLight_RooflineChart", "SpeedOfLight_HierarchicalTensorRooflineChart")
METRICS = (
    *(f"l1tex__t_requests_pipe_lsu_mem_global_op_{op}.sum" for op in ("ld", "st", "red", "atom")),
    *(f"l1tex__t_requests_pipe_lsu_mem_local_op_{op}.sum" for op in ("ld", "st")),
    "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_atom.sum",
    "smsp__inst_executed_op_shared_atom.sum",
    *SYSTEM_MEMORY_SECTORS,
)
_USUAL_PLACES = (
    "/usr/local/cuda/bin/ncu",
    "/opt/nvidia/nsight-compute/*/ncu",
    "C:/Program Files/NVIDIA Corporation/Nsight Compute */ncu.bat",
)
# What ncu prints, and its cause and remedy.
_REMEDIES = {
    "ERR_NVGPUCTRPERM": (
        "The driver lets only administrators read the GPU's counters. Run as root (in a container, "
        "add --cap-add=SYS_ADMIN), or put `options nvidia NVreg_RestrictProfilingToAdminUsers=0` "
        "in a file in /etc/modprobe.d and reboot."
    ),
    "failed to connect to the CUDA driver": "There is no NVIDIA driver here. Check `nvidia-smi`.",
    "driver resource was unavailable": (
        "Another tool holds the GPU's counters. Stop the other profiler, or pause DCGM with "
        "`dcgmi profile --pause`."
    ),
    "Failed to initialize the profiler": (
        "The counters cannot be reached. Some sandboxes and virtual GPUs hide them; elsewhere, "
        "install an Nsight Compute that matches the driver."
    ),
}
_WITHOUT_COUNTERS = "`warpsmith profile --timeline` needs neither ncu nor counters."


def find_ncu() -> str:
    """WARPSMITH_NCU if set; else on PATH, beside nvcc, or in the usual places."""
    if chosen := os.environ.get("WARPSMITH_NCU"):
        names = [chosen]
    else:
        nvcc = toolchain.find_nvcc()
        usual = (path for place in _USUAL_PLACES for path in sorted(glob.glob(place), reverse=True))
        names = ["ncu", *([str(Path(nvcc.path).with_name("ncu"))] if nvcc else []), *usual]
    # By its name for itself, since npm has an `ncu` too.
    ncu = tools.first_working(names, r"Nsight Compute[\s\S]*Version (\d+\.\d+)")
    if ncu is None:
        raise UnavailableError(
            "Nsight Compute (ncu) was not found. Install it from NVIDIA, or as conda-forge's "
            f"nsight-compute, or set WARPSMITH_NCU to it. {_WITHOUT_COUNTERS}"
        )
    return ncu.path


def _complaint(log: str) -> str:
    errors = re.findall(r"^==(?:ERROR|WARNING)== (.*)", log, re.M)
    return " ".join(errors[:3]) or log.strip()[-500:]


def _run(command: Sequence[str]) -> tuple[int, str]:
    """Passes all output on to standard error, and returns that which is ncu's own."""
    own = []
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        for line in process.stdout or ():
            print(line, end="", file=sys.stderr)
            own += [line] if line.startswith("==") else []
    return process.returncode, "".join(own)


def record(
    command: Sequence[str],
    report: Path,
    *,
    kernel: str | None,
    skip: int,
    launches: int,
    roofline: bool,
    extra: Sequence[str],
) -> int:
    """Writes `report`, and returns the program's exit code. Its output goes to standard error."""
    sections = SECTIONS + ROOFLINE_SECTIONS * roofline
    with tempfile.TemporaryDirectory(dir=report.parent) as folder:
        log, staged = Path(folder, "log"), Path(folder, "report.ncu-rep")
        options = {
            # ncu would otherwise lock the clocks, for every other user of the GPU too.
            "--clock-control": "none",
            "--target-processes": "all",
            "--import-source": "yes",
            "--filter-mode": "per-launch-config",
            "--launch-skip": skip,
            "--launch-count": launches,
            "--kernel-name-base": "demangled",
            "--kernel-name": kernel and f"regex:{kernel}",
            "--metrics": ",".join(METRICS),
            # ncu expands % in these two.
            "--log-file": str(log).replace("%", "%%"),
            "--export": str(staged).replace("%", "%%"),
        }
        overridden = {word.partition("=")[0] for word in extra}
        words = [
            f"{name}={value}" for name, value in options.items() if value and name not in overridden
        ]
        words += [f"--section={section}" for section in sections]
        code, printed = _run([find_ncu(), *words, *extra, *command])
        printed += log.read_text(errors="replace") if log.exists() else ""
        for sign, remedy in _REMEDIES.items():
            if sign in printed:
                raise UnavailableError(
                    f"{remedy} {_WITHOUT_COUNTERS} ncu said: {_complaint(printed)}"
                )
        if not staged.exists():
            cause = f"it exited with {code}" if code else "it launched none that matched"
            raise UnavailableError(
                f"No kernel of `{command[0]}` was profiled: {cause}. {_complaint(printed)}".strip()
            )
        staged.replace(report)
    return code


def export(ncu: str, report: Path, *options: str) -> str:
    answer = tools.ask(
        ncu,
        "--import",
        str(report),
        "--csv",
        "--print-units=base",
        *options,
        env={"LC_ALL": "C"},
    )
    if answer.returncode != 0:
        raise ValueError(f"ncu cannot read {report}: {_complaint(answer.stdout + answer.stderr)}")
    return answer.stdout


def raw_page(ncu: str, report: Path) -> str:
    # Newer versions drop a namespace that all kernels share, which --kernel may have named.
    renames = "--rename-kernels" in tools.ask(ncu, "--help").stdout
    return export(ncu, report, "--page=raw", *["--rename-kernels=no"] * renames)


def source_page(ncu: str, report: Path, launch: Launch) -> str:
    options = ("--page=source", "--print-source=cuda,sass")
    return export(ncu, report, *options, f"--launch-skip={launch.place}", "--launch-count=1")


def read(report: Path, kernel: str | None, most_lines: int) -> list[Launch]:
    """The launches, slowest first, the first `most_lines` of them with their hottest lines."""
    ncu = find_ncu()
    launches = [k for k in read_launches(raw_page(ncu, report)) if re.search(kernel or "", k.name)]
    if not launches:
        raise ValueError(
            f"{report} has no timed kernel" + (f" that matches {kernel!r}" if kernel else "")
        )
    launches.sort(key=lambda launch: -launch.microseconds)

    def add_hot_line(launch: Launch) -> None:
        # Code that was built without -lineinfo has no source page.
        with contextlib.suppress(ValueError):
            launch.hot_line = read_hot_line(source_page(ncu, report, launch))

    with ThreadPoolExecutor(tools.job_count()) as pool:
        list(pool.map(add_hot_line, launches[:most_lines]))
    return launches
