"""Builds the native parts into the package. Everything else is in pyproject.toml.

The kernel library is built wherever nvcc works. The binding is built too if PyTorch can be
imported, which under pip's build isolation it cannot: it is then built at first use.
"""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
# Imported as `_native`, since importing `warpsmith` needs PyTorch.
sys.path.append(str(ROOT / "python" / "warpsmith"))

from _native import sources  # noqa: E402
from _native.errors import BuildError, UnavailableError  # noqa: E402
from _native.library import Library, Recipe  # noqa: E402


def say(message: str) -> None:
    print(f"warpsmith: {message}", file=sys.stderr, flush=True)


class BuildPython(build_py):
    """Ships the C++ sources, from which the binding is rebuilt for each PyTorch."""

    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        target = Path(self.build_lib, "warpsmith", "csrc")
        shutil.rmtree(target, ignore_errors=True)
        for source in sources.source_files(sources.CSRC, "."):
            copy = target / source.relative_to(sources.CSRC)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)


class BuildNative(build_ext):
    def run(self) -> None:
        prefix = sources.BUILT if self.inplace else Path(self.build_lib, "warpsmith", "_built")
        shutil.rmtree(prefix, ignore_errors=True)
        if prebuilt := os.environ.get("WARPSMITH_PREBUILT"):  # by scripts/build_wheels.py
            shutil.copytree(prebuilt, prefix)
            return
        try:
            self.build_binding(self.build_library(prefix))
        except UnavailableError as missing:
            if os.environ.get("WARPSMITH_REQUIRE_CUDA", "") not in ("", "0"):
                sys.exit(f"warpsmith: WARPSMITH_REQUIRE_CUDA is set, but: {missing}")
            say(f"installing without kernels; every op will run in PyTorch. {missing}")
        except BuildError as failure:
            sys.exit(f"warpsmith: {failure}")

    def work_folder(self, *key: object) -> Path:
        return Path(self.build_temp, sources.digest(sources.CSRC, *key)).absolute()

    def build_library(self, prefix: Path) -> Library:
        recipe = Recipe.for_this_machine()
        say(f"compiling the kernels for {', '.join(recipe.architectures)}")
        return recipe.build(self.work_folder(recipe), prefix)

    def build_binding(self, library: Library) -> None:
        if importlib.util.find_spec("torch") is None:
            say("PyTorch is not in the build environment; the binding will be built at first use")
            return
        from _native import binding

        stamp = binding.stamp()
        try:
            say("compiling the binding")
            binding.build(library, self.work_folder(stamp), library.prefix / stamp)
        except UnavailableError as missing:
            say(f"leaving the binding for first use. {missing}")

    def get_outputs(self) -> list[str]:
        return []

    def get_output_mapping(self) -> dict[str, str]:
        return {}


setup(
    # No such module is made. Naming one runs BuildNative and tags the wheel with its platform.
    ext_modules=[Extension("warpsmith._built", sources=[])],
    cmdclass={"build_py": BuildPython, "build_ext": BuildNative},
)
