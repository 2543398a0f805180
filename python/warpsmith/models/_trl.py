"""TRL's trainers, which load a reference model and put a fused head of their own into each model.

They offer no hook for either. But each ends by tagging its model, and an optimised model's
`add_model_tags` then adjusts the trainer that has called it. If TRL changes, it is only slower.
"""

import functools
import inspect
import itertools
import sys
import traceback
import weakref
from collections.abc import Callable
from types import FrameType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from .. import _backend
from ..ops._checks import product_dtype
from ..ops.linear_log_probs import SUMMARISED_LOG_PROBS, RowSummary

TAGGING = "add_model_tags"

_HEAD = "_ChunkedLogProbFunction"
_PARAMETERS = (
    "ctx hidden weight bias targets temperature chunk_size final_logit_softcapping logit_scale"
    " outputs support_ids score_ids vocab_size"
)
_OPTIONAL_OUTPUTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
_OUR_OUTPUTS = {"log_probs", "entropy", "mean_logits", "is_top1"}


class _Head:
    """Stands in for TRL's autograd function, for as long as the model is optimised."""

    def __init__(self, theirs: Any, model: nn.Module) -> None:
        self._theirs, self._model = theirs, weakref.ref(model)

    def _ours(self, hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, *rest: Any) -> Any:
        temperature, _, softcap, scale, outputs, *restrictions = rest
        model, dtype = self._model(), product_dtype(hidden)
        is_faster = (hidden.is_cuda and dtype.itemsize == 2) or _backend.current() == "reference"
        if not (is_faster and model is not None and TAGGING in vars(model)):
            return None
        if any(x is not None for x in restrictions) or not (scale > 0 and temperature > 0):
            return None
        if any(x is not None and product_dtype(x) is not dtype for x in (weight, bias)):
            return None
        options = float(temperature), float(scale), softcap, -100, None
        if not (found := SUMMARISED_LOG_PROBS.attempt(hidden, weight, targets, bias, *options)):
            return None
        rows = RowSummary(*found[2].unbind(-1))
        named = {"entropy": found[1], "mean_logits": rows.mean, "is_top1": rows.is_likeliest > 0}
        return found[0], *(named[x] if x in outputs else None for x in _OPTIONAL_OUTPUTS), None

    def apply(self, *arguments: Any) -> Any:
        return self._ours(*arguments) or self._theirs.apply(*arguments)


def _fused_forward(model: nn.Module) -> Any:
    """TRL's, if its head is the one that we know, and is asked for nothing that ours lacks."""
    function = getattr(vars(model).get("forward"), "__func__", None)
    head = getattr(function, "__globals__", {}).get(_HEAD)
    if not inspect.isfunction(function) or not isinstance(head, type):
        return None
    parameters = inspect.signature(head.forward).parameters  # type: ignore[attr-defined]
    if (
        list(parameters) != _PARAMETERS.split()
        or parameters["outputs"].default != _OPTIONAL_OUTPUTS
    ):
        return None
    outputs = inspect.getclosurevars(function).nonlocals.get("outputs")
    return function if isinstance(outputs, tuple) and set(outputs) <= _OUR_OUTPUTS else None


def _swap_head(model: nn.Module, function: Any) -> None:
    scope = {**function.__globals__, _HEAD: _Head(function.__globals__[_HEAD], model)}
    twin = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(twin, function)
    vars(model)["forward"] = MethodType(twin, model)


def _is_trls(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("trl.")


def is_calling() -> bool:
    """Whether the nearest caller outside warpsmith is TRL."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    others = (x for x in frames if not str(x.f_globals.get("__name__")).startswith("warpsmith."))
    return any(map(_is_trls, itertools.islice(others, 1)))


def adjust_trainer(
    caller: FrameType, model: nn.Module, optimize: Callable[[nn.Module], Any]
) -> None:
    """`caller` is the frame that has asked for the tags."""
    if not _is_trls(caller) or caller.f_code.co_name != "__init__":
        return
    models = [model]
    if isinstance(reference := getattr(caller.f_locals.get("self"), "ref_model", None), nn.Module):
        models.append(reference if TAGGING in vars(reference) else optimize(reference))
    # Both or neither, so that equal weights give equal log-probabilities.
    forwards = list(map(_fused_forward, models))
    for each, forward in zip(models, forwards, strict=True) if all(forwards) else ():
        _swap_head(each, forward)
