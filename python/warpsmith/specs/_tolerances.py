"""What several specs share, to bound their errors and to suit their inputs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..ops._checks import EPS32


def sum_error(total: Tensor, magnitudes: Tensor, terms: float) -> Tensor:
    """Of a float32 sum. Where its terms cancel, so do most of their roundings; where the sum only
    grows, every addition may round the same way.
    """
    return EPS32 * (8 * magnitudes + terms / 4 * total.abs())


def product_atol(product: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
    """Of a matrix product, which sums along the first input's rows."""
    magnitudes = product(*(tensor.abs() for tensor in inputs))
    return sum_error(product(*inputs), magnitudes, inputs[0].shape[-1])


def change_in_place(tensor: Tensor, change: Callable[[Tensor], object]) -> None:
    """Through the memory that it views, which keeps its layout even if it repeats elements."""
    change(tensor if tensor._base is None else tensor._base)


def gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor
) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        return list(torch.autograd.grad(function(*leaves), leaves, grad))
