"""Compiles one kernel with NVRTC, which comes with PyTorch and needs no other tool."""

import contextlib
import json
import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from .._native import sources, store, toolchain
from .._native.errors import UnavailableError
from ._signature import TABLE_NAME, Parameter, read_signature
from ._source import CompileError, compile_error, line_directive

_SOURCE_FILE = "kernel.cu"
_NAME_FILE = "the kernel's name"
_END_FILE = "the end of the source"
# NVRTC lacks these, but has built in most of what kernels include them for.
_STANDARD_HEADERS = (
    *("stdint.h", "cstdint", "stddef.h", "cstddef", "limits.h", "climits", "float.h", "cfloat"),
    *("math.h", "cmath", "stdio.h", "cstdio", "stdlib.h", "cstdlib", "assert.h", "cassert"),
    *("cuda.h", "cuda_runtime.h", "device_launch_parameters.h"),
)
_STANDARD_NAMES = '#include "jit/standard_names.cuh"'
# Source that was written for NVRTC brings its own.
_OWN_INTEGERS = re.compile(r"typedef [\w ]+ u?int\d+_t *;|using u?int\d+_t *=")


@dataclass(frozen=True)
class Program:
    source: str
    name: str  # a C++ expression, such as scale<float, 4>
    options: tuple[str, ...] = ()
    includes: tuple[Path, ...] = ()
    file: Path | None = None  # that `source` was read from
    macros: str = ""  # not as options, which would reach into NVRTC's own headers and ours


@dataclass(frozen=True)
class Binary:
    program: Program
    image: bytes  # machine code or, for a GPU newer than NVRTC, PTX
    symbol: str
    parameters: tuple[Parameter, ...]
    log: str


@cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as failure:
        raise UnavailableError(
            f"NVRTC does not load ({failure}). It comes with PyTorch's CUDA builds for Linux; "
            "elsewhere, run `pip install cuda-bindings[all]`."
        ) from failure
    return nvrtc


@cache
def _toolkit_headers() -> tuple[Path, ...]:
    """Where cuda_fp16.h and CCCL are: in the packages that NVRTC came with, then in a toolkit."""
    major = _nvrtc().nvrtcVersion()[1]
    packages = [f"cu{major}"] if major >= 13 else ["cuda_runtime", "cuda_nvcc", "cuda_cccl"]
    folders = [folder for name in packages for folder in toolchain.pip_folders(f"{name}/include")]
    folders += [folder / "cccl" for folder in folders if (folder / "cccl").is_dir()]
    nvcc = toolchain.find_nvcc()
    if nvcc and nvcc.release[0] == major:
        folders += toolchain.Toolkit.of(nvcc).includes
    return tuple(folders)


def _target(capability: str) -> str:
    number = int(capability.replace(".", ""))
    supported = _nvrtc().nvrtcGetSupportedArchs()[1]
    if number in supported:
        return f"sm_{number}a" if number == 90 else f"sm_{number}"
    if number < min(supported):
        raise UnavailableError(
            f"This NVRTC does not compile for compute capability {capability}. "
            "Install a PyTorch built for an older CUDA."
        )
    return f"compute_{max(older for older in supported if older < number)}"


def _fetch(handle: object, what: str) -> bytes:
    nvrtc = _nvrtc()
    buffer = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(handle)[1])
    getattr(nvrtc, f"nvrtcGet{what}")(handle, buffer)
    return bytes(buffer)


def _failure(program: Program, log: str, shown_as: Path) -> CompileError:
    label = str(program.file or "source")
    own = {str(shown_as): (label, program.source)}
    # After an error in the source, those in what follows it only repeat that.
    before = re.split(rf"^(?:{_END_FILE}|{_NAME_FILE}|__nv_name_map)\(", log, flags=re.M)[0]
    error = compile_error(program.name, before if re.search(r"error\b.*:", before) else log, own)
    error.log = log
    first = str(error).split("\n")[1]
    if first.startswith(_END_FILE):
        unclosed = f"{label} ends inside a declaration. Is a `}}` or a `;` missing?"
        return CompileError(f"{program.name} does not compile:\n{unclosed}", log)
    if first.startswith((_NAME_FILE, "__nv_name_map")):
        return CompileError(
            f"`{program.name}` does not name one kernel: {first.partition(': ')[2]}. "
            "Wanted a __global__ function, with its namespace and template arguments, "
            "such as scale<float>.",
            log,
        )
    if "cannot open source file" in first:
        hint = (
            "NVRTC has no C++ library and no PyTorch: use jit.load_inline for those. "
            "Give your own headers' folders as `include_paths`."
        )
        return CompileError(f"{error}\n{hint}", log)
    return error


@contextlib.contextmanager
def _compiling(
    program: Program, target: str, shown_as: Path, *extra: str
) -> Iterator[tuple[Any, Any]]:
    """Runs NVRTC, and gives its handle and its result."""
    nvrtc = _nvrtc()
    text = "\n".join(
        [
            # First, so that the user's macros cannot reach into them.
            '#include "jit/signature.cuh"',
            "" if _OWN_INTEGERS.search(program.source) else _STANDARD_NAMES,
            program.macros,
            line_directive(shown_as),
            program.source,
            "",
            line_directive(_END_FILE),
            "namespace warpsmith {}",  # an error inside an unclosed function
            line_directive(_NAME_FILE),
            f"constexpr auto {TABLE_NAME}_value = warpsmith::signature::table_for("
            f"warpsmith::signature::Tag<decltype(&{program.name})>{{}});",
            f"__device__ auto {TABLE_NAME} = {TABLE_NAME}_value;",
        ]
    )
    own_folders = [
        *([program.file.parent] if program.file else []),
        *program.includes,
        sources.CSRC,
    ]
    options = [f"-arch={target}", "--device-as-default-execution-space", *program.options]
    options.append("-diag-suppress=47")  # CCCL defines some of the standard macros again
    options += [] if "-G" in options else ["-lineinfo"]
    options += [] if any("-std" in option for option in options) else ["-std=c++17"]
    options += [f"-I{folder}" for folder in (*own_folders, *_toolkit_headers())]
    options += extra

    names = [name.encode() for name in _STANDARD_HEADERS]
    source = text.encode(errors="surrogateescape")
    handle = nvrtc.nvrtcCreateProgram(
        source, _SOURCE_FILE.encode(), len(names), [b""] * len(names), names
    )[1]
    try:
        nvrtc.nvrtcAddNameExpression(handle, f"&{program.name}".encode())
        (result,) = nvrtc.nvrtcCompileProgram(handle, len(options), [*map(os.fsencode, options)])
        yield handle, result
    finally:
        nvrtc.nvrtcDestroyProgram(handle)


def _headers_read(program: Program, target: str) -> list[Path] | None:
    """As NVRTC's own preprocessor finds them now, in some 30 ms. None if it does not tell."""
    with tempfile.TemporaryDirectory() as folder:
        listing = Path(folder, "listing")
        asking = "-Xcudafe=--dependencies", f"-Xcudafe=--output={listing}"
        with _compiling(program, target, Path(_SOURCE_FILE), *asking):
            rules = os.fsdecode(listing.read_bytes()).splitlines() if listing.exists() else []
    files = (Path(rule.partition(": ")[2]).absolute() for rule in rules[1:])
    return [file for file in files if file.is_file()] or None


def _build(program: Program, target: str, staged: Path, final: Path) -> None:
    nvrtc = _nvrtc()
    shown_as = program.file or final / _SOURCE_FILE
    with _compiling(program, target, shown_as) as (handle, result):
        log = _fetch(handle, "ProgramLog").decode(errors="replace").rstrip("\0")
        if result != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise _failure(program, log or result.name, shown_as)
        symbol = nvrtc.nvrtcGetLoweredName(handle, f"&{program.name}".encode())[1].decode()
        ptx = _fetch(handle, "PTX")
        image = _fetch(handle, "CUBIN") if target.startswith("sm_") else ptx

    table = re.search(rb".*%s\[.*" % TABLE_NAME.encode(), ptx)
    assert table is not None
    facts = {"symbol": symbol, "table": table[0].decode(), "log": log}
    (staged / "facts.json").write_text(json.dumps(facts))
    (staged / "image").write_bytes(image)
    (staged / _SOURCE_FILE).write_text(program.source, "utf-8", errors="surrogateescape")


def _load(program: Program, entry: Path) -> Binary:
    facts = json.loads((entry / "facts.json").read_text())
    parameters = read_signature(facts["table"], program.source, program.name)
    image = (entry / "image").read_bytes()
    return Binary(program, image, facts["symbol"], parameters, facts["log"])


def compile_for(program: Program, capability: str) -> Binary:
    """From the cache if it is there. `capability` is such as "9.0"."""
    target = _target(capability)
    version = _nvrtc().nvrtcVersion()[1:]
    headers = _headers_read(program, target)

    def build(staged: Path, final: Path) -> list[Path]:
        _build(program, target, staged, final)
        return headers or []

    # What cannot be checked is never used twice.
    read = headers or uuid.uuid4()
    key = sources.digest(program, target, version, read, store.hash_of(Path(__file__)))
    return store.obtain(key, build, lambda entry: _load(program, entry), program.name)
