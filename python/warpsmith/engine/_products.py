"""The products of one input in a decoding step, with as much around them as a kernel takes."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..models import _fp8
from ..ops import decoding
from ..ops._rounding import FP8, FP8_BLOCK
from ..ops.decoding import Epilogue, Prologue, Weights
from ..ops.fp8 import Fp8, Source, fp8_linear, to_fp8
from ._deferred import plain, prologue_for

# Each layer's tensor or `QuantizedWeight`, and its bias.
Layers = Sequence[tuple[Any, Tensor | None]]


def _weights_of(layers: Layers) -> Weights | None:
    """If the layers are of one kind."""
    parts, biases = [x for x, _ in layers], [x for _, x in layers if x is not None]
    if len(biases) not in (0, len(layers)):
        return None
    if all(isinstance(x, Tensor) for x in parts):
        return Weights(parts, (), biases)
    if any(isinstance(x, Tensor) or x.order is not None for x in parts):
        return None
    if not all(map(parts[0].is_like, parts)):
        return None
    format = parts[0].bits, parts[0].group_size
    return Weights([x.codes for x in parts], [x.groups for x in parts], biases, *format)


def _in_fp8(value: Tensor, layers: Layers, epilogue: Epilogue) -> list[Tensor] | None:
    """The kernel of the norm rounds the input, once for all the layers."""
    first, is_biased = layers[0][0], layers[0][1] is not None
    by_row = first.groups.shape[1] == 1
    if not (by_row or first.group_size == FP8_BLOCK) or first.in_features % 8:
        return None
    if value.dtype.itemsize != 2 or (epilogue.gated and (is_biased or first.shape[0] % 8)):
        return None
    input, prologue, _ = prologue_for(value)
    if prologue.skip is not None:
        input, prologue = plain(value), Prologue()
    rounded, _ = to_fp8(
        Source([input.flatten(0, -2)], norm=prologue.norm), "row" if by_row else "run"
    )
    weights, (activation, gated, residual) = [Fp8.of(x) for x, _ in layers], epilogue
    if gated:
        return [fp8_linear(rounded, weights, input.dtype, None, activation)]
    return [
        fp8_linear(rounded, [weight], input.dtype, bias, activation, residual)
        for weight, (_, bias) in zip(weights, layers, strict=True)
    ]


def _side_by_side(value: Tensor, weights: Weights, epilogue: Epilogue) -> Sequence[Tensor] | None:
    input, prologue, pending = prologue_for(value)
    results = decoding.project(input.flatten(0, -2), weights, prologue, epilogue)
    if results is None:
        return None
    if pending is not None:
        pending.value = results[1].view(input.shape)
    widths = [len(x) for x in weights.values]
    return results[:1] if epilogue.gated or len(widths) == 1 else results[0].split(widths, -1)


def project(value: Tensor, layers: Layers, epilogue: Epilogue) -> list[Tensor] | None:
    """Each layer's result, or one if they are gated. None if no kernel takes them together."""
    if value.dim() < 2 or (weights := _weights_of(layers)) is None:
        return None
    outputs = _side_by_side(value, weights, epilogue)
    if outputs is None and weights.values[0].dtype == FP8 and _fp8.has_products(value.device):
        outputs = _in_fp8(value, layers, epilogue)
    if outputs is None and (computed := plain(value)) is not value:
        # With many rows the norm is a kernel of its own.
        outputs = _side_by_side(computed, weights, epilogue)
    return None if outputs is None else [x.unflatten(0, value.shape[:-1]) for x in outputs]
