"""Compiles and loads csrc/cpu, which takes a second and a C++ compiler."""

import ctypes
import functools
import platform
import sys
import warnings
from pathlib import Path

from . import sources, store, toolchain, tools
from .errors import BuildError, UnavailableError

_SOURCE = sources.CSRC / "cpu" / "quantized.cpp"
_FILE = "cpu.so"


class Weight(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("codes", "groups")),
        *((name, ctypes.c_int64) for name in ("rows", "row_bytes", "row_groups", "bits", "size")),
        ("is_fp8", ctypes.c_int64),
    )


def _build(flags: list[str], staged: Path) -> list[Path]:
    if (compiler := toolchain.find_host_compiler()) is None:
        raise UnavailableError("No C++ compiler was found. Install g++, or set CXX.")
    tools.run_build_step("Compiling", [compiler.path, *flags, _SOURCE, "-o", _FILE], staged)
    return [_SOURCE]


@functools.cache
def library(capability: str) -> ctypes.CDLL | None:
    """`capability` is PyTorch's name for this CPU's vector instructions."""
    if sys.platform != "linux":  # elsewhere a second OpenMP runtime may end the process
        return None
    flags = ["-std=c++17", "-O3", "-shared", "-fPIC", "-fopenmp"]
    flags += ["-mavx2", "-mfma"] if capability.startswith("AVX") else []
    try:
        loaded = store.obtain(
            sources.digest(_SOURCE, flags, platform.machine(), platform.libc_ver()),
            lambda staged, _: _build(flags, staged),
            lambda entry: ctypes.CDLL(str(entry / _FILE)),
            "the CPU's code for quantised weights",
        )
    except (BuildError, OSError, UnavailableError) as failure:
        slower = "warpsmith: on this CPU, quantised layers are slow on a few rows of input."
        warnings.warn(f"{slower} {failure}", RuntimeWarning, stacklevel=1)
        return None
    weight, size, address = ctypes.POINTER(Weight), ctypes.c_int64, ctypes.c_void_p
    loaded.warpsmith_unpack.argtypes = weight, size, address, ctypes.c_int
    loaded.warpsmith_multiply.argtypes = weight, size, address, size, address, ctypes.c_int
    return loaded
