"""What a launch tells the driver, through NVIDIA's real bindings and a mock of libcuda."""

import pytest
import torch

from support import ROOT, run, run_python
from warpsmith._native import toolchain

SCRIPT = """
    import types, torch
    from warpsmith import jit
    from warpsmith.jit import _gpu

    _gpu.index_of, _gpu.current, _gpu.capability = lambda _: 1, lambda: 1, lambda _: "9.0"
    torch._C._cuda_getCurrentRawStream = lambda device: 70 + device
    torch.cuda.get_device_properties = lambda _: types.SimpleNamespace(
        major=9,
        shared_memory_per_block_optin=100_000,
        shared_memory_per_multiprocessor=200_000,
        max_threads_per_multi_processor=2048,
    )
    k = jit.kernel('extern "C" __global__ void k(float* x, double y, int n) {}', "k")
    k(torch.tensor([1.5]), 2.0, 256, grid=(2, 3), block=(4, 5, 6), shared_memory=99_000)
    print(*k.resources(256, 24), flush=True)
    try:
        k(torch.ones(1), 0.0, -1, grid=1, block=1)
    except RuntimeError as error:
        print(error)
"""


@pytest.mark.binding
@pytest.mark.usefixtures("nvrtc")
@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is tested instead")
def test_a_launch_and_a_fault(tmp_path):
    compiler = toolchain.find_cuda_compiler()
    includes = (f"-I{folder}" for folder in compiler.toolkit.includes)
    source = ROOT / "tests/jit/mock_driver.c"
    run(
        compiler.host.path,
        "-xc",
        "-shared",
        "-fPIC",
        *includes,
        source,
        "-o",
        tmp_path / "libcuda.so.1",
    )
    printed = run_python(SCRIPT, LD_LIBRARY_PATH=tmp_path, WARPSMITH_DEBUG=1).stdout
    assert printed.splitlines() == [
        "function k",
        "attribute 8 = 99000",
        "launch 2,3,1 of 4,5,6 with 99000 on 71 at depth 1: 1.5 2 256",
        "64 1024 8 4 0.5 registers",
        "launch 1,1,1 of 1,1,1 with 0 on 71 at depth 1: 1 0 -1",
        "CUDA error in k: an illegal memory access (CUDA_ERROR_ILLEGAL_ADDRESS)",
    ]
