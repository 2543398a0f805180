"""What the compilers make of the kernels."""

import re
import sys
from pathlib import Path

import pytest
import torch

from support import ROOT, run

pytestmark = [pytest.mark.binding, pytest.mark.xdist_group("compiled")]

SCRIPT = ROOT / "scripts" / "verify_cuda_kernels.py"
# -I and -S leave the script the standard library alone.
COMMAND = [sys.executable, "-I", "-S", SCRIPT, "--keep"]


@pytest.fixture(scope="module")
def build():
    return Path(run(*COMMAND, "--build-only").stdout.strip()).parent


@pytest.mark.usefixtures("build")
def test_the_self_check_passes_or_says_that_it_cannot_run():
    if torch.cuda.is_available():
        assert run(*COMMAND).stdout.endswith(" passed, 0 failed\n")
    else:
        assert "No kernel was checked" in run(*COMMAND, code=3).stderr


def test_no_kernel_uses_local_memory(build):
    log = "".join(path.read_text() for path in build.glob("*/log.txt"))
    frames = re.findall(r"Function properties for (\S+)\s+(\d+) bytes stack frame", log)
    assert len(frames) > 500
    assert [name for name, size in frames if size != "0"] == []


def test_no_wgmma_is_serialised(build):
    """ptxas only remarks on it, and the kernel then waits after every instruction."""
    log = "".join(path.read_text() for path in build.glob("*/log.txt"))
    if "matmul5wgmma" not in log:
        pytest.skip("wgmma is built for 9.0a only")
    assert "instructions are serialized" not in log


def test_kernels_that_start_early_read_through_the_coherent_cache(build):
    """A read-only load may be moved above the wait for the previous kernel."""
    kernels = [
        kernel for path in build.glob("*/*.ptx") for kernel in path.read_text().split(".entry ")
    ]
    early = [kernel for kernel in kernels if "griddepcontrol.wait" in kernel]
    if not early:
        pytest.skip("kernels start early from compute capability 9.0 on")
    assert [kernel.split("(")[0] for kernel in early if "ld.global.nc" in kernel] == []
