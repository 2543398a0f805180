import pytest

import emulator
from warpsmith._native import toolchain
from warpsmith._native.errors import UnavailableError
from warpsmith.jit import _nvrtc


@pytest.fixture(scope="session")
def _jit_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("jit") / "my caché"


@pytest.fixture(autouse=True)
def own_cache(_jit_cache, monkeypatch):
    """Never the user's."""
    monkeypatch.setenv("WARPSMITH_CACHE_DIR", str(_jit_cache))


@pytest.fixture
def nvrtc():
    try:
        _nvrtc._nvrtc()
    except UnavailableError as missing:
        pytest.skip(str(missing))


@pytest.fixture
def emulated(nvrtc, monkeypatch):
    if toolchain.find_nvcc() is None or toolchain.find_host_compiler() is None:
        pytest.skip("the emulator needs the toolkit's headers and a C++ compiler")
    emulator.install(monkeypatch)
    return "cpu"


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_device(request):
    """A device on which the JIT's kernels run."""
    return request.getfixturevalue("emulated") if request.param == "emulated" else "cuda"
