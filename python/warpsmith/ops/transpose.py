"""Transposition as a copy."""

import torch
from torch import Tensor

from . import _checks
from ._op import Op
from ._outputs import Output
from ._pytorch_calls import takes_calls_of

_VARIANTS = {
    "naive": "coalesced reads, scattered writes",
    "shared": "a tile turned in shared memory, with 32-way bank conflicts",
    "padded": "a word of padding a row, and no conflicts",
    "swizzled": "16-byte vectors on both sides, with a swizzle in place of padding",
    "staggered": "vectors at odd sizes too: each column of a tile starts on a sector",
    "narrow": "one short side, such as an image's channels",
    "batched": "many small matrices of odd sizes, a few whole ones a block",
    "gather": "whole rows change places, or the matrices are tiny",
}


@takes_calls_of(torch.transpose)
def transpose(
    input: Tensor, dim0: int = -2, dim1: int = -1, *, variant: str | None = None
) -> Tensor:
    """A contiguous copy with two dimensions swapped, for any dtype of 1, 2, 4 or 8 bytes."""
    return TRANSPOSE.call(input, dim0, dim1, variant)


def _describe(input: Tensor, dim0: int, dim1: int) -> Output:
    _checks.tensor("input", input)
    first, second = _checks.dim("dim0", dim0, input), _checks.dim("dim1", dim1, input)
    swapped = {first: second, second: first}
    return Output([input.shape[swapped.get(dim, dim)] for dim in range(input.dim())], input.dtype)


TRANSPOSE = Op(
    "transpose(Tensor input, int dim0=-2, int dim1=-1, *, str? variant=None) -> Tensor",
    _describe,
    lambda x, dim0, dim1: x.transpose(dim0, dim1).clone(memory_format=torch.contiguous_format),
    _VARIANTS,
)
