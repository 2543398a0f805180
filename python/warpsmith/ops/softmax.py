"""Softmax and log-softmax along any dimension."""

from typing import Any

import torch
from torch import Tensor

from . import _checks
from ._op import Op
from ._outputs import Output
from ._pytorch_calls import takes_calls_of

_VARIANTS = {
    "three_pass": "a block a row: the maximum, the sum, then the result",
    "online": "the maximum and the sum in one pass",
    "registers": "the row held in registers, and read once",
    "shared": "a wider row held in shared memory",
    "cluster": "a cluster of blocks shares a row wider still (Hopper)",
    "split": "any width on any GPU, in two kernels",
    "staged": "short rows of odd width, moved through shared memory as vectors",
    "columns": "a dimension other than the last, with threads side by side across it",
}


def _without_stacklevel(*args: Any, _stacklevel: int = 3, **kwargs: Any) -> Any:
    """`F.softmax` has that argument before `dtype`."""
    return (*args[:2], *args[3:]) if len(args) > 3 else args, kwargs


def _implicit_dim(input: Tensor) -> int:
    """What `F.softmax` makes of None."""
    return 0 if getattr(input, "ndim", 0) in (0, 1, 3) else 1


@takes_calls_of(torch.softmax, _without_stacklevel)
def softmax(
    input: Tensor,
    dim: int | None = -1,
    dtype: torch.dtype | None = None,
    *,
    variant: str | None = None,
) -> Tensor:
    """As `torch.softmax`. `dtype=torch.float32` widens a 16-bit input without a copy."""
    return SOFTMAX.call(input, _implicit_dim(input) if dim is None else dim, dtype, variant)


@takes_calls_of(torch.log_softmax, _without_stacklevel)
def log_softmax(
    input: Tensor,
    dim: int | None = -1,
    dtype: torch.dtype | None = None,
    *,
    variant: str | None = None,
) -> Tensor:
    """As `torch.log_softmax`."""
    return LOG_SOFTMAX.call(input, _implicit_dim(input) if dim is None else dim, dtype, variant)


def _describe(input: Tensor, dim: int, dtype: torch.dtype | None) -> Output:
    _checks.tensor("input", input)
    _checks.dim("dim", dim, input)
    _checks.optional_dtype(dtype)
    _checks.floating("dtype" if dtype else "input", dtype or input.dtype)
    return Output(input.shape, dtype or input.dtype)


def _backward(
    grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype, log: bool
) -> Tensor:
    formula = torch._log_softmax_backward_data if log else torch._softmax_backward_data
    return formula(grad, output, dim, output.dtype).to(input_dtype)


_SIGNATURE = "(Tensor input, int dim=-1, ScalarType? dtype=None, *, str? variant=None) -> Tensor"
SOFTMAX = Op(
    "softmax" + _SIGNATURE,
    _describe,
    lambda input, dim, dtype: torch.softmax(input, dim, dtype),
    _VARIANTS,
)
LOG_SOFTMAX = Op(
    "log_softmax" + _SIGNATURE,
    _describe,
    lambda input, dim, dtype: torch.log_softmax(input, dim, dtype),
    _VARIANTS,
)
Op(
    "_softmax_backward(Tensor grad, Tensor output, int dim, ScalarType input_dtype, bool log, *,"
    " str? variant=None) -> Tensor",
    lambda grad, _output, _dim, input_dtype, _log: Output(grad.shape, input_dtype),
    _backward,
    _VARIANTS,
)
