"""Tells `record` and `explain` what the ops decide."""

import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple

from ._native import loader


class Call(NamedTuple):
    """One op that ran: through the kernel `variant`, or through PyTorch for `reason`."""

    op: str
    variant: str | None
    reason: str | None = None


class WouldFallBack(Exception):  # noqa: N818 (a signal, not an error)
    """Stops an op that `explain` is following, in place of running PyTorch's."""


class _Thread(threading.local):
    explaining = False


thread = _Thread()
_recordings: dict[int, list[Call]] = {}
_lock = threading.Lock()


def note(op: str, variant: str | None, reason: str | None = None) -> None:
    for calls in list(_recordings.values()):
        calls.append(Call(op, variant, reason))


def is_recording() -> bool:
    return bool(_recordings)


def _tell_binding() -> None:
    with _lock:
        if loader.module is not None:
            loader.module.set_observing(is_recording())


@contextlib.contextmanager
def record() -> Iterator[list[Call]]:
    """Lists the ops that run within the block, on every thread, and what each ran as.

    Internal ops, such as gradients, begin with an underscore.
    A CUDA graph's replay runs no ops.
    """
    calls: list[Call] = []
    _recordings[id(calls)] = calls
    _tell_binding()
    try:
        yield calls
    finally:
        del _recordings[id(calls)]
        _tell_binding()
