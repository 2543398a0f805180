"""An expert layer in a decoding step, which for a few tokens is two kernels after its router's."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..models.experts_interface import arguments_for
from ..models.patterns import Part, Rewriting
from ..models.patterns._nodes import is_sole
from ..models.patterns.experts import Experts, ExpertsResidual, Route
from ..ops.moe import ROUTED_MOE
from ._attention import current_step


@dataclass(frozen=True)
class RoutedExperts(Part):
    route: Route
    layer: Experts | ExpertsResidual

    def gives(self) -> str:
        return f"{self.layer.gives()}, which routes its tokens itself"

    def _fused(self, module: Any, input: Tensor, logits: Tensor, *added: Any) -> Tensor | None:
        sizes, residual = added or (input.shape, None)
        if residual is not None:
            if residual.shape != tuple(sizes) or residual.dtype is not input.dtype:
                return None
            residual = residual.reshape(input.shape)
        shape = len(input), self.route.top_k
        unread = input.new_empty(shape, dtype=torch.int32), input.new_empty(shape)
        arguments = arguments_for(module, input, *unread, residual)
        if arguments is None:
            return None
        output = ROUTED_MOE.attempt(logits, self.route.normalize, *arguments, None)
        return None if output is None else output.view(sizes)

    def __call__(self, module: Any, input: Tensor, logits: Tensor, *added: Any) -> Tensor:
        if (output := self._fused(module, input, logits, *added)) is not None:
            return output
        weights, experts = self.route(logits)
        return self.layer(module, input, experts, weights, *added)


def fuse_routing(rewriting: Rewriting) -> None:
    for node in rewriting.nodes():
        if not isinstance(node.target, Experts | ExpertsResidual):
            continue
        module, input, experts, weights, *added = node.args
        match experts, weights:
            case (
                Node(target=operator.getitem, args=(Node(target=Route() as route) as pair, 1)),
                Node(target=operator.getitem, args=(other, 0)),
            ) if other is pair and is_sole(experts, node) and is_sole(weights, node):
                rewriting.replace(
                    node, RoutedExperts(route, node.target), module, input, *pair.args, *added
                )


def reaches_experts(node: Node) -> bool:
    return any(
        isinstance(user.target, Experts | ExpertsResidual | RoutedExperts)
        or (user.target in ("view", "reshape") and reaches_experts(user))
        for user in node.users
    )


def zeros_like(input: Tensor) -> Tensor:
    """Kept with the tables, so that a step has no kernel for them."""
    key, tables = (input.shape, input.dtype), current_step.get().tables
    if key not in tables:
        tables[key] = torch.zeros(input.shape, dtype=input.dtype, device=input.device)
    return tables[key]
