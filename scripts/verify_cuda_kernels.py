#!/usr/bin/env python3
"""Checks every kernel against a reference on the CPU. It needs only Python and nvcc.

It exits with 0 if all match, 1 on a mismatch or a failed build, and 3 if there is no GPU or nvcc.
"""

import argparse
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Imported as `_native`, since importing `warpsmith` needs PyTorch.
sys.path.append(str(ROOT / "python" / "warpsmith"))

from _native import architectures, driver, sources, toolchain, tools  # noqa: E402
from _native.errors import BuildError, UnavailableError  # noqa: E402

CSRC = ROOT / "csrc"
FAMILIES = sorted(
    path.stem for path in CSRC.glob("verify/*.cpp") if (CSRC / "kernels" / path.stem).is_dir()
)
HOPPER = "9.0a"
# These call each other, so they are compiled together or not at all.
PRODUCTS = {"experts", "matmul", "projection", "quantized"}


def files_for(families: list[str], *folders: str) -> list[Path]:
    unchecked = set(FAMILIES) - set(families)
    unused = unchecked | PRODUCTS if PRODUCTS.isdisjoint(families) else unchecked - PRODUCTS
    return [
        path
        for path in sources.source_files(CSRC, *folders)
        if path.suffix in (".cpp", ".cu")
        and (
            path.stem not in unchecked
            if path.parent.name == "verify"
            else path.parent.name not in unused
        )
    ]


def gencode(architecture: str, file: Path) -> str:
    """As csrc/cmake/architectures.cmake."""
    number = (
        "90a"
        if file.stem.endswith("_sm90a")
        else architecture.split("+")[0].rstrip("a").replace(".", "")
    )
    return f"-gencode=arch=compute_{number},code=[sm_{number},compute_{number}]"


def build(families: list[str], folder: Path, keep: bool, library: Path | None) -> Path:
    compiler = toolchain.find_cuda_compiler()
    targets = [HOPPER]  # with no GPU, the one for which every file compiles
    if driver.visible_capabilities():
        targets = architectures.choose(toolchain.supported_capabilities(compiler.nvcc))
    has_hopper = any(target.startswith(HOPPER) for target in targets)
    files = files_for(families, *([] if library else ["core", "kernels"]), "verify")
    files = [path for path in files if has_hopper or not path.stem.endswith("_sm90a")]
    contents = sources.hash_files(
        CSRC, sources.source_files(CSRC, "core", "device", "kernels", "verify")
    )
    work = folder.absolute() / sources.digest(
        contents, families, compiler.nvcc.version, targets, keep, str(library)
    )
    program = work / "warpsmith_verify"
    if program.exists():
        return program

    print(f"Compiling {len(files)} files for {', '.join(targets)}", file=sys.stderr, flush=True)
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir(parents=True)

    def run_nvcc(what: str, place: Path, *arguments: str | Path) -> str:
        command = [*compiler.command, *arguments]
        return tools.run_build_step(what, command, place, compiler.environment)

    def compile_file(file: Path) -> str:
        # A folder each, since files of different families share names.
        place = work / f"{file.parent.name}.{file.stem}"
        place.mkdir()
        flags = [
            "-std=c++17",
            "-O2",
            "-lineinfo",
            f"-I{CSRC}",
            f"-DWS_HOPPER_KERNELS={int(has_hopper)}",
            f'-DWS_ARCHITECTURES="{" ".join(targets)}"',
        ]
        flags += [] if library else ["-DWS_STATIC"]
        flags += sorted({gencode(target, file) for target in targets})
        flags += ["--keep", "--resource-usage"] if keep else []
        log = run_nvcc(f"Compiling {file}", place, *flags, "-c", file, "-o", "object.o")
        (place / "log.txt").write_text(log)
        return str(place / "object.o")

    with ThreadPoolExecutor(tools.job_count()) as pool:
        objects = list(pool.map(compile_file, files))
    libraries = [f"-L{folder}" for folder in compiler.toolkit.libraries]
    if library:
        libraries += [str(library), "-Xlinker", f"-rpath={library.parent}"]
    run_nvcc("Linking", work, "-arch=sm_75", *objects, *libraries, "-o", "linked")
    return (work / "linked").rename(program)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("families", nargs="*", metavar="FAMILY", help=f"of {', '.join(FAMILIES)}; all by default")
    add("--build-dir", type=Path, default=ROOT / "build" / "verify", help="kept for the next run")
    add("--build-only", action="store_true", help="print the program's path, and do not run it")
    add("--keep", action="store_true", help="keep each file's PTX and its use of registers")
    add("--library", type=os.path.abspath, help="check this libwarpsmith_kernels.so, already built")
    options = parser.parse_args()
    if unknown := set(options.families) - set(FAMILIES):
        parser.error(f"{', '.join(sorted(unknown))} is no family; wanted {', '.join(FAMILIES)}")
    if options.library and not os.path.isfile(options.library):
        parser.error(f"{options.library} is no file; wanted a built kernel library")
    families = sorted(set(options.families)) or FAMILIES
    library = options.library and Path(options.library)
    try:
        program = build(families, options.build_dir, options.keep, library)
    except (BuildError, UnavailableError) as error:
        print(error, file=sys.stderr)
        return 1 if isinstance(error, BuildError) else 3
    if options.build_only:
        print(program)
        return 0
    return subprocess.run([program], check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
