"""A script that compiles the binding into the current folder: NAME SOURCES LIBRARY_FOLDER.

It goes through setuptools rather than `cpp_extension.load`, which cannot link from a path with
spaces, needs Ninja, and leaves its lock behind when killed.
"""

import os
import sys
from pathlib import Path

# Compiling pybind11's headers takes about as long as compiling this much of our code.
_PYBIND11_BYTES = 80_000


def cost_of(path: Path) -> int:
    source = path.read_bytes()
    return len(source) + (_PYBIND11_BYTES if b"<pybind11/" in source else 0)


def gathered(files: list[Path], jobs: int) -> list[str]:
    """One source for each job, since PyTorch's headers are most of the work in any one file."""
    count = min(max(jobs, 2), len(files))  # all in one would take more than a job's memory
    shares: list[list[Path]] = [[] for _ in range(count)]
    costs = {path: cost_of(path) for path in files}
    for path in sorted(files, key=lambda path: (-costs[path], path.name)):
        min(shares, key=lambda share: sum(costs[member] for member in share)).append(path)
    parts = [Path(f"part_{index}.cpp") for index in range(count)]
    for part, share in zip(parts, shares, strict=True):
        part.write_text("".join(f'#include "bindings/{path.name}"\n' for path in share))
    return [str(part) for part in parts]


def main(name: str, sources: str, library_folder: str) -> None:
    from setuptools import setup
    from torch.utils.cpp_extension import BuildExtension, CppExtension

    # Links with plain names keep spaces and accents out of the build files.
    for link, target in (("csrc", sources), ("kernels", library_folder)):
        Path(link).unlink(missing_ok=True)
        Path(link).symlink_to(target)
    extension = CppExtension(  # type: ignore[no-untyped-call]
        name,
        gathered(list(Path("csrc/bindings").glob("*.cpp")), int(os.environ["MAX_JOBS"])),
        include_dirs=[str(Path("csrc").absolute())],
        library_dirs=["kernels"],
        libraries=["warpsmith_kernels"],
        # Looking for warnings in PyTorch's headers is a sixth of the time. clang-tidy checks ours.
        # The binding only passes calls on, and -O2 would take a third longer to compile.
        extra_compile_args=["-O1", "-g0", "-w", "-fvisibility=hidden"],
    )
    setup(
        name=name,
        packages=[],
        ext_modules=[extension],
        cmdclass={"build_ext": BuildExtension.with_options(no_python_abi_suffix=True)},
        script_args=["build_ext", "--force", "--build-lib", ".", "--build-temp", "objects"],
    )


if __name__ == "__main__":
    del sys.path[0]  # this folder, whose modules must not stand in for anyone else's
    main(*sys.argv[1:])
