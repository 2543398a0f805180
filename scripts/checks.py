"""The steps of scripts/test. Each runs in the top folder and returns whether it passed."""

import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from warpsmith._native import loader, sources, toolchain, tools
from warpsmith._native.errors import BuildError
from warpsmith._native.errors import UnavailableError as UnavailableError
from warpsmith._native.library import Library

# Python without the suffix, which the tools would pass over.
_COMMANDS = ["scripts/demo", "scripts/test"]


def _run(*command: object) -> bool:
    return subprocess.run([str(part) for part in command], check=False).returncode == 0


def _python(*arguments: object) -> bool:
    return _run(sys.executable, "-m", *arguments)


def _cpp_files(*suffixes: str) -> list[Path]:
    found = (path for top in ("csrc", "examples", "tests") for path in Path(top).rglob("*"))
    return sorted(path for path in found if path.suffix in suffixes)


def _library() -> Library:
    toolchain.find_cuda_compiler()
    library = loader.find_library()
    if library is None:
        raise UnavailableError("the kernels are not built")
    return library


def lint() -> bool:
    """ruff, clang-format and mypy"""
    return all(
        [
            _python("ruff", "check", ".", *_COMMANDS),
            _python("ruff", "format", "--check", ".", *_COMMANDS),
            _run(
                "clang-format",
                "--dry-run",
                "--Werror",
                *_cpp_files(".h", ".c", ".cpp", ".cuh", ".cu"),
            ),
            _python("mypy"),
            _python("mypy", "--scripts-are-modules", *_COMMANDS),
        ]
    )


def docs() -> bool:
    """the docs as a site, in build/site"""
    return _python("mkdocs", "build")


def build() -> bool:
    """compiling every kernel and the binding, unless built (4 minutes an architecture)"""
    try:
        loader.build()
    except BuildError as failure:
        print(failure)
        return False
    return True


def cpp() -> bool:
    """GoogleTest and the C++ example, against the installed library"""
    prefix = _library().prefix
    nvcc = toolchain.find_cuda_compiler().nvcc.path

    def build_and_test(project: str) -> bool:
        folder = Path("build", project)
        settings = [
            f"-Dwarpsmith_DIR={prefix}/lib/cmake/warpsmith",
            f"-DCUDAToolkit_ROOT={Path(nvcc).parent.parent}",
        ]
        return (
            _run("cmake", "-S", project, "-B", folder, "-GNinja", "--no-warn-unused-cli", *settings)
            and _run("cmake", "--build", folder, f"-j{tools.job_count()}")
            and _run("ctest", "--test-dir", folder, "--output-on-failure", "--no-tests=error")
        )

    return all([build_and_test("tests/cpp"), build_and_test("examples/cpp")])


def windows() -> bool:
    """compiling the host code for Windows, with MinGW"""
    names = ("x86_64-w64-mingw32-g++-posix", "x86_64-w64-mingw32-g++")
    compiler = next(filter(None, map(shutil.which, names)), None)
    if compiler is None:
        raise UnavailableError("MinGW was not found; on Debian it is g++-mingw-w64-x86-64-posix")
    folder = Path("build/windows")
    folder.mkdir(parents=True, exist_ok=True)
    flags = [
        *("-std=c++17", "-pedantic-errors", "-Icsrc", '-DWS_ARCHITECTURES=""'),
        "-DWS_HOPPER_KERNELS=1",
        *(f"-isystem{folder}" for folder in toolchain.find_cuda_compiler().toolkit.includes),
    ]

    def compile_file(file: Path) -> bool:
        inside = [] if file.parts[1] == "verify" else ["-DWS_BUILDING_LIBRARY"]
        return _run(
            compiler, *flags, *inside, "-c", file, "-o", folder / f"{'.'.join(file.parts)}.o"
        )

    files = sources.source_files(Path("csrc"), "core", "kernels", "verify")
    with ThreadPoolExecutor(tools.job_count()) as pool:
        return all(list(pool.map(compile_file, (x for x in files if x.suffix == ".cpp"))))


def tidy() -> bool:
    """clang-tidy on the host code"""
    prefix = _library().prefix
    pytorch = Path(torch.__file__).parent / "include"
    fetched = Path("build/tests/cpp/_deps/googletest-src/googletest/include")
    system = [
        prefix / "include",
        *toolchain.find_cuda_compiler().toolkit.includes,
        fetched,
        pytorch,
        pytorch / "torch/csrc/api/include",
        sysconfig.get_path("include"),
    ]
    flags = [
        "-Icsrc",
        *(f"-isystem{folder}" for folder in system),
        '-DWS_ARCHITECTURES=""',
        "-DWS_HOPPER_KERNELS=1",
        "-DTORCH_EXTENSION_NAME=binding",
        # At full depth the analyser spends minutes a file inside PyTorch's and GoogleTest's code.
        *("-Xclang", "-analyzer-config", "-Xclang", "mode=shallow"),
    ]
    # The binding as one file, to go through PyTorch's headers once. The analyser follows the
    # includes of a file only if it has this name.
    files = _cpp_files(".cpp")
    bindings = [file for file in files if file.parent.name == "bindings"]
    together = Path("build/UnifiedSource-binding.cpp")
    together.write_text(
        "".join(
            f'#include "bindings/{file.name}"  // NOLINT(bugprone-suspicious-include)\n'
            for file in bindings
        )
    )
    files = [together, *(file for file in files if file not in bindings)]

    def check(file: Path) -> bool:
        standard = "-std=c++20" if "binding" in str(file) else "-std=c++17"
        command = ["clang-tidy", "--quiet", str(file), "--", standard, *flags]
        finished = subprocess.run(command, capture_output=True, text=True, check=False)
        if finished.returncode != 0:
            print(finished.stdout, finished.stderr, flush=True)
        return finished.returncode == 0

    with ThreadPoolExecutor(tools.job_count()) as pool:
        return all(list(pool.map(check, files)))


def pytest() -> bool:
    """the Python tests, which also build and install the package"""
    # Workers that each spin a thread for every core take many times as long.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    return _python("pytest", "-q", f"-n{min(tools.job_count(), 8)}", "--dist=loadgroup")


STEPS: dict[str, Callable[[], bool]] = {
    step.__name__: step for step in (lint, docs, build, cpp, windows, tidy, pytest)
}
