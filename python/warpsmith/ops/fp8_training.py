"""Linear layers whose three products are in fp8, with 16-bit weights and gradients.

Activations and gradients have a scale for each 1×128, and weights one for each 128×128. The tensor
cores need K contiguous, so the kernel that rounds a matrix also writes the transposed copy that the
backward pass needs. A layer keeps only that copy of its input. Weights are rounded again in the
backward pass, which costs less than keeping them would.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import _checks
from .fp8 import Fp8, Source, fp8_linear, to_fp8


def _rounded_input(source: Source, is_kept: bool) -> tuple[Fp8, Fp8]:
    """Transposed, it is the second operand of the weight's gradient, and so is in blocks."""
    return to_fp8(source, "run", "block" if is_kept else None)


def _times_weight(input: Fp8, weight: Tensor, bias: Any = None, residual: Any = None) -> Tensor:
    rounded, _ = to_fp8(Source([weight]), "block")
    return fp8_linear(input, [rounded], weight.dtype, bias, None, residual)


def _gradients(
    grad: Source, input: Fp8, weight: Tensor, wanted: Sequence[bool], addend: Tensor | None = None
) -> tuple[Tensor | None, Tensor | None]:
    """Of the input, added to `addend`, and of the weight. `input` is the transposed copy."""
    rows, columns = to_fp8(grad, "run", "run" if wanted[1] else None)
    of_weight = fp8_linear(columns, [input], weight.dtype) if wanted[1] else None
    if not wanted[0]:
        return None, of_weight
    _, transposed = to_fp8(Source([weight]), "block", "block")
    return fp8_linear(rows, [transposed], weight.dtype, residual=addend), of_weight


class _Linears(torch.autograd.Function):
    """`layers` has each one's weight and bias. A residual is for a single layer."""

    @staticmethod
    def forward(context: Any, input: Tensor, residual: Any, *layers: Any) -> tuple[Tensor, ...]:
        rounded, kept = _rounded_input(Source([input]), any(context.needs_input_grad[2::2]))
        context.save_for_backward(*kept, *layers[::2])
        pairs = zip(layers[::2], layers[1::2], strict=True)
        return tuple(_times_weight(rounded, weight, bias, residual) for weight, bias in pairs)

    @staticmethod
    @once_differentiable
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        codes, scales, *weights = context.saved_tensors
        wanted, of_input, of_layers = context.needs_input_grad, None, []
        for i, (grad, weight) in enumerate(zip(grads, weights, strict=True)):
            of_input, of_weight = _gradients(
                Source([grad]), Fp8(codes, scales), weight, (wanted[0], wanted[2 + 2 * i]), of_input
            )
            of_layers += [of_weight, grad.sum(0) if wanted[3 + 2 * i] else None]
        return of_input, grads[0] if wanted[1] else None, *of_layers


class _GatedMlp(torch.autograd.Function):
    """The gate and its gradients are computed by the kernels that round them, and never stored."""

    @staticmethod
    def forward(
        context: Any,
        input: Tensor,
        residual: Any,
        gate: Tensor,
        up: Tensor,
        down: Tensor,
        name: str,
    ) -> Tensor:
        wanted = context.needs_input_grad
        rounded, kept_input = _rounded_input(Source([input]), wanted[2] or wanted[3])
        factors = _times_weight(rounded, gate), _times_weight(rounded, up)
        hidden, kept_hidden = _rounded_input(Source(factors, name), wanted[4])
        context.save_for_backward(gate, up, down, *factors, *kept_input, *kept_hidden)
        context.activation = name
        return _times_weight(hidden, down, None, residual)

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, down, gates, ups, *kept = context.saved_tensors
        input, hidden = Fp8(*kept[:2]), Fp8(*kept[2:])
        wanted, name = context.needs_input_grad, context.activation
        of_hidden, of_down = _gradients(Source([grad]), hidden, down, (True, wanted[4]))
        assert of_hidden is not None
        of_gates, of_ups = Source([gates, ups, of_hidden], name), Source([gates, of_hidden], name)
        of_input, of_gate = _gradients(of_gates, input, gate, (wanted[0], wanted[2]))
        of_input, of_up = _gradients(of_ups, input, up, (wanted[0], wanted[3]), of_input)
        return of_input, grad if wanted[1] else None, of_gate, of_up, of_down, None


def _apply(function: Any, input: Tensor, residual: Tensor | None, *rest: Any) -> list[Tensor]:
    """On matrices of the product's dtype. A residual is like the result, or is added afterwards."""
    dtype = _checks.product_dtype(input)
    cast = [x.to(dtype) if isinstance(x, Tensor) else x for x in (input, *rest)]
    fused = residual if residual is not None and residual.dtype == dtype else None
    rows = [x if x is None else x.reshape(-1, x.shape[-1]) for x in (cast[0], fused)]
    with torch.autocast(input.device.type, enabled=False):
        results = function.apply(*rows, *cast[1:])
    results = [results] if isinstance(results, Tensor) else results
    outputs = [x.view(*input.shape[:-1], x.shape[1]) for x in results]
    return outputs if fused is residual else [outputs[0] + residual]


def linears(input: Tensor, layers: Sequence[Any], residual: Tensor | None = None) -> list[Tensor]:
    """`layers` has each one's weight and bias. They share one rounding of the input."""
    return _apply(_Linears, input, residual, *layers)


def gated_mlp(
    input: Tensor, gate: Tensor, up: Tensor, down: Tensor, residual: Tensor | None, activation: str
) -> Tensor:
    """`linear(gated_linear(input, gate, up), down) + residual`"""
    return _apply(_GatedMlp, input, residual, gate, up, down, activation)[0]
