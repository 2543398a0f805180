"""Builds the kernel library with CMake, and describes a built one."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from . import architectures, imitation, sources, toolchain, tools
from .errors import UnavailableError

FILE_NAME = "libwarpsmith_kernels.so"
_MANIFEST = "library.json"
_MOST_JOBS_FOR_UNITY = 6
_RUNTIME_FILES = {
    "CUDA_CUDART": "libcudart.so*",
    "CUDA_cudart_static_LIBRARY": "libcudart_static.a",
}


@dataclass(frozen=True)
class Manifest:
    source_hash: str
    architectures: list[str]
    nvcc: str


@dataclass(frozen=True)
class Library:
    """A CMake prefix that holds the library, its headers and a manifest."""

    prefix: Path
    manifest: Manifest

    @property
    def file(self) -> Path:
        return self.prefix / "lib" / FILE_NAME

    @staticmethod
    def at(prefix: Path) -> "Library | None":
        try:
            library = Library(prefix, Manifest(**json.loads((prefix / _MANIFEST).read_text())))
        except (OSError, ValueError, TypeError):
            return None
        return library if library.file.is_file() else None


@dataclass(frozen=True)
class Recipe:
    compiler: toolchain.CudaCompiler
    architectures: list[str]

    @staticmethod
    def for_this_machine() -> "Recipe":
        compiler = toolchain.find_cuda_compiler()
        supported = toolchain.supported_capabilities(compiler.nvcc)
        return Recipe(compiler, imitation.architectures() or architectures.choose(supported))

    def build(self, work: Path, prefix: Path) -> Library:
        """`work` keeps the objects, so that a later build there compiles only what changed."""
        cmake, ninja = tools.find_cmake(), tools.find_ninja()
        if cmake is None or ninja is None:
            raise UnavailableError(
                f"{'CMake 3.24 or later' if cmake is None else 'Ninja'} was not found. "
                "Run `pip install cmake ninja`."
            )
        manifest = Manifest(sources.library_hash(), self.architectures, self.compiler.nvcc.version)
        work.mkdir(parents=True, exist_ok=True)
        settings = {
            "CMAKE_MAKE_PROGRAM": ninja.path,
            "CMAKE_CUDA_COMPILER": self.compiler.nvcc.path,
            "CMAKE_CUDA_HOST_COMPILER": self.compiler.host.path,
            "CMAKE_CXX_COMPILER": self.compiler.host.path,
            "WARPSMITH_ARCHITECTURES": ";".join(self.architectures),
            # With more cores, the largest family would be the last to finish by far.
            "WARPSMITH_UNITY_BUILD": os.environ.get("WARPSMITH_UNITY_BUILD")
            or str(tools.job_count() <= _MOST_JOBS_FOR_UNITY),
        }
        # pip's toolkit has its runtime where neither nvcc nor CMake looks.
        toolkit = self.compiler.toolkit
        libraries = [*map(str, toolkit.libraries), os.environ.get("LIBRARY_PATH")]
        environment = {"LIBRARY_PATH": os.pathsep.join(filter(None, libraries))}
        for name, pattern in _RUNTIME_FILES.items():
            settings |= {name: str(file)} if (file := toolkit.library(pattern)) else {}
        defines = [f"-D{name}={value}" for name, value in settings.items()]
        for what, arguments in (
            ("Configuring the kernels", ["-S", str(sources.CSRC), "-B", ".", "-GNinja", *defines]),
            ("Compiling the kernels", ["--build", ".", f"-j{tools.job_count()}"]),
            ("Installing the kernels", ["--install", ".", "--prefix", str(prefix.resolve())]),
        ):
            tools.run_build_step(what, [cmake.path, *arguments], work, environment)
        (prefix / _MANIFEST).write_text(json.dumps(asdict(manifest), indent=2))
        return Library(prefix, manifest)
