"""An output's shape, dtype and layout, which every route to a result must agree on."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Output(NamedTuple):
    shape: Sequence[int]
    dtype: torch.dtype
    # The dimensions from the slowest in memory to the fastest; None for contiguous.
    order: Sequence[int] | None = None

    def empty(self, device: torch.device) -> Tensor:
        if self.order is None:
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        return torch.empty_permuted(self.shape, [*self.order], dtype=self.dtype, device=device)

    def laid_out(self, result: Tensor) -> Tensor:
        """`result` with this layout: itself if it has it already."""
        if self.order is None:
            return result.contiguous()
        in_memory_order = result.permute(*self.order)
        if in_memory_order.is_contiguous():
            return result
        inverse = sorted(range(len(self.order)), key=self.order.__getitem__)
        return in_memory_order.contiguous().permute(inverse)


# What an op returns in place of a result that is not wanted.
NOTHING = Output((0,), torch.float32)


def layout_like(models: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype) -> Output:
    """In the order of the first model that has the whole shape and repeats nothing.

    This keeps a channels-last input channels-last. `empty_laid_out_like` in bindings/layout.h is
    the same rule.
    """
    for model in models:
        strides = model.stride()
        if tuple(model.shape) != tuple(shape):
            continue
        if model.is_contiguous():
            break
        if not any(stride == 0 and size > 1 for size, stride in zip(shape, strides, strict=True)):
            return Output(shape, dtype, sorted(range(len(shape)), key=lambda dim: -strides[dim]))
    return Output(shape, dtype)
