"""RMS norms and layer norms over the last dimension, however a model spells them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...ops._checks import is_autocast
from ...ops.norm import layer_norm, rms_norm
from .._recognize import INPUT, Expression, Recording

_CENTRED = ("sub", INPUT, ("mean", INPUT))


class Norm(NamedTuple):
    """`normalise(input) * (offset + weight) + bias`. The weight and the bias are given by name."""

    centres: bool
    eps: float
    weight: str | None
    offset: float
    bias: str | None
    dtype: torch.dtype  # of the result
    depends_on_autocast: bool

    def gives(self, _: nn.Module) -> str | None:
        return "layer_norm" if self.centres else "rms_norm"

    def __call__(self, module: Any, input: Tensor) -> Tensor:
        if self.depends_on_autocast and is_autocast(input):
            return type(module).forward(module, input)
        input = input.to(torch.promote_types(input.dtype, self.dtype))
        weight = None if self.weight is None else getattr(module, self.weight)
        bias = None if self.bias is None else getattr(module, self.bias)
        if not self.centres:
            shape = input.shape[-1:]
            return rms_norm(input, shape, weight, self.eps, weight_offset=self.offset).to(
                self.dtype
            )
        if weight is not None and self.offset:
            weight = weight.to(torch.promote_types(weight.dtype, torch.float32)) + self.offset
        return layer_norm(input, input.shape[-1:], weight, bias, self.eps).to(self.dtype)


def operands(expression: Expression, operation: str) -> Iterator[tuple[Expression, Expression]]:
    """Those of a sum or a product, in both orders."""
    if isinstance(expression, tuple) and expression[0] == operation:
        yield from (expression[1:], expression[:0:-1])


def _parameter(expression: Expression) -> str | None:
    is_parameter = isinstance(expression, tuple) and expression[0] == "parameter"
    return expression[1] if is_parameter else None


def _without_bias(expression: Expression) -> tuple[Expression, str | None]:
    sums = ((rest, _parameter(bias)) for rest, bias in operands(expression, "add"))
    return next(((rest, bias) for rest, bias in sums if bias), (expression, None))


def _without_scale(expression: Expression) -> tuple[Expression, str | None, float]:
    for rest, scale in operands(expression, "mul"):
        for weight, offset in ((scale, 0), *operands(scale, "add")):
            if _parameter(weight) and isinstance(offset, int | float):
                return rest, _parameter(weight), float(offset)
    return expression, None, 0.0


def match(recording: Recording, module: nn.Module) -> Norm | None:
    scaled, bias = _without_bias(recording.result)
    normed, weight, offset = _without_scale(scaled)
    shapes = {tuple(getattr(module, name).shape) for name in (weight, bias) if name}
    if recording.child_calls or shapes - {(recording.width,)}:
        return None
    for values, factor in operands(normed, "mul"):
        if not (isinstance(factor, tuple) and factor[0] == "rsqrt"):
            continue
        for variance, eps in operands(factor[1], "add"):
            is_known = values == _CENTRED or (values == INPUT and bias is None)
            if is_known and variance == ("mean", ("square", values)) and isinstance(eps, float):
                facts = recording.dtype, recording.depends_on_autocast
                return Norm(values == _CENTRED, eps, weight, offset, bias, *facts)
    return None
