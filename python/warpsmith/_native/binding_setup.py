"""A script that compiles the binding into the current folder: NAME SOURCES LIBRARY_FOLDER.

It goes through setuptools rather than `cpp_extension.load`, which cannot link from a path with
spaces, needs Ninja, and leaves its lock behind when killed.
"""

import os
import sys
from pathlib import Path


def gathered(files: list[Path], jobs: int) -> list[str]:
    """One source for each job, since PyTorch's headers are most of the work in any one file."""
    by_size = sorted(files, key=lambda path: (-path.stat().st_size, path.name))
    count = min(max(jobs, 2), len(files))  # all in one would take more than a job's memory
    parts = [Path(f"part_{index}.cpp") for index in range(count)]
    for index, part in enumerate(parts):
        included = (f'#include "bindings/{path.name}"\n' for path in by_size[index::count])
        part.write_text("".join(included))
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
        extra_compile_args=["-O2", "-g0", "-w", "-fvisibility=hidden"],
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
