"""Layers with LoRA adapters: those that share an input, and what comes before and after them."""

import operator
from dataclasses import dataclass, replace
from typing import Any, cast

from torch import Tensor
from torch.fx import Node

from ...ops._lora import Layer, Recipe, lora_gated_mlp, lora_linears
from .. import _lora, weights
from .._quantized_linear import QuantizedLinear
from ..recording.facts import is_number
from ._nodes import Part, Rewriting, is_parameter, is_sole, operands
from .activation import Activation
from .mlp import PLAIN, Gate
from .norm import Norm, can_add


def _is_adapted(weight: Any) -> bool:
    return not isinstance(weight, Tensor | QuantizedLinear)


def _read(layers: Any) -> list[Layer]:
    return [Layer(x, bias) if isinstance(x, Tensor) else _lora.layer_of(x) for x, bias in layers]


def _is_like_result(residual: Any, input: Tensor, layer: Layer) -> bool:
    shape = (*input.shape[:-1], layer.weight.shape[0])
    return can_add(input, residual) and residual.shape == shape


@dataclass(frozen=True)
class LoraLinears(Part):
    """Layers of one input, each a weight and a bias. One with an adapter is its own weight."""

    # What has made the input from `sources`, if that is cheap to do again.
    maker: Any = None

    def gives(self) -> str:
        return "linear with LoRA"

    def recipe(self, sources: Any) -> Recipe | None:
        # Otherwise the maker has not kept its input, and the model may go on to change that.
        is_kept = self.maker is not None and sources[0].requires_grad
        is_kept = is_kept and all(x is None or isinstance(x, Tensor) for x in sources)
        return Recipe(self.maker, sources) if is_kept else None

    def __call__(self, input: Tensor, layers: Any, sources: Any = (), residual: Any = None) -> Any:
        found, recipe = _read(layers), self.recipe(sources)
        if not all(_lora.takes(input, layer) for layer in found):
            outputs: Any = [
                weight(input) if _is_adapted(weight) else weights.linear(input, weight, bias)
                for weight, bias in layers
            ]
        elif _is_like_result(residual, input, found[0]):
            return lora_linears(input, found, residual, recipe)
        else:
            outputs = lora_linears(input, found, None, recipe)
        return outputs if residual is None else [residual + outputs[0]]


@dataclass(frozen=True)
class LoraGatedMlp(Part):
    """The gate's and the other factor's layers, and then the last one."""

    first: LoraLinears
    last: LoraLinears  # whose maker is the gate

    def gives(self) -> str:
        return "gated MLP with LoRA"

    def __call__(self, input: Tensor, layers: Any, sources: Any, residual: Any) -> Any:
        gate, up, down = found = _read(layers)
        is_paired = gate.weight.shape == up.weight.shape and gate.bias is None and up.bias is None
        takes = _lora.takes(input, gate) and _lora.takes(input, up)
        if not (is_paired and takes and _lora.takes(input, down, gate.weight.shape[0])):
            factors = self.first(input, layers[:2], sources)
            return self.last(self.last.maker(*factors), layers[2:], factors, residual)
        addend = residual if _is_like_result(residual, input, down) else None
        recipe = self.first.recipe(sources)
        output = lora_gated_mlp(input, found, self.last.maker.activation, addend, recipe)
        return [output if addend is residual else residual + output]


def _layer_in(node: Node) -> tuple[Any, Any] | None:
    """The weight and the bias of a product that can be computed with an adapted one."""
    if node.target is _lora.adapted:
        return node.args[1], None
    if node.target != PLAIN:
        return None
    weight: Any = node.args[1]
    bias: Any = node.args[2]
    example = weight.meta.get("example")
    is_matrix = is_parameter(weight) and example.dim() == 2
    fits = bias is None or (is_parameter(bias) and bias.meta["rank"] == 1)
    return (weight, bias) if fits and (is_matrix or type(example) is QuantizedLinear) else None


def join_layers(rewriting: Rewriting) -> None:
    for node in rewriting.tape.graph.nodes:
        if node.target is not _lora.adapted:
            continue
        input, epoch = node.args[0], node.meta["epoch"]
        group = {
            x: layer
            for x in rewriting.tape.graph.nodes
            if (layer := _layer_in(x)) and x.args[0] is input and x.meta["epoch"] == epoch
        }
        layers = list(group.values())
        rewriting.replace_together(list(group), LoraLinears(), input, layers, (), None)


def fuse_residuals(rewriting: Rewriting) -> None:
    """Where a norm follows, `fuse_sums` has taken the addition already."""
    for node in rewriting.nodes() if rewriting.may_relayout else ():
        for item, residual in operands(node, operator.add):
            if not (is_sole(item, node) and item.target is operator.getitem):
                continue
            layer = item.args[0]
            is_one = isinstance(layer.target, LoraLinears) and len(layer.args[1]) == 1
            if (
                is_one
                and layer.args[3] is None
                and residual is not item
                and not is_number(residual)
            ):
                results = rewriting.insert(node, layer.target, *layer.args[:3], residual)
                rewriting.replace(node, operator.getitem, results, 0)
                break


def recompute_inputs(rewriting: Rewriting) -> None:
    """A's gradient needs the input. A norm or a gate keeps its own, from which that follows."""
    for node in rewriting.nodes():
        if isinstance(part := node.target, LoraLinears):
            made: Any = node.args[0]
            if isinstance(made.target, Norm | Gate | Activation) and (
                made.meta["epoch"] == node.meta["epoch"]
            ):
                node.target = replace(part, maker=made.target)
                node.update_arg(2, made.args)


def fuse_gated_mlps(rewriting: Rewriting) -> None:
    for node in rewriting.nodes():
        if not (isinstance(node.target, LoraLinears) and isinstance(node.target.maker, Gate)):
            continue
        match node.args:
            case (
                made,
                [down],
                (
                    Node(target=operator.getitem, args=(Node() as first, 0)) as gate,
                    Node(target=operator.getitem, args=(other, 1)) as up,
                ),
                residual,
            ) if other is first and isinstance(first.target, LoraLinears):
                input, layers, sources, _ = cast(Any, first.args)
                is_private = is_sole(made, node) and len(gate.users) == 2 == len(up.users)
                if is_private and len(layers) == 2 and first.meta["epoch"] == node.meta["epoch"]:
                    part = LoraGatedMlp(first.target, node.target)
                    rewriting.replace(node, part, input, [*layers, down], sources, residual)
