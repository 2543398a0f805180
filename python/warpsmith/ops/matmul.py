"""Matrix products, with a bias, an activation, a residual or a gate fused into them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _checks
from ._op import Op
from ._outputs import NOTHING, Output
from ._pytorch_calls import takes_calls_of
from .elementwise import ACTIVATIONS, check_activation
from .quantized import QuantizedWeight
from .quantized_linear import QUANTIZED_LINEAR, linear_arguments, quantized_linear

_VARIANTS = {
    "naive": "one thread a result",
    "coalesced": "neighbouring threads take neighbouring columns",
    "shared": "tiles of both operands in shared memory",
    "registers_4x4": "4 x 4 results a thread, in registers",
    "registers_8x8": "8 x 8 results a thread",
    "vectorized": "four elements a load",
    "pipelined": "cp.async fetches several steps ahead (float32)",
    "mma": "tensor cores, through ldmatrix and mma.sync (16 bits and TF32; Ampere and later)",
    "wgmma": "TMA and wgmma: specialised warps, a persistent grid and clusters (16 bits; Hopper)",
    "streaming": "1 to 16 rows, at the speed at which the weights are read",
}


@takes_calls_of(torch.matmul)
def matmul(input: Tensor, other: Tensor, *, variant: str | None = None) -> Tensor:
    """As `torch.matmul`: batched and broadcast. Transposed views are read in place."""
    return MATMUL.call(input, other, variant)


@takes_calls_of(F.linear)
def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """`activation(input @ weight.T + bias) + residual` in one kernel, rounded once.

    The activation is None, "relu", "silu", "gelu" or "gelu_tanh".
    """
    return LINEAR.call(input, weight, bias, activation, residual, variant)


def gated_linear(
    input: Tensor,
    gate_weight: Tensor | QuantizedWeight,
    up_weight: Tensor | QuantizedWeight,
    *,
    activation: str = "silu",
    variant: str | None = None,
) -> Tensor:
    """`activation(input @ gate_weight.T) * (input @ up_weight.T)` in one kernel, rounded once.

    The weights may be quantised. If they are of different kinds, each gets a kernel of its own.
    """
    gate, up = gate_weight, up_weight
    if not isinstance(gate, QuantizedWeight) and not isinstance(up, QuantizedWeight):
        return GATED_LINEAR.call(input, gate, up, activation, variant)
    if isinstance(gate, QuantizedWeight) and isinstance(up, QuantizedWeight) and gate.is_like(up):
        arguments = linear_arguments(input, gate, activation=activation, up=up, variant=variant)
        return QUANTIZED_LINEAR.call(*arguments)
    models = [
        torch.empty(x.shape, device="meta") if hasattr(x, "shape") else x for x in (input, gate, up)
    ]
    GATED_LINEAR.outputs([*models, activation, None])
    return any_linear(input, gate, activation=activation) * any_linear(input, up)


def any_linear(input: Tensor, weight: Any, bias: Tensor | None = None, **epilogue: Any) -> Tensor:
    """`linear` or `quantized_linear`, as the weight needs."""
    multiply = quantized_linear if isinstance(weight, QuantizedWeight) else linear
    return multiply(input, weight, bias, **epilogue)


def _check_factors(input: Tensor, name: str, other: Tensor, depth_dim: int) -> None:
    _checks.tensor("input", input)
    _checks.beside(input, name, other)
    if input.dim() == 0:
        wanted = f"at least one dimension, to multiply `{name}`, {tuple(other.shape)}"
        raise _checks.bad_shape("input", input, wanted)
    if other.dim() == 0 or other.shape[max(depth_dim, -other.dim())] != input.shape[-1]:
        lines = "columns" if depth_dim == -1 else "rows"
        wanted = f"{input.shape[-1]} {lines}, to multiply `input`, {tuple(input.shape)}"
        raise _checks.bad_shape(name, other, wanted)


def _describe_matmul(input: Tensor, other: Tensor) -> Output:
    _check_factors(input, "other", other, -2)
    try:
        batch = _checks.broadcast_shapes(input.shape[:-2], other.shape[:-2])
    except RuntimeError:
        wanted = f"leading dimensions that broadcast with those of `input`, {tuple(input.shape)}"
        raise _checks.bad_shape("other", other, wanted) from None
    columns = other.shape[-1:] if other.dim() > 1 else ()
    return Output((*batch, *input.shape[-2:-1], *columns), _checks.product_dtype(input))


def _describe_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
) -> Output:
    _check_factors(input, "weight", weight, -1)
    if weight.dim() > 2:
        raise _checks.bad_shape(
            "weight", weight, f"a matrix, to multiply `input`, {tuple(input.shape)}"
        )
    check_activation(activation, optional=True)
    shape = (*input.shape[:-1], *weight.shape[:-1])
    if bias is not None:
        _checks.beside(input, "bias", bias)
        _checks.broadcasts("bias", bias, shape)
    return Output(shape, _checks.dtype_with_residual(input, residual, shape))


def _describe_gated(input: Tensor, gate: Tensor, up: Tensor, activation: str) -> Output:
    _check_factors(input, "gate_weight", gate, -1)
    _checks.beside(input, "up_weight", up)
    if gate.dim() != 2:
        wanted = f"a matrix, to multiply `input`, {tuple(input.shape)}"
        raise _checks.bad_shape("gate_weight", gate, wanted)
    if up.shape != gate.shape:
        raise _checks.bad_shape("up_weight", up, f"that of `gate_weight`, {tuple(gate.shape)}")
    check_activation(activation, optional=False)
    return Output((*input.shape[:-1], gate.shape[0]), _checks.product_dtype(input))


def _describe_gated_keeping(*arguments: Any) -> list[Output]:
    output = _describe_gated(*arguments)
    return [output, Output((2, *output.shape), output.dtype)]


def _linear_keeping(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
) -> tuple[Tensor, Tensor]:
    sums = F.linear(input, weight, bias)
    activated = sums if activation is None else ACTIVATIONS[activation](sums)
    return activated if residual is None else activated + residual, sums


def _gated(input: Tensor, gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation](F.linear(input, gate)) * F.linear(input, up)


def _gated_keeping(
    input: Tensor, gate: Tensor, up: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    sums = torch.stack([F.linear(input, gate), F.linear(input, up)])
    return ACTIVATIONS[activation](sums[0]) * sums[1], sums


def _describe_extended(input: Tensor, weight: Tensor, *rest: Any) -> list[Output]:
    output, up, keep = Output((len(input), len(weight)), input.dtype), rest[4], rest[7]
    kept = output._replace(shape=(1 if up is None else 2, *output.shape))
    return [output, kept if keep else NOTHING]


def _extended(input: Tensor, weight: Tensor, thin: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    thin_weight, bias, residual, up, thin_up, activation, keep = rest
    sums = [F.linear(input, weight, bias).addmm_(thin, thin_weight.T)]
    sums += [] if up is None else [F.linear(input, up).addmm_(thin, thin_up.T)]
    output = sums[0] if activation is None else ACTIVATIONS[activation](sums[0])
    output = output if up is None else output * sums[1]
    kept = torch.stack(sums) if keep else NOTHING.empty(input.device)
    return output if residual is None else output + residual, kept


_LINEAR = (
    "(Tensor input, Tensor weight, Tensor? bias=None, str? activation=None, Tensor? residual=None,"
    " *, str? variant=None)"
)
_GATED = (
    "(Tensor input, Tensor gate_weight, Tensor up_weight, str activation='silu', *,"
    " str? variant=None)"
)
MATMUL = Op(
    "matmul(Tensor input, Tensor other, *, str? variant=None) -> Tensor",
    _describe_matmul,
    torch.matmul,
    _VARIANTS,
)
LINEAR = Op(
    f"linear{_LINEAR} -> Tensor",
    _describe_linear,
    lambda *arguments: _linear_keeping(*arguments)[0],
    _VARIANTS,
)
GATED_LINEAR = Op(f"gated_linear{_GATED} -> Tensor", _describe_gated, _gated, _VARIANTS)

# A forward pass that will be differentiated also keeps the activation's input.
Op(
    f"_linear_keeping{_LINEAR} -> (Tensor, Tensor)",
    lambda *arguments: [_describe_linear(*arguments)] * 2,
    _linear_keeping,
    _VARIANTS,
    shown_as="linear",
)
GATED_LINEAR_KEEPING = Op(
    f"_gated_linear_keeping{_GATED} -> (Tensor, Tensor)",
    _describe_gated_keeping,
    _gated_keeping,
    _VARIANTS,
    shown_as="gated_linear",
)
# For matrices. The sums have `thin_input @ thin_weight.T` too, as more steps of the same kernel.
EXTENDED_LINEAR = Op(
    "_extended_linear(Tensor input, Tensor weight, Tensor thin_input, Tensor thin_weight,"
    " Tensor? bias, Tensor? residual, Tensor? up, Tensor? thin_up, str? activation, bool keep, *,"
    " str? variant=None) -> (Tensor, Tensor)",
    _describe_extended,
    _extended,
    {"wgmma": _VARIANTS["wgmma"]},
    shown_as=lambda *arguments: "linear" if arguments[6] is None else "gated_linear",
)
MATMUL_BACKWARD = Op(
    "_matmul_backward(Tensor left, Tensor right, Tensor? addend, *, str? variant=None) -> Tensor",
    lambda left, right, _: _describe_matmul(left, right),
    lambda left, right, addend: left @ right if addend is None else left @ right + addend,
    _VARIANTS,
)
