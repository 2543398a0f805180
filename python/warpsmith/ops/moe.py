"""A layer of experts, each of which is a gated MLP."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _checks, grouped_linear
from ._checks import BadArgument
from ._grouped import Stack, check_indices, describe_gradients, gradients, width_of
from ._op import Op
from ._outputs import Output
from .elementwise import ACTIVATIONS
from .quantized import QuantizedWeight
from .route import ROUTE

GATE_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **ACTIVATIONS,
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
}
VARIANTS = {
    "loop": "gathers the tokens, and launches each expert's products on their own",
    "grouped": "the same with one launch for each product",
    "tiled": grouped_linear.VARIANTS["tiled"],
    "mma": "the gather and the gate are part of the first product, for mma.sync (16 bits)",
    "wgmma": "the same with one block on each SM, fed by TMA and cp.async (16 bits; Hopper)",
    "streaming": "a few tokens, at the speed at which their experts are read (16 bits)",
}


class Gate(NamedTuple):
    """What stands between an expert's two products, as `moe` describes it."""

    activation: str = "silu"
    limit: float | None = None
    up_offset: float = 0.0
    interleaved: bool = False

    def of(self, sums: Tensor) -> Tensor:
        width = sums.shape[-1] // 2
        if self.interleaved:
            gate, up = sums.unflatten(-1, (width, 2)).unbind(-1)
        else:
            gate, up = sums.unflatten(-1, (2, width)).unbind(-2)
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return GATE_ACTIVATIONS[self.activation](gate) * (
            up + self.up_offset if self.up_offset else up
        )


def moe(
    input: Tensor,
    gate_up_weight: Tensor | QuantizedWeight,
    down_weight: Tensor | QuantizedWeight,
    experts: Tensor,
    weights: Tensor,
    *,
    activation: str = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    residual: Tensor | None = None,
    limit: float | None = None,
    up_offset: float = 0.0,
    interleaved: bool = False,
    variant: str | None = None,
) -> Tensor:
    """The weighted sum of what each token's experts make of it, plus `residual`.

    `input` is `[tokens, H]`, and `experts` and `weights` are `[tokens, top_k]`, as `route` gives
    them. `gate_up_weight` is `[E, 2 * I, H]` and `down_weight` is `[E, H, I]`. Either may be
    quantised, or a transposed view. The gate's rows come first, or alternate with the others if
    `interleaved`. Between its two products, an expert computes

        activation(gate.clamp(max=limit)) * (up.clamp(-limit, limit) + up_offset)

    with "silu", "gelu", "gelu_tanh", "quick_gelu" or "relu". Index `E` stands for an expert on
    another GPU, and adds nothing. Any other index out of range raises on the CPU, and makes its
    token NaN on a GPU.
    """
    gate = activation, limit, up_offset, interleaved
    tensors = experts, weights, gate_up_bias, down_bias, residual
    return MOE.call(*moe_arguments(input, gate_up_weight, down_weight, tensors, gate), variant)


def moe_arguments(input: Tensor, gate_up: Any, down: Any, tensors: Any, gate: Any) -> list[Any]:
    """The op's, without `variant`. `tensors` are those from `experts` to `residual`."""
    first = Stack.of("moe", "gate_up_weight", gate_up, width_of(input))
    rows = getattr(first.values, "shape", ())[1:2]
    second = Stack.of("moe", "down_weight", down, rows[0] // 2 if rows else None)
    formats = first.groups, second.groups, first.group_size, second.group_size
    return [input, first.values, second.values, *tensors, *formats, *gate]


class Operands(NamedTuple):
    input: Tensor
    gate_up: Stack
    down: Stack
    experts: Tensor
    weights: Tensor
    residual: Tensor | None
    gate: Gate

    @staticmethod
    def of(input: Tensor, gate_up: Tensor, down: Tensor, *rest: Any) -> "Operands":
        experts, weights, gate_up_bias, down_bias, residual = rest[:5]
        first, second = (
            Stack(gate_up, rest[5], rest[7], gate_up_bias),
            Stack(down, rest[6], rest[8], down_bias),
        )
        return Operands(input, first, second, experts, weights, residual, Gate(*rest[9:]))


def _check_gate(gate: Gate) -> None:
    wanted = "one of " + ", ".join(map(repr, GATE_ACTIVATIONS))
    _checks.instance("activation", gate.activation, str, wanted)
    if gate.activation not in GATE_ACTIVATIONS:
        raise BadArgument(ValueError, "activation", f"is {gate.activation!r}", wanted)
    _checks.number("up_offset", gate.up_offset)
    _checks.instance("interleaved", gate.interleaved, (bool, int), "a bool")
    if gate.limit is not None:
        _checks.number("limit", gate.limit)
        if not gate.limit > 0:
            raise BadArgument(ValueError, "limit", f"is {gate.limit}", "None or a positive number")


def _describe(*arguments: Any) -> Output:
    input, gate_up, down, experts, weights, residual, gate = Operands.of(*arguments)
    _checks.tensor("input", input)
    _checks.floating("input", input.dtype)
    if input.dim() != 2:
        raise _checks.bad_shape("input", input, "[tokens, hidden_size]")
    tokens, hidden = input.shape
    gate_up.check(input, hidden, "gate_up_weight", "gate_up_bias")
    count, rows = gate_up.values.shape[:2]
    if rows % 2:
        raise _checks.bad_shape("gate_up_weight", gate_up.values, "an even number of rows")
    down.check(input, rows // 2, "down_weight", "down_bias")
    if down.values.shape[:2] != (count, hidden):
        raise _checks.bad_shape("down_weight", down.values, str((count, hidden, rows // 2)))
    check_indices(input, "experts", experts)
    if experts.dim() != 2 or experts.shape[0] != tokens:
        raise _checks.bad_shape("experts", experts, f"[{tokens}, top_k]")
    _checks.beside(input, "weights", weights, promotes=True)
    _checks.floating("weights", weights.dtype)
    if weights.shape != experts.shape:
        raise _checks.bad_shape("weights", weights, f"that of `experts`, {tuple(experts.shape)}")
    _check_gate(gate)
    if _checks.is_readable(experts):
        wanted = f"0 to {count - 1}, or {count} for an expert that is elsewhere"
        _checks.refuse_any("experts", experts, (experts < 0) | (experts > count), wanted)
    dtype = _checks.dtype_with_residual(input, residual, (tokens, hidden))
    if residual is not None and residual.shape != input.shape:
        raise _checks.bad_shape("residual", residual, f"that of `input`, {tuple(input.shape)}")
    return Output((tokens, hidden), dtype)


def _with_first_product(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The output, and the gate's inputs in the order of the experts."""
    input, gate_up, down, experts, weights, residual, gate = Operands.of(*arguments)
    count, (tokens, top_k) = gate_up.values.shape[0], experts.shape
    is_bad = (experts < 0) | (experts > count)
    bins = experts.long().where(~is_bad, count)
    # No two keys are equal, since ONNX has no stable sort.
    order = (
        bins.flatten() * bins.numel() + torch.arange(bins.numel(), device=bins.device)
    ).argsort()
    sizes = order.new_zeros(count + 1).scatter_add(0, bins.flatten(), torch.ones_like(order))[:-1]
    sums = gate_up.times(input.index_select(0, order // max(top_k, 1)), sizes)
    results = down.times(gate.of(sums), sizes).index_select(0, order.argsort())
    wide = torch.promote_types(results.dtype, torch.float32)
    factors = weights.to(wide).where(bins < count, 0).where(~is_bad, math.nan)
    total = (results.view(tokens, top_k, input.shape[1]) * factors[..., None]).sum(1)
    if residual is None:
        return total.to(results.dtype), sums
    return (total + residual).to(torch.promote_types(results.dtype, residual.dtype)), sums


def _reference(*arguments: Any) -> Tensor:
    return _with_first_product(*arguments)[0]


def _describe_with_first_product(*arguments: Any) -> list[Output]:
    output, (input, gate_up, _, experts) = _describe(*arguments), arguments[:4]
    return [output, Output((experts.numel(), gate_up.shape[1]), _checks.product_dtype(input))]


def _routed(logits: Tensor, normalize: bool, *arguments: Any) -> Tensor:
    options = "softmax", normalize, None, None, 1.0
    weights, experts = ROUTE.reference(logits, None, arguments[3].shape[1], *options)
    return _reference(*arguments[:3], experts, weights, *arguments[5:])


_DIFFERENTIATED = 7  # arguments, up to `residual`


def _backward(grad: Tensor, _kept: Any, wanted: int, *arguments: Any) -> tuple[Tensor, ...]:
    found = gradients(_reference, arguments, grad, wanted % 2**_DIFFERENTIATED)
    return tuple(found[:_DIFFERENTIATED])


_PARAMETERS = (
    "Tensor input, Tensor gate_up_weight, Tensor down_weight, Tensor experts, Tensor weights,"
    " Tensor? gate_up_bias=None, Tensor? down_bias=None, Tensor? residual=None,"
    " Tensor? gate_up_groups=None, Tensor? down_groups=None, int gate_up_group_size=0,"
    " int down_group_size=0, str activation='silu', float? limit=None, float up_offset=0.0,"
    " bool interleaved=False, *, str? variant=None"
)
MOE = Op(f"moe({_PARAMETERS}) -> Tensor", _describe, _reference, VARIANTS)
_FORWARD = Op(
    f"_moe_forward({_PARAMETERS}) -> (Tensor, Tensor)",
    _describe_with_first_product,
    _with_first_product,
    VARIANTS,
    shown_as="moe",
)
_BACKWARD = Op(
    f"_moe_backward(Tensor grad, Tensor? kept, int wanted, {_PARAMETERS})"
    f" -> ({', '.join(['Tensor'] * _DIFFERENTIATED)})",
    lambda _, kept, wanted, *arguments: describe_gradients(arguments[:_DIFFERENTIATED], wanted),
    _backward,
    VARIANTS,
)
# For a decoding step: `moe` of `route(logits, top_k, normalize=normalize)`. The arguments `experts`
# and `weights` only give top_k, and are never read.
ROUTED_MOE = Op(
    f"_routed_moe(Tensor logits, bool normalize, {_PARAMETERS}) -> Tensor",
    lambda logits, normalize, input, *_: Output(tuple(input.shape), input.dtype),
    _routed,
    {"streaming": VARIANTS["streaming"]},
)
