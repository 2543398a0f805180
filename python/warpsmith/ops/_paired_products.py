"""The sum of two products, in as few passes over the result as the GPU allows.

On Hopper the second, often thin, is more steps of the first's kernel. Elsewhere it is computed
first, and is the addend of that kernel's epilogue. All tensors are matrices.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .matmul import EXTENDED_LINEAR, LINEAR, MATMUL_BACKWARD, any_linear
from .quantized import QuantizedWeight
from .quantized_linear import QUANTIZED_BACKWARD

Weight = Tensor | QuantizedWeight

# Fewer rows are bound by reading the weight, which other kernels do faster.
_FEWEST_ROWS = 17
# From here on, writing a quantised weight out takes less time than unpacking it in every tile.
_FEWEST_ROWS_TO_UNPACK = 2048


def joined(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """As `torch.cat`, but a single tensor is not copied."""
    return tensors[0] if len(tensors) == 1 else torch.cat(tuple(tensors), dim)


def _matrices(rows: Tensor, thin: Tensor, *weights: Weight) -> list[Tensor] | None:
    """The weights, if `_extended_linear` should try them."""
    is_plain = all(isinstance(x, Tensor) for x in weights)
    has_rows = rows.shape[0] >= (_FEWEST_ROWS if is_plain else _FEWEST_ROWS_TO_UNPACK)
    fits = thin.dtype is rows.dtype and (rows.element_size() == 2 or not rows.is_cuda)
    if torch.is_grad_enabled() or not (has_rows and fits):
        return None
    return [x if isinstance(x, Tensor) else x.dequantize(rows.dtype) for x in weights]


def linear(rows: Tensor, weight: Weight, bias: Any, residual: Any, thin: Tensor, b: Any) -> Tensor:
    """`rows @ weight.T + bias + residual + thin @ b.T`"""
    if b is None:
        return any_linear(rows, weight, bias, residual=residual)
    if plain := _matrices(rows, thin, weight):
        options = bias, residual, None, None, None, False, None
        if found := EXTENDED_LINEAR.attempt(rows, plain[0], thin, b, *options):
            return found[0]  # type: ignore[no-any-return]
        weight = plain[0]
    addend = LINEAR.call(thin, b, None, None, residual, None).to(rows.dtype)
    return any_linear(rows, weight, bias, residual=addend)


def gated_linear(
    rows: Tensor, weights: Any, thin: Tensor, bs: Any, activation: str, *, keep: bool
) -> Any:
    """The gate's result and, if kept, its two factors; or None if no kernel does that at once."""
    if not (plain := _matrices(rows, thin, *weights)):
        return None
    # Each B is as wide as both, with zeros beside the other's columns.
    gate_b, up_b = torch.block_diag(  # type: ignore[no-untyped-call]
        *(thin.new_empty(len(plain[0]), 0) if b is None else b for b in bs)
    ).chunk(2)
    options = None, None, plain[1], up_b, activation, keep, None
    return EXTENDED_LINEAR.attempt(rows, plain[0], thin, gate_b, *options)


def times_weight(grad: Tensor, weight: Weight, addend: Tensor) -> Tensor:
    """`grad @ weight + addend`"""
    if not isinstance(weight, Tensor) and len(grad) >= _FEWEST_ROWS_TO_UNPACK:
        weight = weight.dequantize(grad.dtype)
    if isinstance(weight, Tensor):
        return MATMUL_BACKWARD.call(grad, weight, addend, None)
    stored = weight.codes, weight.groups, weight.bits, weight.group_size, weight.in_features
    if weight.order is None:
        return QUANTIZED_BACKWARD.call(grad, *stored, addend, None)
    return addend.index_add(-1, weight.order, QUANTIZED_BACKWARD.call(grad, *stored, None, None))


def input_gradient(grad: Tensor, weight: Weight, left: Tensor, right: Tensor) -> Tensor:
    """`grad @ weight + left @ right`"""
    if plain := _matrices(grad, left, weight):
        options = None, None, None, None, None, False, None
        if found := EXTENDED_LINEAR.attempt(grad, plain[0].t(), left, right.t(), *options):
            return found[0]  # type: ignore[no-any-return]
        weight = plain[0]
    return times_weight(grad, weight, (left @ right).to(grad.dtype))
