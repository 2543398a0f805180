"""The RMS norm with a gate that follows linear attention."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _checks, _sequences
from ._checks import EPS32, BadArgument
from ._op import Op
from ._outputs import Output
from .causal_conv import PACKS


def gated_rms_norm(
    input: Tensor,
    gate: Tensor,
    weight: Tensor,
    eps: float | None = None,
    *,
    activation: str = "silu",
    variant: str | None = None,
) -> Tensor:
    """`rms_norm(input, weight) * activation(gate)` over the last dimension, rounded once, to the
    input's dtype. The activation is "silu" or "sigmoid".
    """
    return GATED_NORM.call(input, gate, weight, eps, activation, variant)


def _describe(input: Tensor, gate: Tensor, weight: Tensor, eps: Any, activation: Any) -> Output:
    _checks.tensor("input", input)
    _checks.floating("input", input.dtype)
    if input.dim() == 0:
        raise _checks.bad_shape("input", input, "at least one dimension")
    _sequences.check_shaped("input", input, "gate", gate, input.shape)
    _sequences.check_shaped("input", input, "weight", weight, input.shape[-1:])
    if eps is not None:
        _checks.number("eps", eps)
    if activation not in ("silu", "sigmoid"):
        raise BadArgument(ValueError, "activation", f"is {activation!r}", "'silu' or 'sigmoid'")
    return Output(input.shape, input.dtype)


def _reference(input: Tensor, gate: Tensor, weight: Tensor, eps: Any, activation: str) -> Tensor:
    wide = torch.promote_types(input.dtype, torch.float32)
    x, gate = input.to(wide), gate.to(wide)
    normed = x * (x.square().mean(-1, keepdim=True) + (EPS32 if eps is None else eps)).rsqrt()
    gate = F.silu(gate) if activation == "silu" else gate.sigmoid()
    return (normed * weight.to(wide) * gate).to(input.dtype)


def _backward(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return _sequences.gradients(lambda *x: (_reference(*x, *arguments[3:]),), arguments[:3], [grad])


_ARGUMENTS = (
    'Tensor input, Tensor gate, Tensor weight, float? eps=None, *, str activation="silu",'
    " str? variant=None"
)
GATED_NORM = Op(f"gated_rms_norm({_ARGUMENTS}) -> Tensor", _describe, _reference, PACKS)
Op(
    f"_gated_rms_norm_backward(Tensor grad, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    lambda _, *arguments: _sequences.describe_gradients(arguments[:3]),
    _backward,
    PACKS,
)
