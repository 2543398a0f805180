"""The unread logits under `torch.compile`, which cannot trace a tensor of our own class."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import modeling_outputs

from ._logits import Head, Recipe, read, reading

# A compiler cannot make a class either.
_READING = {
    kind: reading(kind)  # type: ignore[arg-type]
    for name, kind in inspect.getmembers(modeling_outputs, inspect.isclass)
    if "LMOutput" in name
}


class TracedLogits:
    """It follows what a model does to its logits on the way to the loss. For anything else it
    computes them, and acts as that tensor.
    """

    def __init__(
        self,
        head: Head,
        recipe: Recipe | None = None,
        dtype: torch.dtype | None = None,
        is_flat: bool = False,
    ) -> None:
        self.recipe, self.is_flat = recipe or Recipe(head), is_flat
        self.dtype, self.device = dtype or head.factors[0].dtype, head.factors[0].device
        self._unread: Tensor | None = None

    def _with(self, recipe: Recipe | None) -> "TracedLogits | None":
        return (
            None if recipe is None else TracedLogits(recipe.head, recipe, self.dtype, self.is_flat)
        )

    def unread(self) -> Any:
        """As a tensor, whose values wait only outside compiled code."""
        if torch.compiler.is_compiling():
            return self
        if self._unread is None:
            self._unread = self._finished(self.recipe.head.deferred())
        return self._unread

    def _finished(self, logits: Tensor) -> Tensor:
        _, scale, cap = self.recipe
        logits = logits if scale == 1 else logits * scale
        logits = (logits if cap is None else logits.tanh() * cap).to(self.dtype)
        return logits.flatten(0, -2) if self.is_flat else logits

    def values(self) -> Tensor:
        if torch.compiler.is_compiling():
            return self._finished(self.recipe.head.logits())
        return read(self)

    def float(self) -> "TracedLogits":
        return TracedLogits(self.recipe.head, self.recipe, torch.float32, self.is_flat)

    def view(self, *shape: Any) -> Any:
        if shape == (-1, self.recipe.shape()[1]):
            return TracedLogits(self.recipe.head, self.recipe, self.dtype, True)
        return self.values().view(*shape)

    def __mul__(self, other: Any) -> Any:
        scaled = self._with(self.recipe.times(other)) if type(other) in (int, float) else None
        return self.values() * other if scaled is None else scaled

    def __truediv__(self, other: Any) -> Any:
        return self * (1 / other) if type(other) in (int, float) else self.values() / other

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.values(), name)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, result = kwargs or {}, None
        if func is torch.tanh and not kwargs:
            result = args[0]._with(args[0].recipe.tanh())
        if func is F.cross_entropy and len(args) == 2 and _is_flat(args[0]):
            result = args[0].recipe.loss(args[1], args[0].dtype, kwargs)
        if result is not None:
            return result
        return func(*map(_values, args), **{name: _values(x) for name, x in kwargs.items()})

    def __reduce__(self) -> Any:
        return self.values().__reduce_ex__(2)


def _is_flat(value: Any) -> bool:
    return isinstance(value, TracedLogits) and value.is_flat


def _values(value: Any) -> Any:
    return value.values() if isinstance(value, TracedLogits) else value


def _forwarded(name: str) -> Any:
    return lambda self, *others: getattr(self.values(), name)(*others)


for _name in ("add", "radd", "sub", "rsub", "rmul", "neg", "matmul", "getitem"):
    setattr(TracedLogits, f"__{_name}__", _forwarded(f"__{_name}__"))


def traced_output(output: Any) -> Any:
    fields = dict(output.items())
    if not isinstance(logits := fields.get("logits"), TracedLogits):
        return output
    if type(output) not in _READING:
        return type(output)(**{**fields, "logits": logits.values()})
    logits.recipe.head.keep()
    return _READING[type(output)](**fields)
