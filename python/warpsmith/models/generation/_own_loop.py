"""The model's own `generate`, as we call it."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# What transformers draws tokens with.
_DRAWS = (torch.multinomial, Tensor.multinomial, torch.rand_like)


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
    return "generate" in vars(model) and not _is_running(model.generate)


def own_generate(model: Any) -> Callable[..., Any]:
    model = getattr(model, "_orig_mod", model)
    if "generate" not in vars(model) or has_another_generate(model):
        return model.generate
    return partial(type(model).generate, model)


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
