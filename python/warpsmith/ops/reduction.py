"""Sums, means and maxima over any dimensions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _checks
from ._op import Op
from ._outputs import Output, layout_like
from ._pytorch_calls import takes_calls_of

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
    return SUM.call(input, dim, keepdim, dtype, variant)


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
    return MEAN.call(input, dim, keepdim, dtype, variant)


@takes_calls_of(torch.amax)
def amax(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, variant: str | None = None
) -> Tensor:
    """As `torch.amax`: NaN propagates, and equal maxima share the gradient."""
    return AMAX.call(input, dim, keepdim, variant)


@takes_calls_of(torch.argmax)
def argmax(
    input: Tensor, dim: int | None = None, keepdim: bool = False, *, variant: str | None = None
) -> Tensor:
    """As `torch.argmax`: the first maximum, or the first NaN."""
    return ARGMAX.call(input, dim, keepdim, variant)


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
SUM = Op(
    "sum" + _TOTAL,
    _describe_sum,
    lambda input, dim, keepdim, dtype: torch.sum(input, dim, keepdim, dtype=dtype),
    _VARIANTS,
)
MEAN = Op(
    "mean" + _TOTAL,
    _describe_mean,
    lambda input, dim, keepdim, dtype: torch.mean(input, dim, keepdim, dtype=dtype),
    _VARIANTS,
)
AMAX = Op(
    "amax(Tensor input, int[1]? dim=None, bool keepdim=False, *, str? variant=None) -> Tensor",
    _describe_amax,
    lambda input, dim, keepdim: torch.amax(input, () if dim is None else dim, keepdim),
    _VARIANTS,
)
ARGMAX = Op(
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
