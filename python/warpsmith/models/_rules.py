"""What a family file declares: for each exact type, the `forward` that stands in for its own."""

import functools
import inspect
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from ._patching import as_forward

# An attribute of a model whose loss is fused.
FUSES_LOSS = "_warpsmith_fuses_loss"
_MAJOR_VERSIONS = {"transformers": "5", "timm": "1"}


@dataclass(frozen=True)
class Rule:
    """`arguments` and `children` are those of the code that `forward` was written against. If a
    release of the library changes either, the module may mean something else, and is left.
    """

    types: Sequence[str]
    forward: Callable[..., Any]
    gives: str | Callable[[Any], str]
    arguments: str | None = None
    children: Collection[str] | None = None
    # Why this instance should be left, or None.
    refusal: Callable[[Any], str | None] = lambda _: None
    # How to overcome that refusal, where it costs time.
    remedy: str | None = None
    # Its `forward` is then a function that makes one for a class, whose signature callers read.
    is_loss: bool = False
    # What keeps such a model's loss from being fused just now, or None.
    obstacle: Callable[[Any], str | None] = lambda _: None
    # It follows whatever `forward` the class has, so a patch on the class is no reason to leave it.
    is_recorded: bool = False

    def __post_init__(self) -> None:
        if not self.is_loss:
            as_forward(self.forward)

    def reason_to_leave(self, module: nn.Module) -> str | None:
        return self.reason_of_release(module) or self.refusal(module)

    def reason_of_release(self, module: nn.Module) -> str | None:
        if self.arguments is not None and _arguments_of(type(module).forward) != self.arguments:
            return "its `forward` takes other arguments than in the releases that are known"
        if self.children is not None and (unknown := set(module._modules) - set(self.children)):
            return f"it has parts that are not known: {', '.join(sorted(unknown))}"
        return None


@functools.cache
def _arguments_of(forward: Callable[..., Any]) -> str:
    names = list(inspect.signature(forward).parameters)[1:]
    # transformers has renamed this one.
    return " ".join(names).replace("past_key_values", "cache")


def release_refusal(package: str) -> str | None:
    """Why nothing from this imported library should be touched, or None."""
    version = getattr(sys.modules.get(package), "__version__", "")
    known = _MAJOR_VERSIONS.get(package)
    if known is None or version.partition(".")[0] == known:
        return None
    return f"{package} is at version {version}, and only {known}.x is known"
