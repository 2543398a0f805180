"""Builds the binding between PyTorch and the kernel library. It needs no CUDA toolkit."""

import os
import platform
import sys
import sysconfig
from pathlib import Path

import torch

from . import sources, toolchain, tools
from .errors import UnavailableError
from .library import Library

MODULE_NAME = "_warpsmith_binding"
FILE_NAME = f"{MODULE_NAME}.so"


def stamp() -> str:
    """Names everything that a built binding depends on. It holds no path and no time.

    The binding uses nothing of CUDA's, so it serves a release's builds for every CUDA version.
    """
    return "binding-" + sources.digest(
        str(torch.__version__).partition("+")[0],
        torch.version.git_version,
        torch._C._GLIBCXX_USE_CXX11_ABI,
        sysconfig.get_config_var("SOABI"),
        platform.machine(),
        sources.binding_hash(),
    )


def require_tools() -> tools.Tool:
    """The compiler to use, or UnavailableError."""
    needs = f"The binding must be built for PyTorch {torch.__version__}, but"
    compiler = toolchain.find_host_compiler()
    if compiler is None:
        raise UnavailableError(f"{needs} no C++ compiler was found. Install g++, or set CXX.")
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        raise UnavailableError(f"{needs} Python.h is missing. Install python3-dev.")
    return compiler


def build(library: Library, work: Path, destination: Path) -> None:
    """In a process of its own, which leaves this one's environment and imports alone."""
    compiler = require_tools()
    work.mkdir(parents=True, exist_ok=True)
    destination.mkdir(parents=True, exist_ok=True)
    script = Path(__file__).with_name("binding_setup.py")
    tools.run_build_step(
        "Compiling the binding",
        [sys.executable, script, MODULE_NAME, sources.CSRC, library.file.parent.resolve()],
        cwd=work,
        env={
            "MAX_JOBS": str(tools.job_count()),
            "CXX": os.environ.get("CXX") or compiler.path,
            # The same PyTorch as here, however this process came to find it.
            "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        },
    )
    (destination / FILE_NAME).write_bytes((work / FILE_NAME).read_bytes())
