"""A router's choice, the gate of an expert, and the residual that follows an expert layer."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...ops.moe import Gate
from ...ops.route import route
from ..recording.facts import is_number, name_of, rank_of
from ..recording.forms import activate, cast
from ._nodes import Part, Rewriting, is_last_dim, is_sole, operands, uncast
from .norm import can_add

_QUICK_GELU_SLOPE = 1.702


@dataclass(frozen=True)
class Experts(Part):
    """One of transformers' modules of experts. `forward` is our entry in its interface."""

    forward: Callable[..., Tensor]

    def gives(self) -> str:
        return "moe"

    def __call__(self, module: Any, input: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        return self.forward(module, input, experts, weights)


@dataclass(frozen=True)
class ExpertsResidual(Part):
    """`experts(...).view(sizes) + residual`"""

    experts: Experts

    def gives(self) -> str:
        return "moe with its residual"

    def __call__(
        self,
        module: Any,
        input: Tensor,
        experts: Tensor,
        weights: Tensor,
        sizes: Any,
        residual: Tensor,
    ) -> Tensor:
        if can_add(input, residual) and residual.shape == tuple(sizes):
            added = residual.reshape(input.shape)
            return self.experts.forward(module, input, experts, weights, added).view(sizes)
        return residual + self.experts(module, input, experts, weights).view(sizes)


@dataclass(frozen=True)
class Route(Part):
    """The weights and the indices, as `topk` gives them."""

    top_k: int
    normalize: bool

    def gives(self) -> str:
        return "route"

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        experts, weights = route(logits, self.top_k, normalize=self.normalize)
        return weights, experts


def _arguments(node: Any, method: str, names: tuple[str, ...]) -> dict[str, Any] | None:
    """Of a call that has no form, as a method or as a function of `torch`."""
    if not isinstance(node, Node) or node.target not in (method, getattr(torch, method)):
        return None
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    return given if len(node.args) <= len(names) and given.keys() <= set(names) else None


def _items_of(pair: Node) -> tuple[Node, Node] | None:
    items = {x.args[1]: x for x in pair.users if x.target is operator.getitem}
    return (items[0], items[1]) if len(pair.users) == 2 and items.keys() == {0, 1} else None


def _is_softmax(node: Any, like: Node) -> bool:
    return (
        isinstance(node, Node) and node.target is torch.softmax and is_last_dim(node.args[1], like)
    )


def _normalising(values: Node) -> list[Node]:
    """The two steps of `values /= values.sum(-1, keepdim=True)`, if nothing else uses them."""
    if len(values.users) != 2:
        return []
    total, quotient = sorted(values.users)
    summed = _arguments(total, "sum", ("input", "dim", "keepdim")) or {}
    is_sum = is_last_dim(summed.get("dim"), values) and summed.get("keepdim") is True
    is_division = quotient.target in (operator.truediv, operator.itruediv) and quotient.args == (
        values,
        total,
    )
    is_alone = len(total.users) == 1 and total.meta["epoch"] == values.meta["epoch"]
    return [total, quotient] if is_sum and is_division and is_alone else []


def _softmax_of(values: Node) -> list[Node]:
    """It, and any conversion to their own dtype before it, if that is all that uses them."""
    steps = [x for x in values.users if x.target is not getattr]
    if len(steps) == 1 and steps[0].target is cast and len(steps[0].users) == 1:
        dtype: Any = steps[0].args[1]
        is_idle = isinstance(dtype, Node) and dtype.args == (values, "dtype")
        steps += list(steps[0].users) if is_idle else []
    elif len(values.users) != 1:
        return []
    is_near = bool(steps) and steps[-1].meta["epoch"] == values.meta["epoch"]
    return steps if is_near and _is_softmax(steps[-1], values) else []


def _fuse_router(rewriting: Rewriting, node: Node) -> None:
    chosen = _arguments(node, "topk", ("input", "k", "dim"))
    if not chosen or type(chosen.get("k")) is not int or (items := _items_of(node)) is None:
        return
    (values, indices), scores = items, chosen["input"]
    if not is_last_dim(chosen.get("dim", -1), scores):
        return
    values.meta["rank"] = rank_of(scores)
    if _is_softmax(scores, scores) and is_sole(scores, node):
        before, after = scores.args[0], _normalising(values)
    elif after := _softmax_of(values):
        before = scores
    else:
        return
    # Our weights are float32, and the kernel widens its logits by itself.
    is_widened = (
        isinstance(before, Node) and before.target is cast and before.args[1] is torch.float32
    )
    logits = before.args[0] if is_widened and before.meta["epoch"] == node.meta["epoch"] else before
    pair = rewriting.insert(node, Route(chosen["k"], bool(after)), logits)
    weights = rewriting.insert(node, operator.getitem, pair, 0)
    dtype = torch.float32 if is_widened else rewriting.insert(node, getattr, before, "dtype")
    if after and after[-1].meta.get("mutates"):
        rewriting.forget_write(after[-1])
    for step in (node, *after):
        step.meta["pure"] = True
    rewriting.forward(after[-1] if after else values, rewriting.insert(node, cast, weights, dtype))
    rewriting.forward(indices, rewriting.insert(node, operator.getitem, pair, 1))


def _keep_weights_wide(rewriting: Rewriting, layer: Node) -> None:
    """`moe` takes `route`'s weights as they are, which spares a kernel and a rounding."""
    weights: Any = layer.args[3]
    match uncast(weights):
        case Node(target=operator.getitem, args=(Node(target=Route()), 0)) as wide:
            layer.update_arg(3, wide)
            rewriting.prune()


def fuse_routers(rewriting: Rewriting) -> None:
    for node in rewriting.nodes():
        _fuse_router(rewriting, node)
    for node in rewriting.nodes():
        if isinstance(node.target, Experts):
            _keep_weights_wide(rewriting, node)


def fuse_residuals(rewriting: Rewriting) -> None:
    for node in rewriting.nodes():
        for value, residual in operands(node, operator.add):
            is_view = is_sole(value, node) and name_of(value) in ("view", "reshape")
            if (
                is_view
                and is_sole(layer := value.args[0], node)
                and isinstance(layer.target, Experts)
                and not is_number(residual)
            ):
                rewriting.replace(
                    node, ExpertsResidual(layer.target), *layer.args, value.args[1], residual
                )
                break


def _unclamped(value: Any) -> tuple[Any, Any, Any]:
    given = _arguments(value, "clamp", ("input", "min", "max"))
    return (given["input"], given.get("min"), given.get("max")) if given else (value, None, None)


def _activation_of(value: Any) -> tuple[Any, str] | None:
    if isinstance(value, Node) and value.target is activate:
        return value.args[0], str(value.args[1])
    for gate, sigmoid in operands(value, operator.mul):
        is_sigmoid = isinstance(sigmoid, Node) and sigmoid.target == "sigmoid"
        if is_sigmoid and (gate, _QUICK_GELU_SLOPE) in operands(sigmoid.args[0], operator.mul):
            return gate, "quick_gelu"
    return None


def _is_interleaved(gate: Any, up: Any, sums: Node) -> bool | None:
    """None unless they are the first and the second half of the sums, in one way or the other."""
    if not all(isinstance(x, Node) and x.target is operator.getitem for x in (gate, up)):
        return None
    (source, first), (other, second) = gate.args, up.args
    if source is other is sums:
        is_even = first in ((..., slice(None, None, 2)), (..., slice(0, None, 2)))
        return True if is_even and second == (..., slice(1, None, 2)) else None
    is_halved = (
        source is other
        and source.target == "chunk"
        and source.args in ((sums, 2, -1), (sums, 2, 1))
    )
    return False if is_halved and (first, second) == (0, 1) else None


def gate_in(result: Any, sums: Node) -> Gate | None:
    """What `result` is of the matrix `sums`, if `moe` can compute it."""
    for activated, factor in operands(result, operator.mul):
        if (found := _activation_of(activated)) is None:
            continue
        shifted = ((x, y) for x, y in operands(factor, operator.add) if type(y) in (int, float))
        factor, offset = next(shifted, (factor, 0))
        (gate, least, limit), (up, *bounds) = _unclamped(found[0]), _unclamped(factor)
        is_limit = type(limit) in (int, float) and limit > 0
        is_alike = bounds == [-limit, limit] if is_limit else [limit, *bounds] == [None] * 3
        if least is not None or not is_alike:
            return None
        if (interleaved := _is_interleaved(gate, up, sums)) is not None:
            return Gate(found[1], float(limit) if is_limit else None, float(offset), interleaved)
    return None
