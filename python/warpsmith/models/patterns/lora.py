"""Layers with LoRA adapters: those that share an input, and what comes before and after them."""

import operator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.fx import Node

from ...ops._lora import Layer, Recipe, lora_linears
from .. import _lora, weights
from .._quantized_linear import QuantizedLinear
from ..recording.facts import is_number
from ._nodes import Part, Rewriting, is_parameter, is_sole, operands
from .activation import Activation
from .mlp import PLAIN, Gate
from .norm import Norm, can_add


def _is_adapted(weight: Any) -> bool:
    return not isinstance(weight, Tensor | QuantizedLinear)


@dataclass(frozen=True)
class LoraLinears(Part):
    """Layers of one input, each a weight and a bias. One with an adapter is its own weight."""

    # What has made the input from `sources`, if that is cheap to do again.
    maker: Any = None

    def gives(self) -> str:
        return "linear with LoRA"

    def __call__(self, input: Tensor, layers: Any, sources: Any = (), residual: Any = None) -> Any:
        found = [
            Layer(weight, bias) if isinstance(weight, Tensor) else _lora.layer_of(weight)
            for weight, bias in layers
        ]
        # Otherwise the maker has not kept its input, and the model may go on to change that.
        is_kept = self.maker is not None and sources[0].requires_grad
        is_kept = is_kept and all(x is None or isinstance(x, Tensor) for x in sources)
        recipe = Recipe(self.maker, sources) if is_kept else None
        shape = (*input.shape[:-1], found[0].weight.shape[0])
        adds = can_add(input, residual) and residual.shape == shape
        if not all(_lora.takes(input, layer) for layer in found):
            outputs: Any = [
                weight(input) if _is_adapted(weight) else weights.linear(input, weight, bias)
                for weight, bias in layers
            ]
        elif adds:
            return lora_linears(input, found, residual, recipe)
        else:
            outputs = lora_linears(input, found, None, recipe)
        return outputs if residual is None else [residual + outputs[0]]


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
