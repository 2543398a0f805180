"""Linear layers, with the activation or the gate that follows them."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ...ops.elementwise import gate_product
from ...ops.matmul import GATED_LINEAR, gated_linear
from .. import weights
from ..recording.facts import name_of, rank_of
from ..recording.forms import activate
from ._nodes import Part, Rewriting, is_last_dim, is_parameter, is_sole, operands
from .activation import Activation


@dataclass(frozen=True)
class Linear(Part):
    """It takes a layer as `weights` describes it."""

    activation: str | None = None

    def gives(self) -> str:
        return "linear with its activation" if self.activation else "linear"

    def __call__(self, input: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
        return weights.linear(input, weight, bias, self.activation)


PLAIN = Linear()


@dataclass(frozen=True)
class Linears(Part):
    """Layers of one input, in training."""

    def gives(self) -> str:
        return PLAIN.gives()

    def __call__(self, input: Tensor, *layers: Any) -> list[Tensor]:
        return weights.linears(input, *layers)


@dataclass(frozen=True)
class Fp8Linears(Linears):
    def gives(self) -> str:
        return "linear layers that share an input in fp8"


@dataclass(frozen=True)
class Gate(Part):
    """`activation(gate) * up`"""

    activation: str

    def gives(self) -> str:
        return "silu_mul" if self.activation == "silu" else "gelu_mul"

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        if not isinstance(up, Tensor) or gate.shape != up.shape or gate.dtype is not up.dtype:
            return Activation(self.activation)(gate) * up
        return gate_product(gate, up, self.activation)


@dataclass(frozen=True)
class GatedLinear(Part):
    """A gate whose two factors are products with one input. If they are the halves of one
    product, `gate_half` says which is activated, and only the first weight is given.
    """

    activation: str
    gate_half: int | None = None

    def gives(self) -> str:
        return "gated_linear"

    def whole_weights(self, *layers: Any) -> tuple[Any, Any] | None:
        """The gate's and the other factor's, if `gated_linear` takes them."""
        first, first_bias = weights.resolved(*layers[:2])
        second, second_bias = weights.resolved(*layers[2:])
        if first_bias is not None or second_bias is not None:
            return None
        if (half := self.gate_half) is None:
            return (first, second) if first.shape == second.shape else None
        if isinstance(first, Tensor):
            halves = first.chunk(2) if len(first) % 2 == 0 else None
        else:
            halves = first.halves()
        return None if halves is None else (halves[half], halves[1 - half])

    def __call__(self, input: Tensor, *layers: Any) -> Tensor:
        if not any(map(weights.is_fp8_layer, layers[::2])) and (
            both := self.whole_weights(*layers)
        ):
            if isinstance(both[0], Tensor) and isinstance(both[1], Tensor):
                return GATED_LINEAR.call(input, *both, self.activation, None)
            return gated_linear(input, *both, activation=self.activation)
        if (half := self.gate_half) is None:
            return Gate(self.activation)(*weights.linears(input, *layers))
        halves = PLAIN(input, *layers[:2]).chunk(2, -1)
        return Gate(self.activation)(halves[half], halves[1 - half])


def _is_size(value: Any, tensor: Node, dim: int) -> bool:
    return isinstance(value, Node) and name_of(value) == "size" and value.args == (tensor, dim)


def find_products(rewriting: Rewriting) -> None:
    """GPT-2's `Conv1D` is a product with a transposed weight, between two views."""
    for node in rewriting.nodes():
        match node:
            case Node(target=F.linear, args=(input, weight, bias)) if rank_of(weight) in (2, None):
                rewriting.replace(node, PLAIN, input, weight, bias)
            case Node(
                target="view",
                args=(
                    Node(
                        target=torch.addmm,
                        args=(bias, Node(target="view", args=(input, (-1, width))), weight),
                    ) as product,
                    (*leading, int()),
                ),
            ) if (
                is_sole(product, node) and rank_of(bias) == 1 and rank_of(input) == len(leading) + 1
            ):
                sizes = enumerate((*leading, width), -len(leading) - 1)
                if all(_is_size(size, input, dim) for dim, size in sizes):  # type: ignore[arg-type]
                    rewriting.replace(node, PLAIN, input, rewriting.insert(node, "t", weight), bias)


def is_product(value: Any, root: Node) -> bool:
    """Whether it is a plain product that can move into `root`."""
    return is_sole(value, root) and value.target == PLAIN


def _halved_product(gate: Any, up: Any, root: Node) -> tuple[Node, int] | None:
    match gate, up:
        case (
            Node(target=operator.getitem, args=(Node(target="chunk") as halves, 0 | 1 as half)),
            Node(target=operator.getitem, args=(others, 0 | 1 as other_half)),
        ) if others is halves and other_half != half and len(halves.users) == 2:
            product, count, dim = halves.args
            is_halved = count == 2 and is_last_dim(dim, product)  # type: ignore[arg-type]
            if (
                is_halved
                and is_product(product, root)
                and is_sole(gate, root)
                and is_sole(up, root)
            ):
                return product, half  # type: ignore[return-value]
    return None


def _fuse_gate(rewriting: Rewriting, node: Node, name: str, gate: Any, up: Any) -> None:
    if is_product(gate, node) and is_product(up, node) and gate.args[0] is up.args[0]:
        rewriting.replace(node, GatedLinear(name), *gate.args, *up.args[1:])
    elif halved := _halved_product(gate, up, node):
        rewriting.replace(node, GatedLinear(name, halved[1]), *halved[0].args, None, None)
    else:
        rewriting.replace(node, Gate(name), gate, up)


def _is_private(activated: Any) -> bool:
    """Whether it alone has a layer's result, so that no adapter's call can write there."""
    input = activated.args[0]
    is_fresh = input.target == PLAIN or input.meta.get("is_layer", False)
    return is_fresh and len(activated.users) == 1 == len(input.users)


def fuse_gates(rewriting: Rewriting) -> None:
    for node in rewriting.nodes():
        for activated, up in operands(node, operator.mul):
            is_gate = isinstance(activated, Node) and activated.target is activate
            is_gate = is_gate and (is_sole(activated, node) or _is_private(activated))
            is_tensor = isinstance(up, Node) and not is_parameter(up) and rank_of(up) != 0
            if is_gate and is_tensor and (name := activated.args[1]) != "relu":
                _fuse_gate(rewriting, node, name, activated.args[0], up)
                break


def fuse_activations(rewriting: Rewriting) -> None:
    for node in rewriting.nodes():
        if node.target is activate and is_product(product := node.args[0], node):
            rewriting.replace(node, Linear(str(node.args[1])), *product.args)  # type: ignore[union-attr]


def siblings(first: Node) -> list[Node]:
    """It and the other plain products of its input that can be computed with it."""
    others = (
        x
        for x in first.graph.nodes
        if x.target == first.target == PLAIN
        and x.args[0] is first.args[0]
        and x.meta["epoch"] == first.meta["epoch"]
        and all(y is None or is_parameter(y) or y.op == "placeholder" for y in x.args[1:])
    )
    return list(dict.fromkeys([first, *others]))


def join_products(rewriting: Rewriting, products: list[Node], part: Part) -> None:
    """The part takes the input and each layer, and gives their results."""
    layers = (argument for x in products for argument in x.args[1:])
    rewriting.replace_together(products, part, products[0].args[0], *layers)


def _trains_in_fp8(product: Any) -> bool:
    return weights.is_fp8_layer(product.args[1].meta.get("example"))


def share_fp8_inputs(rewriting: Rewriting) -> None:
    for node in rewriting.tape.graph.nodes:
        if node.target == PLAIN and _trains_in_fp8(node):
            group = list(filter(_trains_in_fp8, siblings(node)))
            if len(group) > 1:
                join_products(rewriting, group, Fp8Linears())


def share_input_gradients(rewriting: Rewriting) -> None:
    for node in rewriting.tape.graph.nodes:
        group = siblings(node) if node.target == PLAIN else []
        if len(group) > 1 and rewriting.tape.ask(torch.is_grad_enabled):
            join_products(rewriting, group, Linears())
