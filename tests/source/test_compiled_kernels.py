"""What the compilers made of the kernels in the built library."""

import itertools
import re
import sys

import pytest
import torch

from support import ROOT, cuobjdump, run
from warpsmith._native import loader

pytestmark = [pytest.mark.binding, pytest.mark.xdist_group("compiled")]

# -I and -S leave the script the standard library alone.
SELF_CHECK = [sys.executable, "-I", "-S", ROOT / "scripts" / "verify_cuda_kernels.py"]


def hopper_dump(option):
    if not any(name.startswith("9.0") for name in loader.find_library().manifest.architectures):
        pytest.skip("needs a library built for Hopper")
    return cuobjdump(loader.find_library().file, option, "--gpu-architecture=sm_90")


@pytest.fixture(scope="module")
def hopper_usage():
    return hopper_dump("--dump-resource-usage")


@pytest.fixture(scope="module")
def hopper_code():
    """The instructions that the tests below ask about, by kernel."""
    wanted = re.compile(r"ACQBULK|R2UR|LDGSTS|LDG\S*CONSTANT|[HQ]GMMA[^;]*|desc\[UR\d*[13579]\]")
    kernels = hopper_dump("--dump-sass").split("Function : ")[1:]
    return {kernel.partition("\n")[0]: wanted.findall(kernel) for kernel in kernels}


@pytest.mark.parametrize("compiles_kernels", [False, True])
def test_the_self_check_passes_or_says_that_it_cannot_run(compiles_kernels):
    command = [
        *SELF_CHECK,
        "rope" if compiles_kernels else f"--library={loader.find_library().file}",
    ]
    if torch.cuda.is_available():
        assert run(*command).stdout.endswith(" passed, 0 failed\n")
    else:
        assert "No kernel was checked" in run(*command, code=3).stderr


def test_no_kernel_uses_local_memory(hopper_usage):
    frames = re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+)", hopper_usage)
    assert len(frames) > 500
    assert [name for name, size in frames if size != "0"] == []


def test_no_wgmma_is_serialised(hopper_code):
    """ptxas only remarks on it. Every product then ends a group, which the kernel waits for."""
    products = {
        name: found
        for name, code in hopper_code.items()
        if (found := [i for i in code if "GMMA" in i])
    }
    assert len(products) > 20
    assert [name for name, found in products.items() if all("gsb0" in i for i in found)] == []


def test_the_gemms_main_loops_stay_in_uniform_registers(hopper_code):
    """One divergent loop elsewhere in the kernel makes ptxas move each descriptor with R2UR."""
    gemms = {name: code for name, code in hopper_code.items() if "6matmul5wgmma" in name}
    assert len(gemms) > 20
    for name, code in gemms.items():
        within_groups = (b for a, b in itertools.pairwise(code) if "GMMA" in a and "gsb0" not in a)
        assert "R2UR" not in within_groups, name


def test_kernels_that_start_early_read_through_the_coherent_cache(hopper_code):
    """A read-only load may be moved above the wait for the previous kernel, ACQBULK."""
    early = {name: code for name, code in hopper_code.items() if "ACQBULK" in code}
    assert len(early) > 500
    assert [name for name, code in early.items() if any("CONSTANT" in i for i in code)] == []


def test_no_descriptor_is_misaligned(hopper_code):
    """One takes a pair of registers. ptxas has put it in an odd one, which is illegal to run."""
    assert [name for name, code in hopper_code.items() if any(i[:4] == "desc" for i in code)] == []


def test_asynchronous_copies_go_to_aligned_lines(hopper_code, hopper_usage):
    """Dynamic shared memory begins where the static ends, and cp.async is slower across lines."""
    static = dict(re.findall(r"Function (\S+):\s+REG:\d+ STACK:\d+ SHARED:(\d+)", hopper_usage))
    copying = [name for name, code in hopper_code.items() if "LDGSTS" in code]
    assert len(copying) > 50
    assert [name for name in copying if int(static[name]) % 128] == []
