#!/usr/bin/env python3
"""Builds a release wheel for this Python: kernels for every GPU, and a binding for each PyTorch.

It needs nvcc, a C++ compiler and auditwheel, and no GPU. Run it in a manylinux container, since
the wheel runs only where the C library is at least as new as here.
"""

import argparse
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import venv
from collections.abc import Iterator, Sequence
from pathlib import Path

from environment import ROOT, checkout_variables, say

# Machine code also runs on later minor versions, except on a Jetson. Later GPUs compile the PTX.
ARCHITECTURES = {
    "x86_64": "7.5;8.0;8.9;9.0a;10.0;12.0+PTX",
    "aarch64": "8.0;8.7;9.0a;10.0;11.0;12.0+PTX",
}
OLDEST_TORCH = (2, 11)
# The process has loaded these by the time that it loads a binding.
_NOT_GRAFTED = ("libc10*.so", "libtorch*.so", "libwarpsmith_kernels.so")
_BUILD = """
import json, os
from warpsmith._native import architectures, loader
library = loader.build()
wanted = architectures.parse(os.environ["TORCH_CUDA_ARCH_LIST"])
if architectures.parse(" ".join(library.manifest.architectures)) != wanted:
    raise SystemExit(f"{library.prefix} is for other architectures. Choose another --cache.")
print(json.dumps([str(library.prefix), str(loader.find_binding().parent)]))
"""


def output_of(*command: object, **variables: str) -> str:
    words = [str(part) for part in command]
    environment = {**os.environ, **variables}
    return subprocess.run(
        words, stdout=subprocess.PIPE, text=True, env=environment, check=True
    ).stdout


def releases_in(listing: str) -> list[str]:
    """The supported ones, from what `pip index versions torch` prints."""
    found = set(re.findall(r"(?<![\w.])\d+\.\d+\.\d+(?![\w.])", listing))
    numbers = {version: tuple(map(int, version.split("."))) for version in found}
    return sorted((x for x in found if numbers[x] >= OLDEST_TORCH), key=numbers.__getitem__)


def pythons_with(releases: Sequence[str], work: Path) -> Iterator[str]:
    """One at a time, since each PyTorch takes gigabytes."""
    for release in releases:
        if release == "installed":
            yield sys.executable
            continue
        say(f"installing PyTorch {release}")
        venv.create(work / "venv", with_pip=True, clear=True)
        python = str(work / "venv/bin/python")
        needs = [f"torch=={release}", "cmake", "filelock", "ninja", "rich", "setuptools"]
        output_of(python, "-m", "pip", "install", "--no-cache-dir", *needs)
        yield python


def build(options: argparse.Namespace, work: Path) -> None:
    listed = options.torch or releases_in(
        output_of(sys.executable, "-m", "pip", "index", "versions", "torch")
    )
    if not listed:
        sys.exit("The package index has no supported PyTorch for this Python.")
    prebuilt = work / "prebuilt"
    for python in pythons_with(listed, work):
        variables = checkout_variables(python) | {
            "TORCH_CUDA_ARCH_LIST": options.architectures,
            "WARPSMITH_CACHE_DIR": str(options.cache.absolute()),
            "WARPSMITH_IMITATE": "",
            # It takes a fifth longer, and makes the library 30% smaller.
            "NVCC_APPEND_FLAGS": f"--compress-mode=size {os.environ.get('NVCC_APPEND_FLAGS', '')}",
        }
        library, binding = map(Path, json.loads(output_of(python, "-c", _BUILD, **variables)))
        shutil.copytree(library, prebuilt, dirs_exist_ok=True)
        shutil.copytree(binding, prebuilt / binding.name, dirs_exist_ok=True)

    say("packing the wheel")
    # By way of an sdist, so that nothing left in the checkout by another build gets in.
    output_of(sys.executable, "-m", "build", "-o", work, ROOT, WARPSMITH_PREBUILT=str(prebuilt))
    excluded = (f"--exclude={name}" for name in _NOT_GRAFTED)
    repair = (sys.executable, "-m", "auditwheel", "repair", *excluded, "-w", options.output)
    output_of(*repair, *work.glob("*.whl"), PATH=checkout_variables()["PATH"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default=ROOT / "dist", help="the folder for the wheel")
    add("--torch", nargs="+", metavar="VERSION", help='or "installed"; by default, every release')
    add("--architectures", default=ARCHITECTURES.get(platform.machine(), ""))
    add("--cache", type=Path, default=ROOT / "build/release", help="shared by each Python's run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        try:
            build(options, Path(work))
        except subprocess.CalledProcessError as failure:
            sys.exit(f"{' '.join(failure.cmd[:3])[:200]} failed. Its message is above.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
