"""How `optimize` treats a kind of module: the `forward` that it gets, and when it gets none."""

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# An attribute of a model whose loss is fused.
FUSES_LOSS = "_warpsmith_fuses_loss"
NO_WORK = "it does next to no work of its own"
_MAJOR_VERSIONS = {"transformers": "5", "timm": "1"}


@dataclass(frozen=True)
class Rule:
    forward: Callable[..., Any]
    gives: Callable[[Any], str]
    # Why this instance should be left, or None.
    refusal: Callable[[Any], str | None] = lambda _: None
    # It follows whatever `forward` the class has, so a patch on the class is no reason to leave it.
    is_recorded: bool = False
    is_loss: bool = False
    # What keeps such a model's loss from being fused just now, or None.
    obstacle: Callable[[Any], str | None] = lambda _: None


def release_refusal(package: str) -> str | None:
    """Why nothing from this imported library should be touched, or None."""
    version = getattr(sys.modules.get(package), "__version__", "")
    known = _MAJOR_VERSIONS.get(package)
    if known is None or version.partition(".")[0] == known:
        return None
    return f"{package} is at version {version}, and only {known}.x is known"


def with_transformers(name: str) -> Any:
    """That module of this package, unless transformers is not in use or of an unknown release."""
    if "transformers.modeling_utils" not in sys.modules or release_refusal("transformers"):
        return None
    return importlib.import_module(f"{__package__}.{name}")
