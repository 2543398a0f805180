"""What the specs of ops that sum products share, to bound their errors."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .spec import EPS32


def sum_error(total: Tensor, magnitudes: Tensor, terms: float) -> Tensor:
    """Of a float32 sum. Where its terms cancel, so do most of their roundings; where the sum only
    grows, every addition may round the same way.
    """
    return EPS32 * (8 * magnitudes + terms / 4 * total.abs())


def gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor
) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        return list(torch.autograd.grad(function(*leaves), leaves, grad))
