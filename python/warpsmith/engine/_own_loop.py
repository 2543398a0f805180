"""The model's own `generate`, as we call it."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..models._bound import BoundMethod

# What transformers draws tokens with.
_DRAWS = (torch.multinomial, Tensor.multinomial, torch.rand_like)
is_in_own_loop = ContextVar("is_in_own_loop", default=False)


def _is_running(function: Any) -> bool:
    while isinstance(function, partial):
        function = function.func
    code = getattr(function, "__code__", None) or getattr(function.__call__, "__code__", None)
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return frame is not None


def has_another_generate(model: Any) -> bool:
    """Whether it was given a `generate`, other than one through which this very call has come."""
    own = vars(model).get("generate")
    return own is not None and type(own) is not BoundMethod and not _is_running(own)


def own_generate(model: Any) -> Callable[..., Any]:
    model = getattr(model, "_orig_mod", model)
    if "generate" not in vars(model) or has_another_generate(model):
        return model.generate
    return partial(type(model).generate, model)


@contextlib.contextmanager
def within_own_loop() -> Iterator[None]:
    """A wrapper's `generate`, such as PEFT's, calls the inner model's, which may be ours."""
    token = is_in_own_loop.set(True)
    try:
        yield
    finally:
        is_in_own_loop.reset(token)


class Seeded(TorchFunctionMode):
    """Gives this thread's draws generators of their own. PyTorch's are shared by all threads."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _DRAWS and kwargs.get("generator") is None:
            device = args[0].device
            if device not in self._generators:
                self._generators[device] = torch.Generator(device).manual_seed(self._seed)
            kwargs = {**kwargs, "generator": self._generators[device]}
        return func(*args, **kwargs)
