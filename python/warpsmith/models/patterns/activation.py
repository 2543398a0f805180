"""Activations that a model spells out as a formula, such as GPT-2's GELU.

A formula of smooth functions of one tensor is compared with each activation at some points. Two
different formulas of that kind do not agree at so many.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node

from ...ops.elementwise import GELU, SILU
from ..recording.facts import name_of
from ..recording.forms import activate
from ._nodes import Part, Rewriting, is_undisturbed

_POINTS = [0.37 * i + 0.01 for i in range(-30, 31)]
# Constants are often written with seven or eight digits.
_TOLERANCE = 1e-6


def _sigmoid(x: float) -> float:
    return 0.5 + 0.5 * math.tanh(x / 2)


_CURVES = {"tanh": math.tanh, "erf": math.erf, "sigmoid": _sigmoid}
_SMOOTH: dict[str, Callable[..., float]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "neg", "pow")},
    **_CURVES,
}
_ACTIVATIONS: dict[str, Callable[[float], float]] = {
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}


def _variable_of(node: Any, found: set[Node], names: set[str]) -> None:
    if isinstance(node, Node) and node not in found:
        if name_of(node) in _SMOOTH:
            names.add(name_of(node))
            for operand in node.args:
                _variable_of(operand, found, names)
        else:
            found.add(node)


def _value(node: Any, variable: Node, x: float) -> float:
    if not isinstance(node, Node):
        return node
    if node is variable:
        return x
    return _SMOOTH[name_of(node)](*(_value(operand, variable, x) for operand in node.args))


def _is_small(node: Any, depth: int = 12) -> bool:
    """So that following the formula stays quick."""
    if not isinstance(node, Node) or name_of(node) not in _SMOOTH:
        return True
    return depth > 0 and all(_is_small(operand, depth - 1) for operand in node.args)


def fuse_formulas(rewriting: Rewriting) -> None:
    for node in rewriting.nodes():
        variables: set[Node] = set()
        names: set[str] = set()
        if name_of(node) != "mul" or not _is_small(node):
            continue
        _variable_of(node, variables, names)
        if len(variables) != 1 or not names & set(_CURVES):
            continue
        (input,) = variables
        try:
            values = [_value(node, input, x) for x in _POINTS]
        except (ArithmeticError, TypeError):
            continue
        for name, function in _ACTIVATIONS.items():
            errors = (abs(value - function(x)) for x, value in zip(_POINTS, values, strict=True))
            if max(errors) < _TOLERANCE and is_undisturbed(node, [input]):
                rewriting.replace(node, activate, input, name)


@dataclass(frozen=True)
class Activation(Part):
    name: str

    def gives(self) -> str:
        return self.name.removesuffix("_tanh")

    def __call__(self, input: Tensor) -> Tensor:
        if self.name == "silu":
            return SILU.call(input, None)
        return GELU.call(input, "none" if self.name == "gelu" else "tanh", None)


def use_kernels(rewriting: Rewriting) -> None:
    """For the activations that no product has taken."""
    for node in rewriting.nodes():
        match node:
            case Node(args=(input, str(name))) if node.target is activate and name != "relu":
                rewriting.replace(node, Activation(name), input)
