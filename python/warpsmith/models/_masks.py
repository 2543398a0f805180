"""Our entry among transformers' mask functions. It is that of "sdpa", except for a packed batch."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.utils import is_tracing

from ._packed_mask import Packing
from ._patching import is_original

_HOME = "transformers.masking_utils"
_CAUSAL, _WINDOW = "causal_mask_function", "sliding_window_overlay"
_PACKED = "packed_sequence_mask_function"
# The variables that hold the conditions within. Positions in place of indices change neither
# causality nor a window within one sample.
_WRAPPERS = {"and_masks": "mask_functions", "remap_positions_for_packed_sequence": "mask_function"}


def _conditions(function: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each that a mask function requires, by its maker's name and with its variables."""
    if not inspect.isfunction(function) or function.__globals__["__name__"] != _HOME:
        yield "", {}
        return
    name = function.__qualname__.partition(".")[0]
    variables = dict(inspect.getclosurevars(function).nonlocals)
    if (inner := variables.get(_WRAPPERS.get(name, ""))) is None:
        yield name, variables
        return
    for part in inner if isinstance(inner, tuple) else [inner]:
        yield from _conditions(part)


def make_mask(*args: Any, **options: Any) -> Any:
    make = functools.partial(ALL_MASK_ATTENTION_FUNCTIONS["sdpa"], *args, **options)
    if torch.compiler.is_compiling() or options.get("attention_mask") is not None:
        return make()
    conditions = list(_conditions(options.get("mask_function")))
    names, found = sorted(name for name, _ in conditions), dict(conditions)
    if names not in ([_CAUSAL, _PACKED], [_CAUSAL, _PACKED, _WINDOW]):
        return make()
    samples = found[_PACKED].get("packed_sequence_mask")
    window = found[_WINDOW].get("sliding_window", 0) if _WINDOW in found else None
    shapes = {(options.get("batch_size"), options.get(x)) for x in ("q_length", "kv_length")}
    is_known = type(samples) is Tensor and shapes == {tuple(samples.shape)}
    is_known = is_known and (window is None or (type(window) is int and window > 0))
    if not (is_known and is_original(make.func)) or is_tracing(samples):
        return make()
    return Packing(samples, window, make).as_mask()  # type: ignore[arg-type]
