import os

import pytest
import torch

import warpsmith as ws
from support import on_hopper
from warpsmith._native import loader

LARGE_BYTES = 24 << 30
MOST_CACHED_BYTES = 2 << 30

# Else cuDNN, as the reference, rounds float32 to 10 bits.
torch.backends.cudnn.allow_tf32 = False
# It compiles for a second at each new shape.
torch.backends.cuda.enable_cudnn_sdp(False)


def unavailable(reason, required_by):
    """A run that must cover something sets the variable, so that a skip cannot pass for it."""
    (pytest.fail if os.environ.get(required_by) == "1" else pytest.skip)(reason)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            unavailable("needs a GPU", "WARPSMITH_TEST_GPU")
        assert loader.load() is not None, loader.error
    if item.get_closest_marker("hopper") and not on_hopper():
        pytest.skip("needs Hopper's own kernels")
    if item.get_closest_marker("large") and torch.cuda.mem_get_info()[0] < LARGE_BYTES:
        pytest.skip("needs 24 GiB of free GPU memory")
    if item.get_closest_marker("binding") and loader.load() is None:
        unavailable(loader.error, "WARPSMITH_TEST_BUILD")


def pytest_runtest_teardown():
    # Workers share the GPU. Each would otherwise keep the memory of its largest test.
    if torch.cuda.memory_reserved() > MOST_CACHED_BYTES:
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def native():
    with ws.backend("native"):
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The fallback on the CPU, and nothing but our kernels on a GPU."""
    with ws.backend("native" if request.param == "cuda" else "auto"):
        yield request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def any_device(request):
    """As `device`, with the backend left alone."""
    return request.param
