"""The samples, tolerances and benchmarks of softmax and log_softmax."""

from functools import partial

import torch
from torch import Tensor

from ..ops._checks import EPS32
from ..ops.softmax import LOG_SOFTMAX, SOFTMAX, log_softmax, softmax
from .spec import Case, Evidence, Family, Sample, SizeOption, Spec, any_shape, rows_of


def _exponent_error(log_probability: Tensor) -> Tensor:
    """The roundings of the sum, and that of x - max, which grows with the distance."""
    return EPS32 * (16 - log_probability.clamp(min=-200))


def _softmax_atol(call: Evidence) -> Tensor:
    # A 16-bit result goes through exp2, which flushes what float32 cannot hold in full.
    return _exponent_error(call.output.log()) * call.output + torch.finfo(torch.float32).tiny


# The gradients cancel, and start from the output as it was rounded.


def _softmax_grad_atols(call: Evidence) -> list[Tensor]:
    terms = (call.grad * call.output).abs().sum(call.options.get("dim", -1), keepdim=True)
    relative = call.eps + _exponent_error(call.output.log())
    return [relative * call.output * (call.grad.abs() + 2 * terms)]


def _log_softmax_grad_atols(call: Evidence) -> list[Tensor]:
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
        _spec(SOFTMAX, softmax, atol=_softmax_atol, grad_atols=_softmax_grad_atols),
        _spec(
            LOG_SOFTMAX,
            log_softmax,
            atol=lambda call: _exponent_error(call.output),
            grad_atols=_log_softmax_grad_atols,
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
