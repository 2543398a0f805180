"""A gated MLP as one autograd node, which does not keep the gate's result.

The backward pass reads both factors of the gate anyway, and writes their product out again for the
last weight's gradient. That saves about a fifth of a transformer layer's activations.
"""

from typing import Any

import torch
from torch import Tensor

from . import _checks
from ._paired_products import input_gradient
from .elementwise import GATE_VALUE_BACKWARD
from .matmul import GATED_LINEAR, GATED_LINEAR_KEEPING, LINEAR, MATMUL_BACKWARD


def _product(left: Tensor, right: Tensor) -> Tensor:
    return MATMUL_BACKWARD.call(left, right, None, None)


def _in_steps(
    input: Tensor, gate: Tensor, up: Tensor, down: Tensor, residual: Any, activation: str
) -> Tensor:
    hidden = GATED_LINEAR.call(input, gate, up, activation, None)
    return LINEAR.call(hidden, down, None, None, residual, None)


class _GatedMlp(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        input: Tensor,
        gate: Tensor,
        up: Tensor,
        down: Tensor,
        residual: Any,
        name: str,
    ) -> Tensor:
        hidden, factors = GATED_LINEAR_KEEPING.call(input, gate, up, name, None)
        context.save_for_backward(input, gate, up, down, factors)
        context.activation = name
        return LINEAR.call(hidden, down, None, None, residual, None)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        input, gate, up, down, factors = context.saved_tensors
        wanted, name = context.needs_input_grad, context.activation
        of_residual = grad if wanted[4] else None
        if torch.is_grad_enabled():  # the kept factors have no history, which is then needed
            tensors = [x.view_as(x) for x in (input, gate, up, down)]
            leaves = [x for x in tensors if x.requires_grad]
            output = _in_steps(*tensors, None, name)  # type: ignore[call-arg]
            found = iter(torch.autograd.grad(output, leaves, grad, create_graph=True))
            return *(next(found) if x.requires_grad else None for x in tensors), of_residual, None
        rows, grads = input.flatten(0, -2), grad.flatten(0, -2)
        of_gate, of_up, hidden = GATE_VALUE_BACKWARD.call(
            _product(grads, down), *factors.flatten(1, -2), name, None
        )
        of_down = _product(grads.T, hidden)
        del hidden
        return (
            input_gradient(of_up, up, of_gate, gate).view(input.shape) if wanted[0] else None,
            _product(of_gate.T, rows) if wanted[1] else None,
            _product(of_up.T, rows) if wanted[2] else None,
            *(of_down, of_residual, None),
        )


def gated_mlp(
    input: Tensor, gate: Tensor, up: Tensor, down: Tensor, residual: Tensor | None, activation: str
) -> Tensor:
    """`linear(gated_linear(input, gate, up), down) + residual`. A residual is like the result."""
    trains = torch.is_grad_enabled() and down.requires_grad
    if _checks.is_transformed() or input.dim() < 2 or not trains:
        return _in_steps(input, gate, up, down, residual, activation)
    if not _checks.is_autocast(input):
        return _GatedMlp.apply(input, gate, up, down, residual, activation)
    dtype = _checks.product_dtype(input)
    tensors = (x.to(dtype) for x in (input, gate, up, down))
    with torch.autocast(input.device.type, enabled=False):
        output = _GatedMlp.apply(*tensors, None, activation)
    return output if residual is None else residual + output
