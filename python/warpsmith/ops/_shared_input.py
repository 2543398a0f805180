"""Linear layers of one input, such as attention's q, k and v, as one autograd node.

Autograd would write each layer's share of the input's gradient, and add them up pass by pass. Here
they are one sum of two products, which is one kernel on Hopper.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _checks, reduction
from ._paired_products import input_gradient, joined
from .matmul import LINEAR, MATMUL_BACKWARD

# With fewer elements in the input, a node in Python costs more time than the passes do.
_FEWEST_ELEMENTS = 2**23


def _sum_of_products(pairs: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Of each gradient and its weight. All but the widest are copied side by side."""
    widest, *others = sorted(pairs, key=lambda pair: -len(pair[1]))
    if not others:
        return MATMUL_BACKWARD.call(*widest, None, None)
    grads, weights = zip(*others, strict=True)
    return input_gradient(*widest, joined(grads, 1), joined(weights, 0))


class _Linears(torch.autograd.Function):
    """`layers` has each one's weight and bias."""

    @staticmethod
    def forward(context: Any, input: Tensor, *layers: Any) -> tuple[Tensor, ...]:
        context.set_materialize_grads(False)
        is_needed = any(context.needs_input_grad[1::2])
        context.save_for_backward(input if is_needed else None, *layers[::2])
        context.shape = input.shape
        pairs = zip(layers[::2], layers[1::2], strict=True)
        # A view that is made in here could not be changed in place.
        return tuple(LINEAR.call(input, *pair, None, None, None).detach() for pair in pairs)

    @staticmethod
    def backward(context: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        input, *weights = context.saved_tensors
        wanted, pairs = context.needs_input_grad, []
        rows = None if input is None else input.flatten(0, -2)
        of_layers: list[Tensor | None] = [None] * (2 * len(weights))
        for i, (given, weight) in enumerate(zip(grads, weights, strict=True)):
            if given is None:
                continue
            pairs.append((grad := given.flatten(0, -2), weight))
            if wanted[1 + 2 * i]:
                of_layers[2 * i] = MATMUL_BACKWARD.call(grad.T, rows, None, None)
            if wanted[2 + 2 * i]:
                of_layers[2 * i + 1] = reduction.sum(grad, 0)
        return _sum_of_products(pairs).view(context.shape) if pairs else None, *of_layers


def is_worth_sharing(input: Tensor, weights: Sequence[Any]) -> bool:
    """Whether the input's gradient is wanted, and the copies move less than the additions would."""
    is_wanted = input.requires_grad and torch.is_grad_enabled() and not _checks.is_transformed()
    if not (is_wanted and input.dim() > 1 and input.numel() >= _FEWEST_ELEMENTS):
        return False
    if not all(type(x) in (Tensor, torch.nn.Parameter) and x.dim() == 2 for x in weights):
        return False
    others, width = sorted(map(len, weights))[:-1], input.shape[-1]
    copied = 2 * sum(others) * (input.numel() // width + width) if len(others) > 1 else 0
    return copied < 4 * len(others) * input.numel()


def linears(input: Tensor, layers: Sequence[Any]) -> list[Tensor]:
    """`layers` has each one's weight and bias."""
    tensors = [x if x is None else x.to(_checks.product_dtype(x)) for x in (input, *layers)]
    with _checks.without_autocast(input):
        return list(_Linears.apply(*tensors))
