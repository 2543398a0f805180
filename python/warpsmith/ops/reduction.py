"""Sums, means and maxima over any dimensions."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from . import _checks
from ._op import Op
from ._outputs import Output, layout_like
from ._pytorch_calls import takes_calls_of
from .spec import EPS32, Case, Evidence, Family, Sample, SizeOption, Spec, any_shape, rows_of

Dims = int | Sequence[int] | None

_VARIANTS = {
    "atomic": "one atomic an element",
    "tree": "a tree in shared memory, and one atomic a block",
    "shuffle": "eight elements a thread, then warp shuffles",
    "vectorized": "16-byte loads, and a fixed order in place of atomics",
}


@takes_calls_of(torch.sum)
def sum(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    variant: str | None = None,
) -> Tensor:
    """As `torch.sum`. It accumulates in float32."""
    return _SUM.call(input, dim, keepdim, dtype, variant)


@takes_calls_of(torch.mean)
def mean(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    variant: str | None = None,
) -> Tensor:
    """As `torch.mean`. It accumulates and divides in float32."""
    return _MEAN.call(input, dim, keepdim, dtype, variant)


@takes_calls_of(torch.amax)
def amax(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, variant: str | None = None
) -> Tensor:
    """As `torch.amax`: NaN propagates, and equal maxima share the gradient."""
    return _AMAX.call(input, dim, keepdim, variant)


@takes_calls_of(torch.argmax)
def argmax(
    input: Tensor, dim: int | None = None, keepdim: bool = False, *, variant: str | None = None
) -> Tensor:
    """As `torch.argmax`: the first maximum, or the first NaN."""
    return _ARGMAX.call(input, dim, keepdim, variant)


def _reduced_shape(input: Tensor, dim: Dims, keepdim: bool) -> list[int]:
    _checks.tensor("input", input)
    _checks.instance("keepdim", keepdim, bool, "True or False")
    reduced = _checks.dims(dim, input)
    sizes = enumerate(input.shape)
    return [1 if i in reduced else size for i, size in sizes if keepdim or i not in reduced]


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _describe_sum(input: Tensor, dim: Dims, keepdim: bool, dtype: torch.dtype | None) -> Output:
    shape = _reduced_shape(input, dim, keepdim)
    _checks.optional_dtype(dtype)
    return Output(shape, dtype or (input.dtype if _is_inexact(input.dtype) else torch.int64))


def _describe_mean(input: Tensor, dim: Dims, keepdim: bool, dtype: torch.dtype | None) -> Output:
    output = _describe_sum(input, dim, keepdim, dtype)
    if not _is_inexact(output.dtype):
        name, came = ("dtype", f"is {dtype}") if dtype else ("input", f"has dtype {input.dtype}")
        raise _checks.BadArgument(
            NotImplementedError, name, came, "a floating-point or complex one"
        )
    return output


def _check_not_empty(input: Tensor, dim: Dims, error_without_dim: type[Exception]) -> None:
    if any(input.shape[index] == 0 for index in _checks.dims(dim, input)):
        kind = error_without_dim if dim is None or dim in ((), []) else IndexError
        wanted = "at least one element in each dimension to reduce"
        raise _checks.BadArgument(kind, "input", f"has shape {tuple(input.shape)}", wanted)


def _describe_amax(input: Tensor, dim: Dims, keepdim: bool) -> Output:
    shape = _reduced_shape(input, dim, keepdim)
    _check_not_empty(input, dim, RuntimeError)
    return Output(shape, input.dtype)


def _describe_argmax(input: Tensor, dim: int | None, keepdim: bool) -> Output:
    shape = _reduced_shape(input, None if dim is None else [dim], keepdim)
    _check_not_empty(input, dim, IndexError)
    return Output(shape, torch.int64)


def _describe_amax_with_ties(input: Tensor, dim: Dims, keepdim: bool) -> list[Output]:
    maximum = _describe_amax(input, dim, keepdim)
    return [maximum, Output(maximum.shape, torch.float32)]


def _amax_with_ties(input: Tensor, dim: Dims, keepdim: bool) -> tuple[Tensor, Tensor]:
    dims = tuple(_checks.dims(dim, input))
    ties = (input == torch.amax(input, dims, True)).sum(dims, keepdim)
    return torch.amax(input, dims, keepdim), ties.float()


def _amax_backward(grad: Tensor, input: Tensor, maximum: Tensor, ties: Tensor) -> Tensor:
    return (grad / ties).to(grad.dtype) * (input == maximum)


_TOTAL = (
    "(Tensor input, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None,"
    " str? variant=None) -> Tensor"
)
_SUM = Op(
    "sum" + _TOTAL,
    _describe_sum,
    lambda input, dim, keepdim, dtype: torch.sum(input, dim, keepdim, dtype=dtype),
    _VARIANTS,
)
_MEAN = Op(
    "mean" + _TOTAL,
    _describe_mean,
    lambda input, dim, keepdim, dtype: torch.mean(input, dim, keepdim, dtype=dtype),
    _VARIANTS,
)
_AMAX = Op(
    "amax(Tensor input, int[1]? dim=None, bool keepdim=False, *, str? variant=None) -> Tensor",
    _describe_amax,
    lambda input, dim, keepdim: torch.amax(input, () if dim is None else dim, keepdim),
    _VARIANTS,
)
_ARGMAX = Op(
    "argmax(Tensor input, int? dim=None, bool keepdim=False, *, str? variant=None) -> Tensor",
    _describe_argmax,
    lambda input, dim, keepdim: torch.argmax(input, dim, keepdim),
    _VARIANTS,
)
Op(
    "_amax_with_ties(Tensor input, int[1]? dim, bool keepdim, *, str? variant=None)"
    " -> (Tensor, Tensor)",
    _describe_amax_with_ties,
    _amax_with_ties,
    {},
)
Op(
    "_amax_backward(Tensor grad, Tensor input, Tensor maximum, Tensor ties, *, str? variant=None)"
    " -> Tensor",
    lambda _, input, *__: layout_like((input,), input.shape, input.dtype),
    _amax_backward,
    {},
)


def _total_floor(op: Op, call: Evidence) -> Tensor:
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
        _spec(_SUM, sum, _TOTALS, floor=partial(_total_floor, _SUM), unrepeatable=_ATOMIC_SUMS),
        _spec(_MEAN, mean, _TOTALS, floor=partial(_total_floor, _MEAN), unrepeatable=_ATOMIC_SUMS),
        _spec(_AMAX, amax, _SEVERAL_DIMS),
        _spec(_ARGMAX, argmax, _ONE_DIM, differentiable=False),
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
