"""Finds nvcc and a host compiler that it accepts, for the install, the JIT and the verifier."""

import os
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from . import msvc
from .errors import UnavailableError
from .host_limits import HostLimits, read_limits
from .tools import Tool, ask, first_working, search_path

OLDEST_CUDA = (12, 8)
WINDOWS = sys.platform == "win32"
# The variables that choose a compiler.
OVERRIDES = ("CUDACXX", "CUDA_HOME", "CUDA_PATH", "CUDAHOSTCXX", "CXX", "WARPSMITH_MSVC_VERSION")

_HOST_VERSION = r"(?:\) |version )(\d+\.\d+\.\d+)"


@dataclass(frozen=True)
class Toolkit:
    """Where an nvcc has its headers and libraries."""

    includes: tuple[Path, ...]
    libraries: tuple[Path, ...]

    @staticmethod
    def of(nvcc: Tool) -> "Toolkit":
        """By nvcc's own account, since it may be a wrapper, or laid out by conda or pip."""
        settings = ask(nvcc.path, "-v", "no_such_file").stderr
        top = re.search(r"^#\$ TOP=(.+)$", settings, re.M)
        root = Path(top[1].strip()) if top else Path(nvcc.path).resolve().parent.parent
        # pip's nvcc looks in lib64, and has its libraries in lib.
        libraries = [*re.findall(r'"(?:-L|/LIBPATH:)([^"]+)"', settings), root / "lib"]
        includes = [*re.findall(r'"(?:-I|-isystem" ")([^"]+)"', settings), root / "include"]

        def existing(folders: list[str | Path]) -> tuple[Path, ...]:
            return tuple({Path(name).resolve(): None for name in folders if os.path.isdir(name)})

        return Toolkit(existing(includes), existing(libraries))

    def library(self, pattern: str) -> Path | None:
        found = (path for folder in self.libraries for path in sorted(folder.glob(pattern)))
        return next(found, None)


@dataclass(frozen=True)
class CudaCompiler:
    nvcc: Tool
    host: Tool
    toolkit: Toolkit
    # What every command of this nvcc needs besides.
    flags: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)

    @property
    def command(self) -> list[str]:
        return [self.nvcc.path, "-ccbin", self.host.path, *self.flags]


def pip_folders(pattern: str) -> list[Path]:
    """Those that match within NVIDIA's pip packages."""
    roots = (Path(entry, "nvidia") for entry in sys.path)
    return [path for root in roots for path in sorted(root.glob(pattern), reverse=True)]


def find_nvcc() -> Tool | None:
    """CUDACXX if set; else under CUDA_HOME or CUDA_PATH, on PATH, from pip, in the usual place."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    program = "nvcc.exe" if WINDOWS else "nvcc"
    from_pip = [str(path) for path in pip_folders(f"*/bin/{program}")]
    if os.environ.get("CUDACXX"):
        names = [os.environ["CUDACXX"]]
    elif home:
        names = [str(Path(home, "bin", program)), "nvcc", *from_pip]
    else:
        names = ["nvcc", *from_pip, "/usr/local/cuda/bin/nvcc"]
    return first_working(names, r"release (\d+\.\d+)")


def find_host_compiler() -> Tool | None:
    """The compiler of plain C++."""
    if WINDOWS:
        return next((toolset.compiler for toolset in msvc.toolsets()), None)
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]
    # A launcher such as "ccache g++" names its compiler last.
    words = [word for word in names[0].split() if not word.startswith("-")]
    return first_working([*names, *words[-1:]], _HOST_VERSION)


def is_clang(compiler: Tool) -> bool:
    return "clang" in ask(compiler.path, "--version").stdout


def _numbered(family: str) -> list[str]:
    """Such as g++-13 and g++-12, newest first."""
    found = (Path(folder).glob(f"{family}-[0-9]*") for folder in search_path().split(os.pathsep))
    suffixes = {path.name.removeprefix(f"{family}-") for paths in found for path in paths}
    majors = sorted((int(suffix) for suffix in suffixes if suffix.isdigit()), reverse=True)
    return [f"{family}-{major}" for major in majors]


def _unix_hosts() -> Iterator[Tool | None]:
    if chosen := os.environ.get("CUDAHOSTCXX"):
        yield first_working([chosen])
        return
    yield find_host_compiler()
    for name in (*_numbered("g++"), "clang++", *_numbered("clang++")):
        yield first_working([name], _HOST_VERSION)


def _complaint_about(compiler: CudaCompiler) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.cu")
        source.write_text(
            "#include <cuda_bf16.h>\n#include <optional>\n__global__ void probe() {}\n"
        )
        flags = ["-std=c++17", "-arch=sm_75", "-c", "-o", f"{source}.o", str(source)]
        answer = ask(*compiler.command, *flags, env=compiler.environment)
    if answer.returncode == 0:
        return None
    output = answer.stderr + answer.stdout
    errors = [line for line in output.splitlines() if "error" in line.lower()]
    return f"with {compiler.host}: {(errors or [output])[0].strip()}"


def _with_unix_host(nvcc: Tool, toolkit: Toolkit, limits: HostLimits) -> CudaCompiler:
    complaints = []
    for host in filter(None, _unix_hosts()):
        newest = limits.clang if is_clang(host) else limits.gcc
        # nvcc reads these variables too, and they may lift its limit.
        added = os.environ.get("NVCC_PREPEND_FLAGS", "") + os.environ.get("NVCC_APPEND_FLAGS", "")
        if host.release[0] > newest and "-allow-unsupported-compiler" not in added:
            complaints.append(f"{host} is newer than {newest}, its limit")
            continue
        compiler = CudaCompiler(nvcc, host, toolkit)
        if (complaint := _complaint_about(compiler)) is None:
            return compiler
        complaints.append(complaint)
    detail = complaints[0] if complaints else "no C++ compiler was found"
    raise UnavailableError(
        f"nvcc {nvcc.version} has no host compiler that it accepts ({detail}). "
        "Install a g++ that it supports, or set CUDAHOSTCXX to one."
    )


def _with_msvc(nvcc: Tool, toolkit: Toolkit, limits: HostLimits) -> CudaCompiler:
    toolset = msvc.choose(limits)
    remedy = "Add a toolset that it supports in the Visual Studio Installer."
    # Otherwise nvcc runs vcvars again, and gets the default toolset.
    flags = ["--use-local-env"]
    if not toolset.suits(limits):
        flags.append("-allow-unsupported-compiler")
        warnings.warn(
            f"nvcc {nvcc.version} supports MSVC {limits.oldest_msvc} to {limits.newest_msvc}, and "
            f"is being made to use {toolset.msc_ver}, which may miscompile. {remedy}",
            RuntimeWarning,
            stacklevel=3,
        )
    compiler = CudaCompiler(nvcc, toolset.compiler, toolkit, tuple(flags), msvc.enter(toolset))
    if complaint := _complaint_about(compiler):
        raise UnavailableError(f"nvcc {nvcc.version} does not work {complaint}. {remedy}")
    return compiler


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
    toolkit = Toolkit.of(nvcc)
    return (_with_msvc if WINDOWS else _with_unix_host)(
        nvcc, toolkit, read_limits(toolkit.includes)
    )


def supported_capabilities(nvcc: Tool) -> set[str]:
    listed = re.findall(r"compute_(\d+)(\d)\b", ask(nvcc.path, "--list-gpu-arch").stdout)
    return {f"{major}.{minor}" for major, minor in listed}
