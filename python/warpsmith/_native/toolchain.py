"""Finds nvcc, a host compiler that it accepts, CMake and Ninja, and runs them."""

import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .errors import BuildError, UnavailableError

OLDEST_CUDA = (12, 8)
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


@dataclass(frozen=True)
class CudaCompiler:
    nvcc: Tool
    host: Tool


def search_path() -> str:
    """PATH, and this environment's scripts, where pip puts tools whether or not it is activated."""
    return os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])


def _ask(*command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=120, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def _first_working(names: Sequence[str], pattern: str = r"(\d+\.\d+(?:\.\d+)?)") -> Tool | None:
    for name in names:
        for folder in search_path().split(os.pathsep):
            path = shutil.which(name, path=folder)
            if path and (match := re.search(pattern, _ask(path, "--version").stdout)):
                return Tool(path, match[1])
    return None


def find_nvcc() -> Tool | None:
    """CUDACXX if set; else under CUDA_HOME or CUDA_PATH, on PATH, or in the usual place."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if os.environ.get("CUDACXX"):
        names = [os.environ["CUDACXX"]]
    elif home:
        names = [str(Path(home, "bin", "nvcc")), "nvcc"]
    else:
        names = ["nvcc", "/usr/local/cuda/bin/nvcc"]
    return _first_working(names, r"release (\d+\.\d+)")


def find_host_compiler() -> Tool | None:
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]
    # A launcher such as "ccache g++" names its compiler last.
    words = [word for word in names[0].split() if not word.startswith("-")]
    return _first_working([*names, *words[-1:]], r"(?:\) |version )(\d+\.\d+\.\d+)")


def find_ninja() -> Tool | None:
    return _first_working(["ninja", "ninja-build"])


def find_cmake() -> Tool | None:
    cmake = _first_working(["cmake"])
    if cmake is None or cmake.release < (3, 24):
        cmake = _first_working([str(Path(sysconfig.get_path("scripts"), "cmake"))])
    return cmake


def find_cuda_compiler() -> CudaCompiler:
    """A pair that has just compiled a kernel, or UnavailableError."""
    nvcc = find_nvcc()
    wanted = "Install the CUDA toolkit, {}.{} or later, or set CUDA_HOME to it.".format(
        *OLDEST_CUDA
    )
    if nvcc is None:
        raise UnavailableError(f"nvcc was not found. {wanted}")
    if nvcc.release < OLDEST_CUDA:
        raise UnavailableError(f"nvcc {nvcc} is too old. {wanted}")

    if os.environ.get("CUDAHOSTCXX"):
        hosts = [_first_working([os.environ["CUDAHOSTCXX"]])]
    else:
        older = (_first_working([f"g++-{major}"]) for major in range(14, 10, -1))
        hosts = [find_host_compiler(), *older]
    complaints = []
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.cu")
        source.write_text(
            "#include <cuda_bf16.h>\n#include <optional>\n__global__ void probe() {}\n"
        )
        for host in filter(None, hosts):
            flags = ["-std=c++17", "-arch=sm_75", "-ccbin", host.path, "-c", "-o", f"{source}.o"]
            answer = _ask(nvcc.path, *flags, str(source))
            if answer.returncode == 0:
                return CudaCompiler(nvcc, host)
            errors = [line for line in answer.stderr.splitlines() if "error" in line.lower()]
            complaints.append(f"with {host}: {(errors or [answer.stderr])[0].strip()}")
    detail = complaints[0] if complaints else "no C++ compiler was found"
    raise UnavailableError(
        f"nvcc {nvcc.version} has no host compiler that it accepts ({detail}). "
        "Install a g++ that it supports, or set CUDAHOSTCXX to one."
    )


def supported_capabilities(nvcc: Tool) -> set[str]:
    listed = re.findall(r"compute_(\d+)(\d)\b", _ask(nvcc.path, "--list-gpu-arch").stdout)
    return {f"{major}.{minor}" for major, minor in listed}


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


def run_build_step(
    what: str, command: Sequence[str | Path], cwd: Path, env: Mapping[str, str] | None = None
) -> str:
    """Returns the command's output, or raises BuildError with the lines that matter."""
    finished = subprocess.run(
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
    if finished.returncode != 0:
        lines = finished.stdout.splitlines()
        errors = [line for line in lines if re.search(r"\berror\b[: ]", line) and len(line) < 500]
        raise BuildError("\n".join([f"{what} failed:", *errors[:10], "...", *lines[-15:]]))
    return finished.stdout
