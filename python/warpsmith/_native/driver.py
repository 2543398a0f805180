"""The few questions that go straight to the CUDA driver, where there is one."""

import ctypes
import sys

_CAPABILITY_MAJOR = 75
_CAPABILITY_MINOR = 76


def _open() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def driver_cuda_version() -> str | None:
    """The newest CUDA that the driver supports, such as "13.0"."""
    driver, version = _open(), ctypes.c_int()
    if driver is None or driver.cuDriverGetVersion(ctypes.byref(version)) != 0:
        return None
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


def visible_capabilities() -> list[str]:
    """Such as ["8.6", "9.0"]. This initialises CUDA."""
    driver, count = _open(), ctypes.c_int()
    if driver is None or driver.cuInit(0) != 0 or driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return []
    found = set()
    major, minor = ctypes.c_int(), ctypes.c_int()
    for device in range(count.value):
        failed = driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        failed |= driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
        if not failed:
            found.add((major.value, minor.value))
    return [f"{first}.{second}" for first, second in sorted(found)]
