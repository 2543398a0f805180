"""The samples, tolerances and benchmarks of transpose."""

import torch

from ..ops._checks import FLOAT_DTYPES
from ..ops.transpose import TRANSPOSE, transpose
from .spec import Case, Family, Sample, SizeOption, Spec, any_shape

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
            TRANSPOSE,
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
