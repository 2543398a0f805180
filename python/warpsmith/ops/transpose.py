"""Transposition as a copy."""

import torch
from torch import Tensor

from . import _checks
from ._op import Op
from ._outputs import Output
from ._pytorch_calls import takes_calls_of
from .spec import FLOAT_DTYPES, Case, Family, Sample, SizeOption, Spec, any_shape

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
    return _TRANSPOSE.call(input, dim0, dim1, variant)


def _describe(input: Tensor, dim0: int, dim1: int) -> Output:
    _checks.tensor("input", input)
    first, second = _checks.dim("dim0", dim0, input), _checks.dim("dim1", dim1, input)
    swapped = {first: second, second: first}
    return Output([input.shape[swapped.get(dim, dim)] for dim in range(input.dim())], input.dtype)


_TRANSPOSE = Op(
    "transpose(Tensor input, int dim0=-2, int dim1=-1, *, str? variant=None) -> Tensor",
    _describe,
    lambda x, dim0, dim1: x.transpose(dim0, dim1).clone(memory_format=torch.contiguous_format),
    _VARIANTS,
)

_SHAPES = [
    (4096, 4096),
    (8191, 8193),
    (8200, 8208),
    (2670, 50257),
    (3, 2**24),
    (2**24, 3),
    (2**22, 8),
    (100, 2**19 + 1),
]

FAMILY = Family(
    "transpose",
    specs=[
        Spec(
            _TRANSPOSE,
            transpose,
            [
                Sample((), dim0=0, dim1=-1),
                Sample((0, 4)),
                Sample((1, 9)),
                Sample((272, 400)),
                Sample((3, 160, 48)),
                Sample((67, 131)),
                Sample((2, 301, 139)),
                Sample((5001, 3)),
                Sample((2064, 8)),
                Sample((61, 333)),
                Sample((2, 7, 5, 12), dim0=1, dim1=2),
                Sample((2, 5, 333)),
                Sample((300, 3, 4)),
                Sample((70, 23, 19)),
                Sample((2, 7, 5, 32), dim0=1, dim1=2),
                Sample((48, 3, 32), dim0=2, dim1=0),
            ],
            flops_per_element=0,
            dtypes=(*FLOAT_DTYPES, torch.uint8, torch.int64),
        )
    ],
    cases=[
        Case("transpose", Sample((16384, 8192)), bar=1.08),
        Case("transpose", Sample((8192, 8192)), torch.float32, bar=1.0),
    ],
    sweep=[
        *(any_shape("transpose", Sample(shape)) for shape in _SHAPES),
        any_shape("transpose", Sample((8191, 8193)), torch.float32),
        any_shape("transpose", Sample((16384, 16384)), torch.uint8),
        any_shape("transpose", Sample((2**20, 47))),
        any_shape("transpose", Sample((65536, 32, 32))),
        any_shape("transpose", Sample((4096, 197, 64))),
        any_shape("transpose", Sample((30000, 47, 47))),
        any_shape("transpose", Sample((1024, 2048, 49))),
        *(any_shape("transpose", Sample((16, 2048, 32, n), dim0=1, dim1=2)) for n in (100, 128)),
    ],
    ladder=[Case("transpose", Sample((8192, 8192)), torch.float32)],
    size_option=SizeOption(
        "--transpose", ["ROWS", "COLUMNS"], lambda *shape: [Case("transpose", Sample(shape))]
    ),
)
