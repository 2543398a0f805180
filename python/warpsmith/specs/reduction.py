"""The samples, tolerances and benchmarks of the reductions."""

from functools import partial

import torch
from torch import Tensor

from ..ops._checks import EPS32
from ..ops._op import Op
from ..ops.reduction import AMAX, ARGMAX, MEAN, SUM, amax, argmax, mean, sum
from .spec import Case, Evidence, Family, Sample, SizeOption, Spec, any_shape, rows_of


def _total_atol(op: Op, call: Evidence) -> Tensor:
    """A sum may cancel, but its roundings scale with its terms."""
    dim, keepdim = call.options.get("dim"), call.options.get("keepdim", False)
    magnitude: Tensor = op.reference(call.inputs[0].abs(), dim, keepdim, None)
    return 4 * EPS32 * magnitude


_ONE_DIM = [
    Sample(()),
    Sample((0, 3), dim=1),
    Sample((5, 1), dim=1),
    Sample((300_007,)),
    Sample((700, 3), dim=-1),
    Sample((300, 16), dim=1, keepdim=True),
    Sample((70, 197), dim=1),
    Sample((9, 4099), dim=1),
    Sample((3000, 48), dim=0),
    Sample((1100, 47), dim=0),
    Sample((40, 13, 5), dim=1),
    Sample((2, 3, 4099), dim=1),
    Sample((33, 47), keepdim=True),
]
_SEVERAL_DIMS = [
    *_ONE_DIM,
    Sample((6, 5, 7, 7), dim=(0, 2, 3)),
    Sample((90, 61, 7, 7), dim=(0, -2, -1), keepdim=True),
    Sample((6, 5, 7, 16), dim=(2, 0)),
    Sample((50, 3, 520), dim=(0, 2)),
]
_TOTALS = [*_SEVERAL_DIMS, Sample((3, 0), dim=1), Sample((37, 128), dim=1, dtype=torch.float32)]

_spec = partial(Spec, flops_per_element=1, row_dim=lambda _: None)
_ATOMIC_SUMS = frozenset({"atomic", "tree", "shuffle"})
_LARGE = (16384, 8192)

FAMILY = Family(
    "reduction",
    specs=[
        _spec(SUM, sum, _TOTALS, atol=partial(_total_atol, SUM), unrepeatable=_ATOMIC_SUMS),
        _spec(MEAN, mean, _TOTALS, atol=partial(_total_atol, MEAN), unrepeatable=_ATOMIC_SUMS),
        _spec(AMAX, amax, _SEVERAL_DIMS),
        _spec(ARGMAX, argmax, _ONE_DIM, differentiable=False),
    ],
    cases=[
        Case("sum", Sample(_LARGE, dim=0), bar=0.98),
        Case("sum", Sample(_LARGE, dim=1), bar=0.98),
        Case("sum", Sample((2**28,)), torch.float32, bar=0.99),
    ],
    sweep=[
        any_shape("sum", Sample((2**24,))),
        *(any_shape("sum", Sample((4096, 4096), dim=dim)) for dim in (0, 1)),
        *(
            any_shape("sum", Sample(rows_of(n), dim=1))
            for n in (3, 16, 47, 128, 197, 768, 4099, 50257)
        ),
        *(any_shape("sum", Sample(rows_of(n), dim=0)) for n in (3, 128, 197, 50257, 2**24)),
        any_shape("sum", Sample((8192, 8191), dim=0), torch.float32),
        any_shape("mean", Sample((256, 512, 32, 32), dim=(0, 2, 3))),
        any_shape("mean", Sample((2048, 1024, 7, 7), dim=(0, 2, 3))),
        any_shape("mean", Sample((64, 3, 701, 701), dim=1)),
        any_shape("sum", Sample((16, 16, 513, 513), dim=1)),
        any_shape("mean", Sample((512, 197, 768), dim=1)),
        *(any_shape(op, Sample(_LARGE, dim=dim)) for op in ("amax", "argmax") for dim in (0, 1)),
        any_shape("amax", Sample(_LARGE, dim=1), backward=True),
        any_shape("argmax", Sample(rows_of(64), dim=1)),
    ],
    ladder=[Case("sum", Sample((2**26,)), torch.float32)],
    size_option=SizeOption(
        "--reduce-n", ["N"], lambda n: [Case("sum", Sample((n,)), torch.float32)]
    ),
)
