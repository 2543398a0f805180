"""A linear layer whose result is added to the residual stream, perhaps after a layer scale."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...ops import _checks, fp8_training
from ...ops._gated_mlp import gated_mlp
from ...ops.matmul import LINEAR
from .. import _fp8, weights
from ..recording.facts import dtype_of, is_number, rank_of
from ._nodes import Part, Rewriting, is_parameter, is_sole, operands
from .mlp import PLAIN, GatedLinear, is_product
from .norm import can_add, norm_after

# Scaling the weight and the bias takes a launch more than scaling the result, and saves a pass.
_LEAST_ELEMENTS_TO_FOLD = 2**22
_TO_CHANNELS_FIRST, _TO_CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)


@dataclass(frozen=True)
class LinearResidual(Part):
    """`linear(input) * scale + residual`"""

    residual_first: bool  # in the sum, whose layout follows its first operand's
    may_relayout: bool

    def gives(self) -> str:
        return "linear with its residual"

    def fits(self, input: Tensor, weight: Any, residual: Tensor) -> bool:
        return (
            can_add(input, residual)
            and residual.shape == (*input.shape[:-1], weights.outputs_of(weight))
            and (self.may_relayout or not self.residual_first or residual.is_contiguous())
        )

    def __call__(
        self, input: Tensor, weight: Any, bias: Any, scale: Tensor | None, residual: Tensor
    ) -> Tensor:
        fits = self.fits(input, weight, residual)
        if fits and scale is None:
            return weights.linear(input, weight, bias, None, residual)
        fits = fits and isinstance(weight, Tensor)
        if fits and scale is not None and _folds(scale, input, residual):
            weight, bias = weight * scale[:, None], None if bias is None else bias * scale
            return LINEAR.call(input, weight, bias, None, residual, None)
        update = PLAIN(input, weight, bias)
        if fits and scale is not None:
            return residual.addcmul(update, scale)
        update = update if scale is None else update * scale
        return residual + update if self.residual_first else update + residual


@dataclass(frozen=True)
class GatedMlp(Part):
    """A gate and the linear layer after it, for training in less memory."""

    gated: GatedLinear
    added: LinearResidual | None

    def gives(self) -> str:
        return f"{self.gated.gives()}, {(self.added or PLAIN).gives()}"

    def __call__(self, gating: Any, weight: Any, bias: Any, residual: Any = None) -> Tensor:
        input, added = gating[0], self.added
        layers = [x for x in (*gating[1::2], weight) if x is not None]
        is_plain = all(isinstance(x, Tensor) for x in layers)
        if is_plain or all(map(weights.is_fp8_layer, layers)):
            both, (down, own_bias) = (
                self.gated.whole_weights(*gating[1:]),
                weights.resolved(weight, bias),
            )
            if both and own_bias is None and (added is None or added.fits(input, weight, residual)):
                is_fp8 = not is_plain and _fp8.can_multiply(input, *both, down)
                whole = fp8_training.gated_mlp if is_fp8 and len(both[0]) % 8 == 0 else gated_mlp
                return whole(input, *both, down, residual, self.gated.activation)
        hidden = self.gated(*gating)
        return added(hidden, weight, bias, None, residual) if added else PLAIN(hidden, weight, bias)


def _folds(scale: Tensor, input: Tensor, residual: Tensor) -> bool:
    """A layer scale starts at 1e-6, and its product with a weight would vanish in float16."""
    return (
        residual.numel() >= _LEAST_ELEMENTS_TO_FOLD
        and scale.dtype is input.dtype
        and _checks.product_dtype(input) != torch.float16
    )


def _vector(value: Any, channels_first: bool) -> Node | None:
    match value:
        case Node(target="reshape" | "view", args=(inner, (1, -1, 1, 1))) if channels_first:
            value = inner
        case _ if channels_first:
            return None
    return value if is_parameter(value) and rank_of(value) == 1 else None


def _product_in(value: Any, root: Node) -> tuple[Node, bool] | None:
    """And whether it is then permuted to put its channels first, as in ConvNeXt."""
    if is_product(value, root):
        return value, False
    is_permuted = is_sole(value, root) and value.target == "permute"
    if is_permuted and value.args[1] == _TO_CHANNELS_FIRST and is_product(value.args[0], root):
        return value.args[0], True
    return None


def _update(value: Any, root: Node) -> tuple[Node, bool, Node | None] | None:
    if found := _product_in(value, root):
        return *found, None
    for inner, factor in operands(value, operator.mul) if is_sole(value, root) else ():
        if (found := _product_in(inner, root)) and (scale := _vector(factor, found[1])):
            return *found, scale
    return None


def _suits_norm_better(rewriting: Rewriting, total: Node) -> bool:
    """cuBLAS takes most float32 products, and adds no residual. In training, the norm's backward
    pass also adds up the sum's two gradients.
    """
    if norm_after(total) is None:
        return False
    is_wide = torch.float32 in map(dtype_of, total.args)
    return is_wide or (len(total.users) > 1 and rewriting.tape.ask(torch.is_grad_enabled))


def fuse_residuals(rewriting: Rewriting, *, before_norms: bool = False) -> None:
    """`before_norms`: even where a norm of the sum would rather take the addition."""
    for node in rewriting.nodes():
        for value, residual in operands(node, operator.add):
            found = None if is_number(residual) else _update(value, node)
            if found is None or residual is value:
                continue
            if not before_norms and _suits_norm_better(rewriting, node):
                break
            product, is_permuted, scale = found
            part = LinearResidual(node.args[0] is residual, rewriting.may_relayout)
            if not is_permuted:
                rewriting.replace(node, part, *product.args, scale, residual)
            elif rank_of(residual) == 4:
                residual = rewriting.insert(node, "permute", residual, _TO_CHANNELS_LAST)
                total = rewriting.insert(node, part, *product.args, scale, residual)
                rewriting.replace(node, "permute", total, _TO_CHANNELS_FIRST)
            break


def fuse_gated_mlps(rewriting: Rewriting) -> None:
    for node in rewriting.nodes():
        match node:
            case Node(target=LinearResidual() as added, args=(gate, *layer, None, residual)):
                rest = (*layer, residual)
            case Node(args=(gate, *rest)) if node.target == PLAIN:  # type: ignore[misc]
                added = None  # type: ignore[assignment]
            case _:
                continue
        is_gate = is_sole(gate, node) and isinstance(gate.target, GatedLinear)  # type: ignore[union-attr]
        if is_gate and rewriting.tape.ask(torch.is_grad_enabled):
            rewriting.replace(node, GatedMlp(gate.target, added), gate.args, *rest)  # type: ignore[union-attr, arg-type]
