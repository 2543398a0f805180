"""The patterns of a decoding step, after which a Llama-like layer is five kernels.

Each part asks its kernel, and runs what it stands for if the kernel declines.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node

from ..models import patterns
from ..models.patterns import Part, Rewriting, residuals
from ..models.patterns._nodes import is_parameter, is_sole, operands
from ..models.patterns.mlp import PLAIN, GatedLinear, Linear
from ..models.patterns.norm import Norm
from ..models.patterns.residuals import LinearResidual
from ..models.patterns.rope import Rope
from ..models.recording.facts import is_number
from ..ops import decoding
from ..ops.decoding import Epilogue, HeadNorms, Rotation, Weights
from ._attention import PagedAttention, attend, by_token, current_step
from ._deferred import DeferredNorm, DeferredSum, plain, prologue_for

_MOST_WEIGHTS = 3


def _weights_of(layers: Sequence[Any]) -> Weights | None:
    """From each layer's weight and bias, if they are of one kind."""
    weights = layers[::2]
    if all(isinstance(x, Tensor) for x in weights):
        found, biases = Weights(weights), layers[1::2]
    elif any(isinstance(x, Tensor) for x in weights):
        return None
    else:
        parts, biases = [x.quantized for x in weights], [x.bias for x in weights]
        formats = {(x.bits, x.group_size) for x in parts}
        if len(formats) > 1 or any(x.order is not None for x in parts):
            return None
        found = Weights([x.codes for x in parts], [x.groups for x in parts], (), *formats.pop())
    given = [x for x in biases if x is not None]
    return found._replace(biases=given) if len(given) in (0, len(biases)) else None


def _project(value: Tensor, weights: Weights | None, epilogue: Epilogue) -> Tensor | None:
    if weights is None or value.dim() < 2:
        return None
    input, prologue, pending = prologue_for(value)
    results = decoding.project(input.flatten(0, -2), weights, prologue, epilogue)
    if results is None:
        return None
    if pending is not None:
        pending.value = results[1].view(input.shape)
    return results[0].unflatten(0, value.shape[:-1])


class _Fused(Part):
    def gives(self) -> str:
        return "a kernel of the decoding step"


@dataclass(frozen=True)
class Projections(_Fused):
    """Up to three linear layers of one input."""

    linear: Linear

    def __call__(self, input: Tensor, *layers: Any) -> tuple[Tensor, ...]:
        weights = _weights_of(layers)
        output = _project(input, weights, Epilogue(self.linear.activation))
        if weights is not None and output is not None:
            return output.split([len(x) for x in weights.values], -1)
        pairs = zip(layers[::2], layers[1::2], strict=True)
        return tuple(self.linear(plain(input), *pair) for pair in pairs)


@dataclass(frozen=True)
class GatedProjection(_Fused):
    gated: GatedLinear

    def __call__(self, input: Tensor, *layers: Any) -> Tensor:
        half = self.gated.gate_half
        weights = _weights_of(layers if half is None else layers[:2])
        if weights is not None and half is not None:
            halves = (x and x[0].chunk(2)[:: -1 if half else 1] for x in weights[:3])
            weights = Weights._make((*halves, *weights[3:]))
        output = _project(input, weights, Epilogue(self.gated.activation, gated=True))
        return self.gated(plain(input), *layers) if output is None else output


@dataclass(frozen=True)
class ResidualProjection(_Fused):
    added: LinearResidual

    def __call__(self, input: Tensor, weight: Any, bias: Any, scale: Any, residual: Any) -> Tensor:
        residual, output = plain(residual), None
        if scale is None and residual.dim() > 1 and residual.shape[:-1] == input.shape[:-1]:
            epilogue = Epilogue(residual=residual.flatten(0, -2))
            output = _project(input, _weights_of((weight, bias)), epilogue)
        return self.added(plain(input), weight, bias, scale, residual) if output is None else output


@dataclass(frozen=True, eq=False)
class StepAttention(_Fused):
    """The norms of the queries and the keys, their rotation, and attention."""

    norm: Norm | None
    rope: Rope | None

    def _fused(self, heads: Any, weights: Any, rotation: Any, options: Any) -> Tensor | None:
        step, (q, k, _) = current_step.get(), heads
        norms, turn = HeadNorms(), Rotation()
        if (norm := self.norm) is not None:
            if not norm.keeps_dtype(q):
                return None
            norms = HeadNorms(weights, norm.offset, norm.eps or 0.0)
        if self.rope is not None:
            if (tables := self.rope.tables_for(q, k, *rotation)) is None:
                return None
            turn = Rotation(tables[0][0], tables[1][0], self.rope.interleaved)
        scoring = step.scoring(q, *options)
        output = decoding.attend(list(map(by_token, heads)), norms, turn, step.paged(), scoring)
        step.layer += output is not None
        return None if output is None else output[None]

    def __call__(self, heads: Any, weights: Any, rotation: Any, options: Any) -> Tensor:
        q, k, v = heads = tuple(map(plain, heads))
        if (output := self._fused(heads, weights, rotation, options)) is not None:
            return output
        if self.norm is not None:
            q, k = self.norm(q, weights[0], None), self.norm(k, weights[1], None)
        if self.rope is not None:
            q, k = self.rope(q, k, *rotation)
        return attend(q, k, v, *options)


def _before_rope(q: Any, k: Any, root: Node) -> Node | None:
    match q, k:
        case (
            Node(target=operator.getitem, args=(Node(target=Rope()) as rope, 0)),
            Node(target=operator.getitem, args=(other, 1)),
        ) if other is rope and is_sole(q, root) and is_sole(k, root):
            return rope
    return None


def _before_norm(heads: Any, root: Node) -> tuple[Node, bool] | None:
    """The norm's node, and whether the heads are transposed after it."""
    is_moved = is_sole(heads, root) and heads.target == "transpose" and heads.args[1:] == (1, 2)
    node = heads.args[0] if is_moved else heads
    match node:
        case Node(target=Norm(centres=False, eps=float(), shape=None | (_,)), args=(_, Node(), _)):
            return (node, is_moved) if is_sole(node, root) else None
    return None


def _fuse_attention(rewriting: Rewriting) -> None:
    for node in rewriting.nodes():
        if not isinstance(node.target, PagedAttention):
            continue
        q, k, v, *options = node.args
        rope, rotation, norm, weights = None, (), None, []
        if rotated := _before_rope(q, k, node):
            rope, (q, k, *rotation) = rotated.target, rotated.args  # type: ignore[assignment]
        found: Any = [_before_norm(x, node) for x in (q, k)]
        if all(found) and len({(x.target.eps, x.target.offset) for x, _ in found}) == 1:
            norm, weights = found[0][0].target, [x.args[1] for x, _ in found]
            q, k = (
                rewriting.insert(node, "transpose", x.args[0], 1, 2) if is_moved else x.args[0]
                for x, is_moved in found
            )
        part = StepAttention(norm, rope)  # type: ignore[arg-type]
        rewriting.replace(node, part, (q, k, v), weights, tuple(rotation), tuple(options))


def _defer_norms(rewriting: Rewriting) -> None:
    for node in rewriting.nodes():
        for normed, skip in operands(node, operator.add):
            if is_sole(normed, node) and isinstance(normed.target, Norm) and not is_number(skip):
                rewriting.replace(node, DeferredSum(normed.target), *normed.args, skip)
                break
        if isinstance(node.target, Norm):
            rewriting.replace(node, DeferredNorm(node.target), *node.args)


def _siblings(first: Node) -> list[Node]:
    """The products of its input that can be computed with it."""
    others = (
        x
        for x in first.graph.nodes
        if x.target == first.target == PLAIN
        and x.args[0] is first.args[0]
        and x.meta["epoch"] == first.meta["epoch"]
        and all(y is None or is_parameter(y) or y.op == "placeholder" for y in x.args[1:])
    )
    return list(dict.fromkeys([first, *others]))[:_MOST_WEIGHTS]


def _fuse_products(rewriting: Rewriting) -> None:
    for node in rewriting.tape.graph.nodes:
        if isinstance(part := node.target, GatedLinear):
            rewriting.replace(node, GatedProjection(part), *node.args)
        elif isinstance(part, LinearResidual):
            rewriting.replace(node, ResidualProjection(part), *node.args)
        elif isinstance(part, Linear):
            group = _siblings(node)
            layers = (argument for x in group for argument in x.args[1:])
            results = rewriting.insert(node, Projections(part), node.args[0], *layers)
            items = [
                rewriting.insert(node, operator.getitem, results, i) for i in range(len(group))
            ]
            for product, item in zip(group, items, strict=True):
                # Side by side, the results are no longer contiguous.
                for user in product.users if len(group) > 1 else ():
                    user.target = "reshape" if user.target == "view" else user.target
                rewriting.forward(product, item)


def _compute_for_others(rewriting: Rewriting) -> None:
    """Our ops would hand a deferred tensor to PyTorch."""
    for node in rewriting.nodes():
        part = node.target
        if isinstance(part, Part) and not isinstance(part, _Fused | DeferredNorm | DeferredSum):
            for input in node.all_input_nodes:
                node.replace_input_with(input, rewriting.insert(node, plain, input))


PASSES: patterns.Passes = (
    *patterns.BEFORE_RESIDUALS,
    lambda rewriting: residuals.fuse_residuals(rewriting, before_norms=True),
    _fuse_attention,
    _defer_norms,
    _fuse_products,
    _compute_for_others,
)
