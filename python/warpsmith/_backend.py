"""The choice between our kernels and PyTorch's. The binding mirrors it for the ops to read."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ._native import loader

NAMES = ("auto", "native", "reference")
_DEFAULT = os.environ.get("WARPSMITH_BACKEND", "").strip().lower() or "auto"


class Choice(NamedTuple):
    """As in bindings/backend.h. Backends are indices into NAMES."""

    backend: int
    recomputation: int
    entered_under: int = 0


_thread = threading.local()


def _index_of(name: str, argument: str) -> int:
    if name not in NAMES:
        raise ValueError(f"{argument} is {name!r}; wanted 'auto', 'native' or 'reference'")
    return NAMES.index(name)


def default_index() -> int:
    return _index_of(_DEFAULT, "WARPSMITH_BACKEND")


def thread_choice() -> Choice:
    if (choice := getattr(_thread, "choice", None)) is None:
        choice = _thread.choice = Choice(default_index(), default_index())
    return choice


def current() -> str:
    binding = loader.module
    index: int = thread_choice().backend if binding is None else binding.current_backend()
    return NAMES[index]


def _set(choice: Choice) -> None:
    _thread.choice = choice
    if loader.module is not None:
        loader.module.set_choice(choice)


def _inside_checkpoint() -> bool:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


@contextlib.contextmanager
def _block(index: int) -> Iterator[None]:
    outer = thread_choice()
    # The binding must see the block begin, to tell a later backward pass about it.
    binding = loader.load(may_build=False)
    recomputation = outer.recomputation if _inside_checkpoint() else index
    _set(Choice(index, recomputation, binding.running_node() if binding else 0))
    try:
        yield
    finally:
        _set(outer)


def backend(name: str) -> contextlib.AbstractContextManager[None]:
    """Chooses what runs, within a `with` block and for this thread.

    - "auto": our kernel, unless it cannot take the call or is slower on it; then PyTorch's op.
    - "native": our kernel, or UnsupportedError.
    - "reference": plain PyTorch.

    A backward pass follows its forward pass's choice. WARPSMITH_BACKEND sets the default.
    """
    return _block(_index_of(name, "warpsmith.backend: `name`"))
