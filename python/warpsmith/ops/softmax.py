"""Softmax and log-softmax along any dimension."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import _checks
from ._op import Op
from ._outputs import Output
from ._pytorch_calls import takes_calls_of
from .spec import EPS32, Case, Evidence, Family, Sample, SizeOption, Spec, any_shape, rows_of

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
    return _SOFTMAX.call(input, _implicit_dim(input) if dim is None else dim, dtype, variant)


@takes_calls_of(torch.log_softmax, _without_stacklevel)
def log_softmax(
    input: Tensor,
    dim: int | None = -1,
    dtype: torch.dtype | None = None,
    *,
    variant: str | None = None,
) -> Tensor:
    """As `torch.log_softmax`."""
    return _LOG_SOFTMAX.call(input, _implicit_dim(input) if dim is None else dim, dtype, variant)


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
_SOFTMAX = Op(
    "softmax" + _SIGNATURE,
    _describe,
    lambda input, dim, dtype: torch.softmax(input, dim, dtype),
    _VARIANTS,
)
_LOG_SOFTMAX = Op(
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


def _exponent_error(log_probability: Tensor) -> Tensor:
    """The roundings of the sum, and that of x - max, which grows with the distance."""
    return EPS32 * (16 - log_probability.clamp(min=-200))


def _softmax_floor(call: Evidence) -> Tensor:
    # A 16-bit result goes through exp2, which flushes what float32 cannot hold in full.
    return _exponent_error(call.output.log()) * call.output + torch.finfo(torch.float32).tiny


# The gradients cancel, and start from the output as it was rounded.


def _softmax_grad_floors(call: Evidence) -> list[Tensor]:
    terms = (call.grad * call.output).abs().sum(call.options.get("dim", -1), keepdim=True)
    relative = call.eps + _exponent_error(call.output.log())
    return [relative * call.output * (call.grad.abs() + 2 * terms)]


def _log_softmax_grad_floors(call: Evidence) -> list[Tensor]:
    dim = call.options.get("dim", -1)
    relative = call.eps * call.output.abs() + _exponent_error(call.output)
    total = call.grad.sum(dim, keepdim=True).abs()
    terms = call.grad.abs().sum(dim, keepdim=True)
    return [call.output.exp() * (relative * total + 4 * EPS32 * terms)]


_SAMPLES = [
    Sample(()),
    Sample((0, 3)),
    Sample((3, 0)),
    Sample((5, 1)),
    Sample((700, 3)),
    Sample((70, 8)),
    Sample((3, 13, 128)),
    Sample((37, 197), dtype=torch.float32),
    Sample((3, 3001)),
    Sample((2, 8192)),
    Sample((2, 50257)),
    Sample((40, 13, 5), dim=1),
    Sample((2, 100, 72), dim=-2),
    Sample((2, 21, 333), dim=1),
    Sample((2, 41, 533), dim=1),
    Sample((9000, 16), dim=0),
    Sample((1203, 67), dim=0),
    Sample((3, 20011, 3), dim=1),
]

_spec = partial(Spec, samples=_SAMPLES, flops_per_element=5, row_dim=lambda o: o.get("dim", -1))
_BARS = {128: 0.98, 1024: 0.98, 8192: 1.5, 50257: 1.3, 131072: 1.5}
_WIDTHS = (3, 8, 10, 24, 32, 47, 64, 77, 197, 520, 768, 3001, 32000, 2**19, 2**24)

FAMILY = Family(
    "softmax",
    specs=[
        _spec(_SOFTMAX, softmax, floor=_softmax_floor, grad_floors=_softmax_grad_floors),
        _spec(
            _LOG_SOFTMAX,
            log_softmax,
            floor=lambda call: _exponent_error(call.output),
            grad_floors=_log_softmax_grad_floors,
        ),
    ],
    cases=[Case("softmax", Sample(rows_of(width)), bar=bar) for width, bar in _BARS.items()],
    sweep=[
        *(any_shape("softmax", Sample(rows_of(width))) for width in _WIDTHS),
        any_shape("softmax", Sample((16384, 1024))),
        *(any_shape("softmax", Sample(rows_of(n)), torch.float32) for n in (2, 10, 1000, 50257)),
        any_shape("softmax", Sample(rows_of(2048), dtype=torch.float32)),
        any_shape("softmax", Sample(rows_of(1024)), backward=True),
        any_shape("log_softmax", Sample(rows_of(128256))),
        any_shape("log_softmax", Sample(rows_of(50257)), backward=True),
        any_shape("softmax", Sample((16384, 8192), dim=0)),
        any_shape("softmax", Sample((16, 1024, 8191), dim=1)),
        any_shape("softmax", Sample((128, 128, 8192), dim=1)),
        any_shape("softmax", Sample((64, 21, 256, 256), dim=1)),
        any_shape("softmax", Sample((16, 21, 513, 513), dim=1)),
        any_shape("softmax", Sample((16, 21, 513, 513), dim=1), torch.float32),
        any_shape("softmax", Sample((2**20, 128), dim=0)),
        any_shape("softmax", Sample((2**24, 3), dim=0)),
        any_shape("softmax", Sample((64, 3, 701, 701), dim=1), torch.float32),
        any_shape("softmax", Sample((256, 4, 256, 256), dim=1)),
    ],
    ladder=[Case("softmax", Sample(rows_of(width))) for width in (8192, 131072)],
    size_option=SizeOption(
        "--softmax", ["ROWS", "WIDTH"], lambda *shape: [Case("softmax", Sample(shape))]
    ),
)
