"""Parts that are recognised by what they compute, in a model of any family.

A module with one input is recorded once for each class, dtype, rank and width, and whenever an
attribute or a function that it read has changed.
"""

import functools
import inspect
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from .._guards import Guards, Unrecognized
from .._patching import own_tensors
from .._recognize import Recording, record
from .._rules import Rule
from . import mlp, norm

# Past this many recordings of a class, something that it reads keeps changing.
_MOST_RECORDINGS = 64
_NO_PATTERN = "computes nothing that there is a pattern for"


class Part(Protocol):
    def gives(self, module: nn.Module, /) -> str | None:
        """What of ours it runs in this module, or None if that would gain nothing."""

    def __call__(self, module: nn.Module, input: Tensor, /) -> Tensor: ...


class _Finding(NamedTuple):
    input: tuple[torch.dtype, int, int]
    guards: Guards
    part: Part | None
    reason: str = _NO_PATTERN


_findings: dict[tuple[type, Any], list[_Finding]] = {}


def _find(module: nn.Module, input: tuple[torch.dtype, int, int]) -> _Finding:
    known = _findings.setdefault((type(module), type(module).forward), [])
    for finding in known:
        if finding.input == input and finding.guards.hold(module):
            return finding
    recording = Recording(width=input[2], forward=type(module).forward)
    if len(known) >= _MOST_RECORDINGS:
        return _Finding(input, recording.guards, None, "has changed too often")
    try:
        record(module, *input[:2], recording)
        part = norm.match(recording, module) or mlp.match(recording, module)
        finding = _Finding(input, recording.guards, part)
    except Unrecognized as unrecognized:
        finding = _Finding(input, recording.guards, None, str(unrecognized))
    known.append(finding)
    return finding


def _recognized(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    # Inductor fuses these parts itself, and Dynamo could not follow a recording.
    if len(args) == 1 and not kwargs and not torch.compiler.is_compiling():
        input = args[0]
        if type(input) is Tensor and input.dim() > 0 and not input.is_nested:
            part = _find(self, (input.dtype, input.dim(), input.shape[-1])).part
            if part is not None:
                return part(self, input)
    return type(self).forward(self, *args, **kwargs)


def _typical_finding(module: nn.Module) -> _Finding:
    tensors = [x for x in own_tensors(module) if x.is_floating_point() and x.dim() > 0]
    if tensors:
        return _find(module, (tensors[0].dtype, 3, tensors[0].shape[-1]))
    shape = getattr(module, "normalized_shape", None)
    return _find(module, (torch.float32, 3, shape[-1] if isinstance(shape, tuple) and shape else 8))


def _gives(module: nn.Module) -> str | None:
    part = _typical_finding(module).part
    return None if part is None else part.gives(module)


def _refusal(module: nn.Module) -> str | None:
    return None if _gives(module) else f"its `forward` {_typical_finding(module).reason}"


_RULE = Rule([], _recognized, lambda x: _gives(x) or "", refusal=_refusal, is_recorded=True)


@functools.cache
def rule_for(kind: Any) -> Rule | None:
    """For a class whose `forward` can be called with one tensor."""
    if kind.__module__.partition(".")[0] in ("torch", "warpsmith"):
        return None
    try:
        inspect.signature(kind.forward).bind(kind, None)
    except (TypeError, ValueError):
        return None
    return _RULE
