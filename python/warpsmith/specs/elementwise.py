"""The samples, tolerances and benchmarks of sums and activations."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..ops._checks import EPS32
from ..ops._op import Op
from ..ops.elementwise import (
    ADD,
    GELU,
    GELU_MUL,
    SILU,
    SILU_MUL,
    add,
    gelu,
    gelu_mul,
    silu,
    silu_mul,
)
from .spec import Case, Evidence, Family, Sample, SizeOption, Spec, any_shape, rows_of

_GATE_ERROR = 4 * EPS32


def _atol_after_broadcast(atol: Tensor, size: Tensor, input: Tensor, eps: float) -> Tensor:
    """A broadcast input's gradient is a sum of terms of `size`, each rounded first."""
    if size.shape == input.shape:
        return atol
    return (atol + 4 * eps * size).sum_to_size(input.shape)


def _add_atol(call: Evidence) -> Tensor:
    return EPS32 * (call.options.get("alpha", 1) * call.inputs[1]).abs()  # type: ignore[no-any-return]


def _add_grad_atols(call: Evidence) -> list[Tensor]:
    size = call.grad.abs() * max(1, abs(call.options.get("alpha", 1)))
    return [_atol_after_broadcast(0 * size, size, input, EPS32) for input in call.inputs]


def _activation_atol(call: Evidence) -> Tensor:
    gate, *up = call.inputs
    return _GATE_ERROR * (gate * up[0] if up else gate).abs()


def _activation_grad_atols(call: Evidence) -> list[Tensor]:
    gate, *up = call.inputs
    slope_error = _GATE_ERROR if call.eps <= EPS32 else 4e-5  # the 16-bit fit in activations.cuh
    size = (call.grad * up[0] if up else call.grad).abs()
    atols = [_atol_after_broadcast(slope_error * size, size, gate, call.eps)]
    if up:
        size = (call.grad * gate).abs()
        atols.append(_atol_after_broadcast(_GATE_ERROR * size, size, up[0], call.eps))
    return atols


_SHAPES = [(), (0, 3), (1,), (37, 129), (3, 16, 5, 8), (70_001,)]
_PAIRS = [
    *((shape, shape) for shape in _SHAPES),
    ((33, 64), (64,)),
    ((33, 1), (33, 64)),
    ((5, 1, 47), (7, 1)),
    ((6, 3), ()),
]


def _activation_spec(op: Op, function: Callable[..., Tensor], flops: int) -> Spec:
    gated = op.name.endswith("_mul")
    shapes = _PAIRS if gated else [(shape,) for shape in _SHAPES]
    samples = [Sample(*operands) for operands in shapes]
    if op.name.startswith("gelu"):
        samples += [Sample(*operands, approximate="tanh") for operands in shapes[3:5]]
    return Spec(op, function, samples, flops + gated, _activation_atol, _activation_grad_atols)


_LARGE = (16384, 8192)

FAMILY = Family(
    "elementwise",
    specs=[
        Spec(
            ADD,
            add,
            [*(Sample(*pair) for pair in _PAIRS), Sample((9, 40), (40,), alpha=-0.3)],
            2,
            _add_atol,
            _add_grad_atols,
        ),
        _activation_spec(SILU, silu, 4),
        _activation_spec(GELU, gelu, 8),
        _activation_spec(SILU_MUL, silu_mul, 4),
        _activation_spec(GELU_MUL, gelu_mul, 8),
    ],
    cases=[
        Case("add", Sample((2**28,), (2**28,)), torch.float32, bar=0.99),
        Case("silu", Sample(_LARGE), bar=0.99),
        Case("silu_mul", Sample(_LARGE, _LARGE), bar=0.99),
        Case("gelu", Sample(_LARGE), bar=1.03),
    ],
    sweep=[
        any_shape("silu", Sample((2**24,))),
        any_shape("silu", Sample((4097, 4099)), torch.float16),
        any_shape("silu", Sample(_LARGE), layout="offset"),
        any_shape("silu", Sample(rows_of(46)), layout="sliced"),
        any_shape("gelu", Sample(_LARGE), torch.float32),
        any_shape("gelu", Sample(_LARGE, approximate="tanh")),
        any_shape("gelu", Sample(_LARGE), backward=True),
        any_shape("gelu_mul", Sample((8192, 11008), (8192, 11008))),
        any_shape("silu_mul", Sample(_LARGE, _LARGE), layout="half"),
        any_shape("silu_mul", Sample(_LARGE, _LARGE), backward=True),
        any_shape("add", Sample(_LARGE, (8192,))),
        any_shape("add", Sample(_LARGE, (16384, 1))),
        any_shape("add", Sample(rows_of(50257), (50257,))),
        any_shape("add", Sample(rows_of(3), (3,))),
        any_shape("add", Sample((1024, 512, 14, 14), (512, 1, 1))),
    ],
    ladder=[Case("silu", Sample(_LARGE))],
    size_option=SizeOption(
        "--elementwise-n",
        ["N"],
        lambda n: [Case("add", Sample((n,), (n,)), torch.float32), Case("silu", Sample((n,)))],
    ),
    host_cases=[Case("silu", Sample((8, 256)), bar=0.95)],
)
