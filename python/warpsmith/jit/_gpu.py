"""All that the JIT asks of a GPU: loading a kernel, launching it, and its use of resources."""

import contextlib
import ctypes
import os
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ._nvrtc import Binary

Dim3 = tuple[int, int, int]

_DEBUG = os.environ.get("WARPSMITH_DEBUG", "") not in ("", "0")
_REGISTERS_PER_SM = 65536


class Resources(NamedTuple):
    """What a launch takes of an SM. Memory is in bytes; occupancy is the share of its warps."""

    registers: int
    shared_memory: int
    local_memory: int
    blocks_per_sm: int
    occupancy: float
    limited_by: str


def index_of(tensor: Tensor) -> int | None:
    return tensor.device.index if tensor.is_cuda else None


def current() -> int | None:
    return torch.cuda.current_device() if torch.cuda.is_available() else None


def capability(device: int) -> str:
    return "{}.{}".format(*torch.cuda.get_device_capability(device))


@cache
def _driver() -> Any:
    from cuda.bindings import driver

    return driver


def _checked(what: str, answer: tuple[Any, ...]) -> Any:
    """The bindings return a status, and then any result."""
    if answer[0] != 0:
        meaning = (_driver().cuGetErrorString(answer[0])[1] or b"").decode()
        raise RuntimeError(f"CUDA error in {what}: {meaning} ({answer[0].name})")
    return answer[-1]


@cache
def _primary_context(device: int) -> Any:
    """The one that PyTorch uses."""
    driver, what = _driver(), f"opening GPU {device}"
    _checked(what, driver.cuInit(0))
    return _checked(
        what, driver.cuDevicePrimaryCtxRetain(_checked(what, driver.cuDeviceGet(device)))
    )


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def limit_of(blocks: int, threads: int, registers: int, shared_memory: int, gpu: Any) -> str:
    """The resource of which one more block would need more than the SM has."""
    threads = (blocks + 1) * _round_up(threads, 32)
    reserved = 1024 if gpu.major >= 8 else 0
    if threads > gpu.max_threads_per_multi_processor:
        return "threads"
    if (blocks + 1) * _round_up(
        shared_memory + reserved, 128
    ) > gpu.shared_memory_per_multiprocessor:
        return "shared memory"
    # Registers are handed out eight a thread, from four files.
    if _round_up(threads, 128) * _round_up(registers, 8) > _REGISTERS_PER_SM:
        return "registers"
    return "blocks"


class Function:
    """A kernel in one GPU's context. It is never unloaded, since a CUDA graph may hold it."""

    def __init__(self, binary: Binary, device: int) -> None:
        driver = _driver()
        self._name, self._device = binary.program.name, device
        self._context = _primary_context(device)
        self._gpu = cast(Any, torch.cuda.get_device_properties(device))
        with self._in_context():
            module = _checked(self._name, driver.cuModuleLoadData(binary.image))
            self._handle = _checked(
                self._name, driver.cuModuleGetFunction(module, binary.symbol.encode())
            )
            self.most_threads = self._attribute("MAX_THREADS_PER_BLOCK")
            self._static_shared = self._attribute("SHARED_SIZE_BYTES")
            self.most_shared_memory = self._gpu.shared_memory_per_block_optin - self._static_shared
            self._allowed_shared = self._attribute("MAX_DYNAMIC_SHARED_SIZE_BYTES")

    def _allow(self, shared_memory: int) -> None:
        """Beyond 48 KiB, a kernel must ask first."""
        if shared_memory > self._allowed_shared:
            driver, most = _driver(), self.most_shared_memory
            name = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(self._name, driver.cuFuncSetAttribute(self._handle, name, most))
            self._allowed_shared = most

    @contextlib.contextmanager
    def _in_context(self) -> Iterator[None]:
        """Whichever GPU is this thread's current one, if it has any."""
        _checked(self._name, _driver().cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            _driver().cuCtxPopCurrent()

    def _attribute(self, name: str) -> int:
        attribute = getattr(_driver().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        return int(_checked(self._name, _driver().cuFuncGetAttribute(attribute, self._handle)))

    def launch(
        self, grid: Dim3, block: Dim3, shared_memory: int, arguments: Sequence[bytes]
    ) -> None:
        driver = _driver()
        pointers = (ctypes.c_char_p * len(arguments))(*arguments)
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        address = ctypes.addressof(pointers) if arguments else 0
        with self._in_context():
            self._allow(shared_memory)
            answer = driver.cuLaunchKernel(
                self._handle, *grid, *block, shared_memory, stream, address, 0
            )
            _checked(self._name, answer)
            if _DEBUG and _checked(self._name, driver.cuStreamIsCapturing(stream)) == 0:
                _checked(self._name, driver.cuStreamSynchronize(stream))

    def resources(self, threads: int, shared_memory: int) -> Resources:
        with self._in_context():
            self._allow(shared_memory)
            registers, local = self._attribute("NUM_REGS"), self._attribute("LOCAL_SIZE_BYTES")
            ask = _driver().cuOccupancyMaxActiveBlocksPerMultiprocessor
            blocks = _checked(self._name, ask(self._handle, threads, shared_memory))
        shared_memory += self._static_shared
        occupancy = blocks * _round_up(threads, 32) / self._gpu.max_threads_per_multi_processor
        limit = limit_of(blocks, threads, registers, shared_memory, self._gpu)
        return Resources(registers, shared_memory, local, blocks, occupancy, limit)
