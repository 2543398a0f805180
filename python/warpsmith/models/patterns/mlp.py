"""Feed-forward blocks: layers in a row, of which one may be a gate.

The layers are looked at anew in each call. One that has a hook or an adapter is called, not fused.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from .._parts import activate, activation_of, gate, gate_halves, weight_of
from .._recognize import INPUT, Expression, Recording
from .norm import operands

# The name of a child module, or else what stands for a call of one of PyTorch's functions.
Layer = str | Callable[[Tensor], Tensor]
_ACTIVATIONS = {
    "silu": nn.SiLU(),
    "relu": nn.ReLU(),
    "gelu": nn.GELU(),
    "gelu_tanh": nn.GELU("tanh"),
}


def _resolved(module: nn.Module, layer: Layer) -> Any:
    return module._modules[layer] if isinstance(layer, str) else layer


def _in_turn(module: nn.Module, layers: Sequence[Layer], x: Tensor) -> Tensor:
    waiting = [_resolved(module, layer) for layer in reversed(layers)]
    while waiting:
        layer = waiting.pop()
        is_activated = bool(waiting) and isinstance(layer, nn.Module) and activation_of(waiting[-1])
        x = activate(layer, waiting.pop(), x) if is_activated else layer(x)
    return x


class Gate(NamedTuple):
    """`activation(gate) * up`, where the two come from two children or are halves of the input."""

    activation: Layer
    projections: tuple[str, str] | None
    gate_half: int = 0

    def __call__(self, module: nn.Module, x: Tensor) -> Tensor:
        activation = _resolved(module, self.activation)
        if self.projections is None:
            halves = x.chunk(2, -1)
            return gate_halves(halves[self.gate_half], halves[1 - self.gate_half], activation)
        first, second = (_resolved(module, name) for name in self.projections)
        return gate(first, second, activation, x)


class Mlp(NamedTuple):
    before: Sequence[Layer]
    gate: Gate | None
    after: Sequence[Layer]

    def gives(self, module: nn.Module) -> str | None:
        if self.gate is not None:
            if activation_of(_resolved(module, self.gate.activation)) in (None, "relu"):
                return None
            return "gated_linear" if self.gate.projections else "its gate in one kernel"
        pairs = itertools.pairwise(_resolved(module, layer) for layer in self.after)
        fuses = any(weight_of(first) is not None and activation_of(x) for first, x in pairs)
        return "linear with its activation" if fuses else None

    def __call__(self, module: nn.Module, input: Tensor) -> Tensor:
        if self.gate is not None:
            input = self.gate(module, _in_turn(module, self.before, input))
        return _in_turn(module, self.after, input)


def _last_layer(expression: Expression) -> tuple[Layer, Expression] | None:
    match expression:
        case ("child", name, input):
            return name, input
        case ("activation", name, input):
            return _ACTIVATIONS[name], input
        case ("dropout", p, input, _):
            return partial(F.dropout, p=p), input
    return None


def _layers_of(expression: Expression) -> tuple[list[Layer], Expression]:
    """The layers in which it ends, and what goes into the first of them."""
    layers: list[Layer] = []
    while last := _last_layer(expression):
        layers.insert(0, last[0])
        expression = last[1]
    return layers, expression


def _gate_of(expression: Expression) -> tuple[Gate, Expression] | None:
    for activated, up in operands(expression, "mul"):
        match _last_layer(activated), up:
            case (activation, ("child", first, input)), ("child", second, other) if input == other:
                return Gate(activation, (first, second)), input
            case (activation, ("half", i, input)), ("half", j, other) if input == other and i != j:
                return Gate(activation, None, i), input
    return None


def match(recording: Recording, _: nn.Module) -> Mlp | None:
    after, rest = _layers_of(recording.result)
    gated, rest = _gate_of(rest) or (None, rest)
    before, rest = _layers_of(rest)
    used = [*before, *after, *([gated.activation, *(gated.projections or ())] if gated else [])]
    # A child whose result is not used may be called for its side effects.
    is_whole = sum(isinstance(layer, str) for layer in used) == recording.child_calls
    # The dtype that a child returns is not known.
    if rest != INPUT or not is_whole or recording.depends_on_dtypes:
        return None
    return Mlp(before, gated, after)
