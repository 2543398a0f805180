"""Sums, activations and gated activations."""

import numbers
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _checks
from ._checks import BadArgument
from ._op import Op
from ._outputs import Output, layout_like
from ._pytorch_calls import takes_calls_of

_VARIANTS = {
    "naive": "one thread an element",
    "grid_stride": "a grid that just fills the GPU, sized by the occupancy API, and a loop",
    "vectorized": "16-byte loads and stores",
}
_NUMBERS = (numbers.Number, torch.SymInt, torch.SymFloat)


def gate_product(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """`silu_mul` or `gelu_mul`, by the activation's name."""
    if activation == "silu":
        return SILU_MUL.call(gate, up, None)
    return GELU_MUL.call(gate, up, "none" if activation == "gelu" else "tanh", None)


def check_activation(activation: object, *, optional: bool) -> None:
    if optional and activation is None:
        return
    wanted = "None or " * optional + "one of " + ", ".join(map(repr, ACTIVATIONS))
    _checks.instance("activation", activation, str, wanted)
    if activation not in ACTIVATIONS:
        raise BadArgument(ValueError, "activation", f"is {activation!r}", wanted)


@takes_calls_of(torch.add)
def add(
    input: Tensor | float, other: Tensor | float, *, alpha: float = 1, variant: str | None = None
) -> Tensor:
    """`input + alpha * other`, broadcast, as `torch.add`."""
    if type(other) in (int, float) and _takes_number_natively(input):
        other = torch.scalar_tensor(other, dtype=torch.float64, device="cpu")  # type: ignore[arg-type]
    elif type(input) in (int, float) and _takes_number_natively(other) and alpha == 1:
        return add(other, input, variant=variant)
    return ADD.call(input, other, alpha, variant)


def _unless_in_place(input: Tensor, inplace: bool = False, **rest: Any) -> Any:
    return None if inplace else ((input,), rest)


@takes_calls_of(F.silu, _unless_in_place)
def silu(input: Tensor, *, variant: str | None = None) -> Tensor:
    """`input * sigmoid(input)`, as `F.silu`."""
    return SILU.call(input, variant)


@takes_calls_of(F.gelu)
def gelu(input: Tensor, approximate: str = "none", *, variant: str | None = None) -> Tensor:
    """As `F.gelu`: exact, or with `approximate="tanh"`."""
    return GELU.call(input, approximate, variant)


def silu_mul(gate: Tensor, up: Tensor, *, variant: str | None = None) -> Tensor:
    """`silu(gate) * up` in one pass, rounded once. Halves of one tensor are read in place."""
    return SILU_MUL.call(gate, up, variant)


def gelu_mul(
    gate: Tensor, up: Tensor, approximate: str = "none", *, variant: str | None = None
) -> Tensor:
    """`gelu(gate, approximate) * up` in one pass, rounded once."""
    return GELU_MUL.call(gate, up, approximate, variant)


def _takes_number_natively(input: object) -> bool:
    """Whether a float64 scalar can stand for a number without changing the result's dtype."""
    return (
        not torch.compiler.is_compiling()
        and isinstance(input, Tensor)
        and input.is_cuda
        and input.is_floating_point()
        and input.dim() > 0
    )


def _describe_pair(first_name: str, first: Tensor, name: str, other: Tensor) -> Output:
    _checks.tensor(name, other)
    shape = _checks.broadcast(first_name, first, name, other)
    return layout_like((first, other), shape, torch.result_type(first, other))


def _describe_add(input: Tensor, other: Tensor, alpha: float) -> Output:
    for name, operand in (("input", input), ("other", other)):
        _checks.instance(name, operand, (Tensor, *_NUMBERS), "a tensor or a number")
    _checks.instance("alpha", alpha, _NUMBERS, "a number")
    tensors = [operand for operand in (input, other) if isinstance(operand, Tensor)]
    if len(tensors) == 2:
        output = _describe_pair("input", input, "other", other)
    else:
        shape = tensors[0].shape if tensors else ()
        output = layout_like(tensors, shape, torch.result_type(input, other))
    if isinstance(alpha, float) and not (output.dtype.is_floating_point or output.dtype.is_complex):
        wanted = f"an integer, for tensors of {output.dtype}"
        raise _checks.BadArgument(RuntimeError, "alpha", f"is {alpha}", wanted)
    return output


def _check_activation(name: str, input: Tensor, approximate: str) -> None:
    _checks.tensor(name, input)
    if not input.is_complex():
        _checks.floating(name, input.dtype)
    _checks.instance("approximate", approximate, str, "'none' or 'tanh'")
    if approximate not in ("none", "tanh"):
        came = f"is {approximate!r}"
        raise _checks.BadArgument(RuntimeError, "approximate", came, "'none' or 'tanh'")


def _describe_activation(input: Tensor, approximate: str = "none") -> Output:
    _check_activation("input", input, approximate)
    return layout_like((input,), input.shape, input.dtype)


def _describe_gate(gate: Tensor, up: Tensor, approximate: str = "none") -> Output:
    _check_activation("gate", gate, approximate)
    return _describe_pair("gate", gate, "up", up)


ADD = Op(
    "add(Tensor input, Tensor other, *, Scalar alpha=1, str? variant=None) -> Tensor",
    _describe_add,
    lambda input, other, alpha: torch.add(input, other, alpha=alpha),
    _VARIANTS,
)
SILU = Op(
    "silu(Tensor input, *, str? variant=None) -> Tensor", _describe_activation, F.silu, _VARIANTS
)
GELU = Op(
    "gelu(Tensor input, str approximate='none', *, str? variant=None) -> Tensor",
    _describe_activation,
    lambda input, approximate: F.gelu(input, approximate=approximate),
    _VARIANTS,
)
SILU_MUL = Op(
    "silu_mul(Tensor gate, Tensor up, *, str? variant=None) -> Tensor",
    _describe_gate,
    lambda gate, up: F.silu(gate) * up,
    _VARIANTS,
)
GELU_MUL = Op(
    "gelu_mul(Tensor gate, Tensor up, str approximate='none', *, str? variant=None) -> Tensor",
    _describe_gate,
    lambda gate, up, approximate: F.gelu(gate, approximate=approximate) * up,
    _VARIANTS,
)

# Gradients. Their references are differentiable, and so give the second derivatives.

_APPROXIMATE = {"gelu": "none", "gelu_tanh": "tanh"}
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda input: F.gelu(input, approximate="tanh"),
}


def _activation_backward(grad: Tensor, input: Tensor, activation: str) -> Tensor:
    result: Tensor
    if activation == "relu":
        result = torch.ops.aten.threshold_backward(grad, input, 0)
    elif activation != "silu":
        result = torch.ops.aten.gelu_backward(grad, input, approximate=_APPROXIMATE[activation])
    else:
        wide = input.to(torch.promote_types(input.dtype, torch.float32))
        gate = wide.sigmoid()
        result = (grad * gate * (1 + wide * (1 - gate))).to(torch.result_type(input, grad))
    return result


def _gate_backward(
    grad: Tensor, gate: Tensor, up: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    gate, up = gate.to(grad.dtype), up.to(grad.dtype)
    return _activation_backward(grad * up, gate, activation), grad * ACTIVATIONS[activation](gate)


Op(
    "_scale_backward(Tensor grad, Scalar factor, *, str? variant=None) -> Tensor",
    lambda grad, _: layout_like((grad,), grad.shape, grad.dtype),
    torch.mul,
    _VARIANTS,
)
Op(
    "_activation_backward(Tensor grad, Tensor input, str activation, *, str? variant=None)"
    " -> Tensor",
    lambda grad, input, _: _describe_pair("input", input, "grad", grad),
    _activation_backward,
    _VARIANTS,
)
GATE_BACKWARD = Op(
    "_gate_backward(Tensor grad, Tensor gate, Tensor up, str activation, *, str? variant=None)"
    " -> (Tensor, Tensor)",
    lambda grad, gate, up, _: [layout_like((gate, up), grad.shape, grad.dtype)] * 2,
    _gate_backward,
    _VARIANTS,
)
GATE_VALUE_BACKWARD = Op(
    "_gate_value_backward(Tensor grad, Tensor gate, Tensor up, str activation, *,"
    " str? variant=None) -> (Tensor, Tensor, Tensor)",
    lambda grad, gate, up, _: [layout_like((gate, up), grad.shape, grad.dtype)] * 3,
    lambda grad, gate, up, name: (
        *_gate_backward(grad, gate, up, name),
        ACTIVATIONS[name](gate) * up,
    ),
    _VARIANTS,
)
