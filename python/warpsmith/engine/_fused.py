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
from ..models.patterns import Part, Rewriting, linear_attention, residuals
from ..models.patterns._nodes import is_sole, operands, same
from ..models.patterns.mlp import GatedLinear, Linear, join_products, siblings
from ..models.patterns.norm import Norm
from ..models.patterns.residuals import LinearResidual
from ..models.patterns.rope import Rope
from ..models.recording.facts import is_number, name_of
from ..models.weights import resolved
from ..ops import decoding
from ..ops.decoding import Epilogue, HeadNorms, Rotation
from ._attention import Decode, Extend, PagedAttention, attend, by_token, current_step
from ._deferred import DeferredNorm, DeferredSum, plain
from ._fused_experts import fuse_routing, reaches_experts, zeros_like
from ._fused_mixer import fuse_mixers
from ._products import project

_MOST_WEIGHTS = 3


def _resolved(layers: Sequence[Any]) -> list[tuple[Any, Any]]:
    return [resolved(*pair) for pair in zip(layers[::2], layers[1::2], strict=True)]


def _halves(weight: Any, bias: Tensor | None) -> list[tuple[Any, Any]]:
    halves = weight.chunk(2) if isinstance(weight, Tensor) else weight.halves() or ()
    return list(zip(halves, (None, None) if bias is None else bias.chunk(2), strict=False))


class _Fused(Part):
    def gives(self) -> str:
        return "a kernel of the decoding step"


@dataclass(frozen=True)
class Projections(_Fused):
    """Up to three linear layers of one input."""

    linear: Linear

    def __call__(self, input: Tensor, *layers: Any) -> tuple[Tensor, ...]:
        if outputs := project(input, _resolved(layers), Epilogue(self.linear.activation)):
            return tuple(outputs)
        pairs = zip(layers[::2], layers[1::2], strict=True)
        return tuple(self.linear(plain(input), *pair) for pair in pairs)


@dataclass(frozen=True)
class GatedProjection(_Fused):
    gated: GatedLinear

    def __call__(self, input: Tensor, *layers: Any) -> Tensor:
        pairs = _resolved(layers)
        if self.gated.gate_half is not None:
            pairs = _halves(*pairs[0])[:: -1 if self.gated.gate_half else 1]
        outputs = pairs and project(input, pairs, Epilogue(self.gated.activation, gated=True))
        return outputs[0] if outputs else self.gated(plain(input), *layers)


@dataclass(frozen=True)
class ResidualProjection(_Fused):
    added: LinearResidual

    def __call__(self, input: Tensor, weight: Any, bias: Any, scale: Any, residual: Any) -> Tensor:
        residual = plain(residual)
        if scale is None and residual.dim() > 1 and residual.shape[:-1] == input.shape[:-1]:
            epilogue = Epilogue(residual=residual.flatten(0, -2))
            if outputs := project(input, _resolved((weight, bias)), epilogue):
                return outputs[0]
        return self.added(plain(input), weight, bias, scale, residual)


@dataclass(frozen=True, eq=False)
class StepAttention(_Fused):
    """The norms of the queries and the keys, their rotation, and attention."""

    norm: Norm | None
    rope: Rope | None

    def _fused(
        self, heads: Any, weights: Any, rotation: Any, options: Any, gate: Tensor | None = None
    ) -> Tensor | None:
        """With a gate, only if one kernel does it all."""
        step, (q, k, _) = current_step.get(), heads
        if step.caches[step.layer].k_scale is not None:  # the kernel reads no fp8
            return None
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
        newest, output = (list(map(by_token, heads)), norms, turn), None
        single = step.spread if isinstance(step, Extend) else step
        if isinstance(single, Decode) and single.is_fused and not single.bundles_for(scoring):
            single.layer = step.layer
            output = decoding.attend(*newest, single.paged(), scoring, gate, single.earlier)
        if output is None:
            if gate is not None:
                return None
            queries = decoding.store(*newest, step.caches[step.layer][:2], step.own(step.slots))
            if queries is None:
                return None
            output = step.attend_to_stored(queries, scoring)
        step.layer += 1
        return output[None]

    def __call__(self, heads: Any, weights: Any, rotation: Any, options: Any) -> Tensor:
        q, k, v = heads = tuple(map(plain, heads))
        if (output := self._fused(heads, weights, rotation, options)) is not None:
            return output
        if self.norm is not None:
            q, k = self.norm(q, weights[0], None), self.norm(k, weights[1], None)
        if self.rope is not None:
            q, k = self.rope(q, k, *rotation)
        return attend(q, k, v, *options)


@dataclass(frozen=True, eq=False)
class GatedAttention(StepAttention):
    """The sigmoid of a gate then multiplies the result. Both are first given that `shape`."""

    def __call__(self, gate: Tensor, shape: Any, heads: Any, *others: Any) -> Tensor:  # type: ignore[override]
        heads = tuple(map(plain, heads))
        if gate.shape == heads[0].transpose(1, 2).shape:
            weights, rotation, options = others
            if (output := self._fused(heads, weights, rotation, options, gate[0])) is not None:
                return output.reshape(shape)
        return super().__call__(heads, *others).reshape(shape) * gate.reshape(shape).sigmoid()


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


def _before(name: str, value: Any, root: Node) -> Any:
    return value.args if is_sole(value, root) and name_of(value) == name else (None, None)


def _fuse_output_gates(rewriting: Rewriting) -> None:
    for node in rewriting.nodes():
        for output, opening in operands(node, operator.mul):
            attention, shape = _before("reshape", _before("contiguous", output, node)[0], node)
            gate, own_shape = _before("reshape", _before("sigmoid", opening, node)[0], node)
            is_gated = is_sole(attention, node) and type(attention.target) is StepAttention
            if not (is_gated and isinstance(gate, Node) and same(shape, own_shape)):
                continue
            # It goes in the attention's place, since each such call takes the next layer's cache.
            if all(x < attention for x in (gate, *own_shape) if isinstance(x, Node)):
                part = GatedAttention(attention.target.norm, attention.target.rope)
                gated = rewriting.insert(attention, part, gate, own_shape, *attention.args)
                gated.meta["pure"], attention.meta["pure"] = False, True
                rewriting.forward(node, gated)
                break


def _defer_norms(rewriting: Rewriting) -> None:
    for node in rewriting.nodes():
        for normed, skip in operands(node, operator.add):
            if is_sole(normed, node) and isinstance(normed.target, Norm) and not is_number(skip):
                rewriting.replace(node, DeferredSum(normed.target), *normed.args, skip)
                break
        if isinstance(node.target, Norm) and reaches_experts(node):
            # They need its values, which the router's projection writes out if they are a sum.
            zeros = rewriting.insert(node, zeros_like, node.args[0])
            rewriting.replace(node, DeferredSum(node.target), *node.args, zeros)
        elif isinstance(node.target, Norm):
            rewriting.replace(node, DeferredNorm(node.target), *node.args)


def _fuse_products(rewriting: Rewriting) -> None:
    for node in rewriting.tape.graph.nodes:
        if isinstance(part := node.target, GatedLinear):
            rewriting.replace(node, GatedProjection(part), *node.args)
        elif isinstance(part, LinearResidual):
            rewriting.replace(node, ResidualProjection(part), *node.args)
        elif isinstance(part, Linear):
            products = siblings(node)
            # Any that are left over come first: the others' weights are fetched in the meantime.
            for first in reversed(range(0, len(products), _MOST_WEIGHTS)):
                group = products[first : first + _MOST_WEIGHTS]
                if first > 0:
                    node.prepend(group[0])
                # Side by side, the results are no longer contiguous.
                for user in (user for x in group for user in x.users if len(group) > 1):
                    user.target = "reshape" if user.target == "view" else user.target
                join_products(rewriting, group, Projections(part))


def _compute_for_others(rewriting: Rewriting) -> None:
    """Our ops would hand a deferred tensor to PyTorch."""
    for node in rewriting.nodes():
        part = node.target
        if isinstance(part, Part) and not isinstance(part, _Fused | DeferredNorm | DeferredSum):
            for input in node.all_input_nodes:
                node.replace_input_with(input, rewriting.insert(node, plain, input))


PASSES: patterns.Passes = (
    *patterns.BEFORE_RESIDUALS,
    linear_attention.fuse_gates,
    fuse_mixers,
    lambda rewriting: residuals.fuse_residuals(rewriting, before_norms=True),
    _fuse_attention,
    _fuse_output_gates,
    fuse_routing,
    _defer_norms,
    _fuse_products,
    _compute_for_others,
)
