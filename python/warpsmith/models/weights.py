"""A linear layer as a recorded program has it, and its product.

A plain layer is its weight and its bias. One that is quantised, or that trains in fp8, is the
module itself in the weight's place.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..ops import _shared_input, fp8_training
from ..ops.elementwise import gelu, silu
from ..ops.matmul import LINEAR
from ..ops.quantized_linear import quantized_linear
from . import _fp8
from ._quantized_linear import QuantizedLinear


def resolved(weight: Any, bias: Tensor | None) -> tuple[Any, Tensor | None]:
    """The layer's tensor or `QuantizedWeight`, and its bias."""
    if isinstance(weight, Tensor) or weight is None:
        return weight, bias
    return weight.quantized if isinstance(weight, QuantizedLinear) else weight.weight, weight.bias


def is_fp8_layer(weight: Any) -> bool:
    return not (weight is None or isinstance(weight, Tensor | QuantizedLinear))


def outputs_of(weight: Any) -> int:
    return weight.shape[0] if isinstance(weight, Tensor) else weight.out_features


def _activated(sums: Tensor, activation: str | None) -> Tensor:
    if activation in (None, "relu"):
        return sums if activation is None else F.relu(sums)
    return (
        silu(sums)
        if activation == "silu"
        else gelu(sums, "none" if activation == "gelu" else "tanh")
    )


def linear(
    input: Tensor, layer: Any, bias: Any, activation: str | None = None, residual: Any = None
) -> Tensor:
    """It has an activation or a residual that is like the result, but not both."""
    if isinstance(layer, Tensor):
        return LINEAR.call(input, layer, bias, activation, residual, None)
    weight, bias = resolved(layer, bias)
    if isinstance(layer, QuantizedLinear):
        return quantized_linear(input, weight, bias, activation=activation, residual=residual)
    if not _fp8.can_multiply(input, weight):
        return LINEAR.call(input, weight, bias, activation, residual, None)
    return _activated(fp8_training.linears(input, (weight, bias), residual)[0], activation)


def linears(input: Tensor, *layers: Any) -> list[Tensor]:
    """Several layers of one input. Its gradient is summed once and, in fp8, it is rounded once."""
    if _shared_input.is_worth_sharing(input, layers[::2]):
        return _shared_input.linears(input, layers)
    pairs = list(zip(layers[::2], layers[1::2], strict=True))
    if all(map(is_fp8_layer, layers[::2])):
        tensors: list[Any] = [tensor for pair in pairs for tensor in resolved(*pair)]
        if _fp8.can_multiply(input, *tensors[::2]):
            return fp8_training.linears(input, tensors)
    return [linear(input, *pair) for pair in pairs]
