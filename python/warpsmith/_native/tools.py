"""Finds programs, asks for their versions, and runs them as steps of a build."""

import os
import re
import shutil
import subprocess
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .errors import BuildError

_BYTES_PER_JOB = 2 << 30


@dataclass(frozen=True)
class Tool:
    path: str
    version: str

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(int(part) for part in self.version.split("."))

    def __str__(self) -> str:
        return f"{self.version} ({self.path})"


def search_path() -> str:
    """PATH, and this environment's scripts, where pip puts tools whether or not it is activated."""
    return os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])


def ask(*command: str, env: Mapping[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    """A program that cannot start, or hangs, has failed like any other."""
    try:
        return subprocess.run(
            command,
            env={**os.environ, **(env or {})},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=120,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def first_working(names: Sequence[str], pattern: str = r"(\d+\.\d+(?:\.\d+)?)") -> Tool | None:
    for name in names:
        for folder in search_path().split(os.pathsep):
            path = shutil.which(name, path=folder)
            if path and (match := re.search(pattern, ask(path, "--version").stdout)):
                return Tool(path, match[1])
    return None


def find_ninja() -> Tool | None:
    return first_working(["ninja", "ninja-build"])


def find_cmake() -> Tool | None:
    cmake = first_working(["cmake"])
    if cmake is None or cmake.release < (3, 24):
        cmake = first_working([str(Path(sysconfig.get_path("scripts"), "cmake"))])
    return cmake


def _free_bytes() -> int | None:
    limits = []
    try:
        match = re.search(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text())
        limits += [int(match[1]) * 1024] if match else []
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        pass  # not Linux, or not in a container with a limit
    return min(limits, default=None)


def job_count() -> int:
    """As many compilers as cores, free memory and MAX_JOBS all allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    bounds = [cores or 1]
    if (free := _free_bytes()) is not None:
        bounds.append(free // _BYTES_PER_JOB)
    if os.environ.get("MAX_JOBS", "").isdigit():
        bounds.append(int(os.environ["MAX_JOBS"]))
    return max(1, min(bounds))


def run_tool(
    command: Sequence[str | Path], cwd: Path, env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Both of its output streams are in `stdout`."""
    return subprocess.run(
        [str(part) for part in command],
        cwd=cwd,
        env={**os.environ, "PATH": search_path(), **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )


def run_build_step(
    what: str, command: Sequence[str | Path], cwd: Path, env: Mapping[str, str] | None = None
) -> str:
    """Returns the command's output, or raises BuildError with the lines that matter."""
    finished = run_tool(command, cwd, env)
    if finished.returncode != 0:
        lines = finished.stdout.splitlines()
        errors = [line for line in lines if re.search(r"\berror\b[: ]", line) and len(line) < 500]
        raise BuildError("\n".join([f"{what} failed:", *errors[:10], "...", *lines[-15:]]))
    return finished.stdout
