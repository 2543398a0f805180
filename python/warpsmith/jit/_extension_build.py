"""Compiles and links a PyTorch extension.

It runs the compilers itself. PyTorch's `load` needs Ninja, cannot link from a path with spaces,
finds its own nvcc, and leaves its lock behind when killed.
"""

import contextlib
import os
import re
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from .._native import architectures, cache, msvc, sources, toolchain, tools
from .._native.errors import UnavailableError
from .._native.host_limits import HostLimits
from ._light_headers import lightened
from ._source import CompileError, compile_error, line_directive, read_source

_TORCH = Path(torch.__file__).parent
# As PyTorch's extensions have them: at::Half has these operators itself.
_NVCC_FLAGS = (
    "-D__CUDA_NO_HALF_OPERATORS__",
    "-D__CUDA_NO_HALF_CONVERSIONS__",
    "-D__CUDA_NO_BFLOAT16_CONVERSIONS__",
    "-D__CUDA_NO_HALF2_OPERATORS__",
    "--expt-relaxed-constexpr",
)


class Text(NamedTuple):
    """One string of inline source. `label` is what messages call it."""

    label: str
    text: str


class Unit(NamedTuple):
    """What one compiler run reads: a file of the user's, or inline strings."""

    is_cuda: bool
    content: Path | tuple[Text, ...]


@dataclass(frozen=True)
class Extension:
    """Everything of the caller's that the build depends on, but the contents of files."""

    name: str
    units: tuple[Unit, ...]
    cflags: tuple[str, ...]
    cuda_cflags: tuple[str, ...]
    ldflags: tuple[str, ...]
    includes: tuple[Path, ...]
    with_cuda: bool
    is_python_module: bool
    debug: bool


def _standard() -> str:
    """The C++ that this PyTorch's headers insist on."""
    guard = re.search(r"__cplusplus < 20(\d\d)", read_source(_TORCH / "include/ATen/ATen.h"))
    return f"c++{guard[1] if guard else 20}"


def gencode_flags(targets: Sequence[str]) -> list[str]:
    flags = []
    for target in targets:
        number = target.removesuffix("+PTX").replace(".", "")
        flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
        if target.endswith("+PTX"):  # that of 9.0a would run on nothing later
            flags.append("-gencode=arch=compute_{0},code=compute_{0}".format(number.rstrip("a")))
    return flags


class Commands:
    """The command lines of one extension's build."""

    def __init__(self, extension: Extension) -> None:
        self.extension = extension
        self.cuda = toolchain.find_cuda_compiler() if extension.with_cuda else None
        if extension.with_cuda and torch.version.cuda is None:
            raise UnavailableError(
                f"PyTorch {torch.__version__} was built without CUDA. Install a CUDA build of it."
            )
        python = Path(sysconfig.get_path("include"))
        if not (python / "Python.h").is_file():
            raise UnavailableError("Python.h is missing. Install python3-dev.")
        self.host, self.environment = self._find_host()
        self.system_includes = [
            _TORCH / "include",
            _TORCH / "include/torch/csrc/api/include",
            python,
        ]
        if self.cuda:
            self.system_includes += self.cuda.toolkit.includes
            # PyTorch's headers include cuBLAS's, which a small toolkit lacks.
            self.system_includes += toolchain.pip_folders("*/include")

    def _find_host(self) -> tuple[str, dict[str, str]]:
        if self.cuda:
            return self.cuda.host.path, dict(self.cuda.environment)
        if toolchain.WINDOWS:
            toolset = msvc.choose(HostLimits())
            return toolset.compiler.path, msvc.enter(toolset)
        compiler = toolchain.find_host_compiler()
        if compiler is None:
            raise UnavailableError("No C++ compiler was found. Install g++, or set CXX.")
        return compiler.path, {}

    def _preprocessor_flags(self) -> list[str]:
        system = "-I" if toolchain.WINDOWS else "-isystem"
        return [
            f"-DTORCH_EXTENSION_NAME={self.extension.name}",
            "-DTORCH_API_INCLUDE_EXTENSION_H",
            *(f"-I{folder}" for folder in (*self.extension.includes, sources.CSRC)),
            *(word for folder in self.system_includes for word in (system, str(folder))),
        ]

    def _host_flags(self) -> list[str]:
        debug = self.extension.debug
        if toolchain.WINDOWS:
            return ["/MD", "/EHsc", "/utf-8", "/bigobj", *(["/Z7"] if debug else [])]
        # Else an edited module would share its inline functions' statics with the one before.
        hidden = ["-fvisibility=hidden"] if self.extension.is_python_module else []
        return ["-fPIC", *hidden, *(["-g"] if debug else [])]

    def compile(self, source: Path, is_cuda: bool, output: Path) -> list[str]:
        """Writes the files that it read to `output` plus ".d"."""
        read = f"{output}.d"
        if not is_cuda:
            flags = [*self._host_flags(), *self._preprocessor_flags()]
            if toolchain.WINDOWS:
                flags += [
                    f"/std:{_standard()}",
                    "/nologo",
                    "/sourceDependencies",
                    read,
                    f"/Fo{output}",
                ]
            else:
                flags += [f"-std={_standard()}", "-MD", "-MF", read, "-o", str(output)]
            return [self.host, *flags, *self.extension.cflags, "-c", str(source)]

        assert self.cuda is not None
        given = " ".join(self.extension.cuda_cflags)
        flags = [*_NVCC_FLAGS, "-G" if self.extension.debug else "-lineinfo"]
        flags += [f"-Xcompiler={flag}" for flag in self._host_flags()]
        if not re.search(r"(^| )--?std\b", given):
            flags.append(f"-std={_standard()}")
        if not re.search(r"(^| )--?(arch|gencode|gpu-architecture|generate-code)\b", given):
            supported = toolchain.supported_capabilities(self.cuda.nvcc)
            flags += gencode_flags(architectures.choose(supported))
        flags += [*self._preprocessor_flags(), *self.extension.cuda_cflags, "-MD", "-MF", read]
        return [*self.cuda.command, *flags, "-c", str(source), "-o", str(output)]

    def link(self, objects: Sequence[Path], output: Path) -> list[str]:
        names = ["c10", "torch_cpu", "torch", "torch_python"]
        names += ["c10_cuda", "torch_cuda"] if self.cuda else []
        folders = [_TORCH / "lib", *(self.cuda.toolkit.libraries if self.cuda else ())]
        if toolchain.WINDOWS:
            folders.append(Path(sys.base_exec_prefix, "libs"))
            flags = [f"{name}.lib" for name in names + ["cudart"] * bool(self.cuda)]
            flags += ["/link", *(f"/LIBPATH:{folder}" for folder in folders)]
            return [
                self.host,
                "/nologo",
                "/LD",
                f"/Fe{output}",
                *map(str, objects),
                *flags,
                *self.extension.ldflags,
            ]
        flags = [*(f"-L{folder}" for folder in folders), *(f"-l{name}" for name in names)]
        # By its file, since pip's toolkit has no libcudart.so.
        if self.cuda and (runtime := self.cuda.toolkit.library("libcudart.so*")):
            flags += [str(runtime), "-Xlinker", f"-rpath={runtime.parent}"]
        return [
            self.host,
            "-shared",
            "-Wl,-t",  # lists the files that it reads
            "-o",
            str(output),
            *map(str, objects),
            *self.extension.ldflags,
            *flags,
        ]


def files_read(listing: Path) -> list[Path]:
    """From a rule for Make or, from MSVC, JSON."""
    text = os.fsdecode(listing.read_bytes())
    if text.lstrip().startswith("{"):
        names = [name.replace("\\\\", "\\") for name in re.findall(r'"([^"]*)"', text)]
    else:
        words = re.split(r"(?<!\\)\s+", text.replace("\\\n", " "))
        names = [re.sub(r"\\([ #])", r"\1", word).replace("$$", "$") for word in words]
    return [Path(name) for name in names if os.path.isfile(name)]


def files_linked(trace: str, flags: Sequence[str]) -> list[Path]:
    """Those whose code is copied in. Linkers write `lib.a`, `lib.a(x.o)` or `(lib.a)x.o`."""
    names = [re.sub(r"^\((.*)\).*|\([^/]*\)$", r"\1", line) for line in trace.splitlines()]
    files = (Path(name) for name in (*names, *flags) if os.path.isfile(name))
    return [file for file in files if ".so" not in file.suffixes]


def _namesakes(extension: Extension, read: Collection[Path]) -> set[Path]:
    """Where a new file could be found ahead of one of the user's that was read."""
    flags = (*extension.cflags, *extension.cuda_cflags, *extension.ldflags)
    words = "\0".join(word for flag in flags for word in re.split("[,=]", flag))
    # A folder that does not exist yet may appear with a header in it.
    named = re.findall(r"(?:^|\0)-(?:[IL]|isystem|iquote)\0?([^\0]+)", words)
    folders = {*extension.includes, *map(Path, named)}
    folders |= {unit.content.parent for unit in extension.units if isinstance(unit.content, Path)}
    own = [(file, folder) for file in read for folder in folders if folder in file.parents]
    folders |= {Path(), *(file.parent for file, _ in own)}
    return {other / file.relative_to(folder) for file, folder in own for other in folders}


class Build:
    """Fills `staged` with the library and the inline sources, which debuggers look for later."""

    def __init__(self, extension: Extension, staged: Path, final: Path, verbose: bool) -> None:
        self.extension, self.staged, self.final, self.verbose = extension, staged, final, verbose
        self.commands = Commands(extension)
        self.work = staged / "work"
        self.own: dict[str, tuple[str, str]] = {}

    def _write_out(self, unit: Unit, number: int) -> Path:
        suffix = ".cu" if unit.is_cuda else ".cpp"
        if isinstance(unit.content, Path):
            self.own[str(unit.content)] = (str(unit.content), read_source(unit.content))
            return unit.content
        parts = []
        for label, text in unit.content:
            name = re.sub(r"\W+", "_", label).strip("_") + suffix
            (self.staged / name).write_text(text, "utf-8", errors="replace")
            self.own[str(self.final / name)] = (label, text)
            parts += [line_directive(self.final / name), text, ""]
        source = self.work / f"unit{number}{suffix}"
        source.write_text("\n".join(parts), "utf-8", errors="replace")
        return source

    def _run(self, command: Sequence[str]) -> str:
        # The caller's folder, to which the paths in its flags are relative.
        finished = tools.run_tool(
            command, Path.cwd(), {**self.commands.environment, "LANGUAGE": "en"}
        )
        if self.verbose:
            print(shlex.join(command), finished.stdout, sep="\n", file=sys.stderr)
        if finished.returncode != 0:
            raise compile_error(self.extension.name, finished.stdout, self.own)
        return finished.stdout

    def _compile(self, unit: Unit, source: Path, output: Path) -> str:
        is_inline_cuda = unit.is_cuda and not isinstance(unit.content, Path)
        if is_inline_cuda and (text := lightened(source.read_text("utf-8"))):
            light = source.with_stem(f"{source.stem}_light")
            light.write_text(text, "utf-8")
            with contextlib.suppress(CompileError):
                return self._run(self.commands.compile(light, True, output))
        return self._run(self.commands.compile(source, unit.is_cuda, output))

    def run(self) -> list[Path]:
        """Returns the files that the result depends on."""
        cache.say(f"building {self.extension.name}")
        self.work.mkdir()
        units = self.extension.units
        suffix = ".obj" if toolchain.WINDOWS else ".o"
        objects = [self.work / f"unit{number}{suffix}" for number in range(len(units))]
        files = [self._write_out(unit, number) for number, unit in enumerate(units)]
        with ThreadPoolExecutor(tools.job_count()) as pool:
            list(pool.map(self._compile, units, files, objects))
        linked = self.work / ("linked.pyd" if toolchain.WINDOWS else "linked.so")
        trace = self._run(self.commands.link(objects, linked))

        read = {file for output in objects for file in files_read(Path(f"{output}.d"))}
        read |= {unit.content for unit in units if isinstance(unit.content, Path)}
        read |= set(files_linked(trace, self.extension.ldflags))
        read = {file for file in read if not {_TORCH, self.staged} & set(file.parents)}
        # A process never loads one path twice, so the name must change with the contents.
        linked.rename(self.staged / f"library_{sources.digest(linked.read_bytes())}{linked.suffix}")
        shutil.rmtree(self.work)
        return [*read, *_namesakes(self.extension, read)]
