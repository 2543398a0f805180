"""WARPSMITH_IMITATE: this GPU runs another one's code, within that one's limits, for testing.

The library takes the limits from csrc/core/known_gpus.h, and checks that its code is that GPU's.
"""

import os
from collections.abc import Collection

from .driver import visible_capabilities

# The other GPUs that can be imitated take the usual library.
_OLDER_CODE = {
    "t4": "7.5",
    "l4": "8.9",
    **dict.fromkeys(["a100", "rtx3060", "orin", "rtx4090"], "8.0"),
}


def gpu() -> str | None:
    return os.environ.get("WARPSMITH_IMITATE") or None


def older_code() -> str | None:
    """The architecture whose code the library must have, if that is not this GPU's own."""
    return _OLDER_CODE.get(gpu() or "")


def architectures() -> list[str] | None:
    """As csrc/cmake/architectures.cmake reads them. With no GPU they are for Hopper."""
    if (code := older_code()) is None:
        return None
    return [f"{code}@{real}" for real in visible_capabilities() or ["9.0"]]


def suits(built: Collection[str]) -> bool:
    return {entry.rpartition("@")[0] or None for entry in built} == {older_code()}
