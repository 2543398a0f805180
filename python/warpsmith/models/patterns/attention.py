"""Attention: calls of PyTorch's, calls through transformers' interface, and the plain formula."""

import math
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling
from torch.fx import Node

from ..._native import loader
from ...ops._attention_call import capped, weights_of
from ...ops.attention import scaled_dot_product_attention
from .._packed_mask import packing_in, plain_mask
from ..recording import HANDLERS, Symbol, forms
from ..recording.facts import name_of, rank_of
from ._nodes import Part, Rewriting, is_last_dim, is_sole, is_undisturbed, operands, uncast
from .mlp import Linear

_LAYOUTS = ("view", "reshape", "transpose", "permute", "contiguous")


def _pytorch_attends(query: Tensor, key: Tensor, value: Tensor, mask: Any, dropout: float) -> bool:
    if is_compiling() or type(query) is not Tensor or not query.is_cuda or loader.module is None:
        return False
    return bool(loader.module.pytorch_attends(query, key, value, mask, dropout))


def _dense(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    mask = plain_mask(mask)
    is_usual = softcap is None and sinks is None and not (causal and mask is not None)
    if is_usual and _pytorch_attends(query, key, value, mask, dropout):
        # PyTorch's one fused kernel for these takes no groups.
        if grouped and (mask is not None or query.dtype is torch.float32):
            count = query.shape[-3]
            key, value = (x.repeat_interleave(count // x.shape[-3], -3) for x in (key, value))
            grouped = False
        return F.scaled_dot_product_attention(
            query, key, value, mask, dropout, causal, scale=scale, enable_gqa=grouped
        )
    return scaled_dot_product_attention(
        query, key, value, mask, dropout, causal, scale, grouped, softcap=softcap, sinks=sinks
    )


class Attention(Part):
    """As `F.scaled_dot_product_attention`."""

    __call__ = staticmethod(_dense)

    def gives(self) -> str:
        return "scaled_dot_product_attention"


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    bias: Tensor | None,
) -> Tensor:
    """As transformers' "sdpa", with a result of `[B, S, H, D]`. The mask has any padding, window
    or packing, and then causality too.
    """
    packing = packing_in(mask, query, key, value) if dropout == 0 and bias is None else None
    # The binding only asks whether there is a mask.
    if packing and not _pytorch_attends(query, key, value, packing.starts, dropout):
        return packing.attend(query, key, value, scale)
    queries, mask = query.shape[2], plain_mask(mask)
    is_causal = False
    if causal and mask is None and queries > 1:
        is_causal = True
    if is_causal and key.shape[2] > queries:  # a static cache's empty places
        key, value = key[:, :, :queries], value[:, :, :queries]
        bias = None if bias is None else bias[..., :queries]
    if bias is not None and mask is not None and mask.dtype == torch.bool:
        mask = bias.where(mask, max(torch.finfo(x.dtype).min for x in (key, bias)))
    elif bias is not None:
        mask = bias if mask is None else bias + mask
    grouped = key.shape[1] != query.shape[1]
    output = _dense(query, key, value, mask, dropout, is_causal, scale, grouped)
    return output.transpose(1, 2).contiguous()


class InterfaceAttention(Attention):
    __call__ = staticmethod(attend)  # type: ignore[assignment]


def _record_attend(recorder: Any, *args: Any) -> Symbol:
    node = recorder.tape.add_form(attend, *recorder.tape.argument(args))
    node.meta["pure"] = False  # it may draw random numbers
    return Symbol(recorder.tape, node)


HANDLERS[attend] = _record_attend


@dataclass(frozen=True)
class FormulaAttention(Part):
    """`softmax(cap(query @ key.mT * scale) + biases) @ value`, on `[B, H, S, D]`."""

    scale: float
    softcap: float | None
    repeats: int  # of each head of keys

    def gives(self) -> str:
        return "scaled_dot_product_attention"

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, sinks: Any, *biases: Tensor) -> Tensor:
        mask = sum(biases[1:], biases[0]) if biases else None
        scores = (*q.shape[:3], k.shape[2])
        fits = (
            q.shape[0] == k.shape[0] == v.shape[0]
            and q.shape[1] == k.shape[1] * self.repeats == v.shape[1] * self.repeats
            and (q.dtype is k.dtype is v.dtype or torch.is_autocast_enabled(q.device.type))
            and (sinks is None or sinks.shape == q.shape[1:2])
            and (mask is None or (mask.dim() <= 4 and mask.dtype in (q.dtype, torch.float32)))
        )
        sizes = zip(() if mask is None else mask.shape[::-1], scores[::-1], strict=False)
        if fits and all(own in (1, wanted) for own, wanted in sizes):
            options = self.scale, self.repeats > 1, self.softcap, sinks
            return _dense(q, k, v, mask, 0.0, False, *options)
        k, v = (x.repeat_interleave(self.repeats, 1) for x in (k, v))
        logits = capped(q @ k.mT * self.scale, self.softcap)
        column = None if sinks is None else sinks.reshape(-1, 1, 1)
        return weights_of(logits if mask is None else logits + mask, column).to(v.dtype) @ v


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


def _unscaled(value: Any) -> tuple[Any, float]:
    """The value without its constant factors, and their product."""
    value = uncast(value)
    for rest, factor in operands(value, operator.mul):
        if _is_number(factor):
            inner, scale = _unscaled(rest)
            return inner, scale * factor
    match value:
        case Node(target=operator.truediv, args=(rest, divisor)) if _is_number(divisor):
            inner, scale = _unscaled(rest)
            return inner, scale / cast(float, divisor)
    return value, 1.0


def _unrepeated(value: Any) -> tuple[Any, int]:
    """Before transformers' `repeat_kv`."""
    everything = slice(None)
    match value:
        case Node(
            target="reshape",
            args=(
                Node(
                    target="expand",
                    args=(Node(target=operator.getitem, args=(heads, index)), (*_, int(n), _, _)),
                ),
                (batch, Node(target=operator.mul, args=(count, repeats)), tokens, width),
            ),
        ) if index == (everything, everything, None, everything, everything) and repeats == n:
            sizes = enumerate((batch, count, tokens, width), -4)
            if all(name_of(size) == "size" and size.args == (heads, dim) for dim, size in sizes):  # type: ignore[arg-type, union-attr]
                return heads, n
    return value, 1


class _Scores(NamedTuple):
    query: Any
    key: Any
    scale: float
    softcap: float | None = None
    biases: tuple[Node, ...] = ()


def _scores(value: Any, depth: int = 2) -> _Scores | None:
    for rest, bias in operands(uncast(value), operator.add) if depth else ():
        if isinstance(bias, Node) and rank_of(bias) and (found := _scores(rest, depth - 1)):
            return found._replace(biases=(*found.biases, bias))
    value, factor = _unscaled(value)
    match value:
        case Node(target="tanh", args=(inner,)):
            found = _scores(inner, 0)
            is_plain = found is not None and found.softcap is None
            return found._replace(scale=found.scale * factor, softcap=factor) if is_plain else None  # type: ignore[union-attr]
        case Node(
            target=operator.matmul,
            args=(query, Node(target="transpose", args=(key, int(first), int(second)))),
        ) if {first % 4, second % 4} == {2, 3}:
            query, before = _unscaled(query)
            return _Scores(query, uncast(key), factor * before)
    return None


def _with_sinks(value: Any) -> tuple[Any, Any] | None:
    """The scores and the sinks, if the value is their softmax less its last column."""
    match value:
        case Node(
            target=operator.getitem,
            args=(Node(target=torch.softmax, args=(shifted, -1, None)), index),
        ) if index == (..., slice(None, -1)):
            joined = uncast(shifted)
        case _:
            return None
    match joined:
        case Node(
            target=operator.sub,
            args=(inner, Node(args=(Node(target="max") as top, "values"))),
        ) if top.args == (inner,) and top.kwargs == {"dim": -1, "keepdim": True}:
            joined = inner
    match joined:
        case Node(
            target=torch.cat,
            args=(
                [
                    scores,
                    Node(
                        target="expand",
                        args=(Node(target="reshape", args=(sinks, (1, -1, 1, 1))), (*_, -1)),
                    ),
                ],
                -1,
            ),
        ):
            return scores, sinks
    return None


def _is_only_for(node: Node, root: Node) -> bool:
    """Whether all that is computed from the node ends in `root`."""
    return node is root or (
        bool(node.users) and all(x.meta.get("pure") and _is_only_for(x, root) for x in node.users)
    )


def fuse_formulas(rewriting: Rewriting) -> None:
    """Where the weights are not returned, as they are for `output_attentions`."""
    for node in rewriting.nodes():
        if node.target is not operator.matmul:
            continue
        weights, (value, repeats) = uncast(node.args[0]), _unrepeated(node.args[1])
        match weights:
            case Node(target=torch.softmax, args=(Node() as input, dim, None)):
                logits, sinks = input if is_last_dim(dim, input) else None, None
            case _:
                logits, sinks = _with_sinks(weights) or (None, None)
        if not (found := _scores(logits)) or not _is_only_for(weights, node):
            continue
        key, key_repeats = _unrepeated(found.key)
        inputs = found.query, key, value, sinks, *found.biases
        is_whole = key_repeats == repeats and all(rank_of(x) == 4 for x in inputs[:3])
        if is_whole and is_undisturbed(node, inputs):
            rewriting.replace(node, FormulaAttention(found.scale, found.softcap, repeats), *inputs)


def _fold_scale(node: Node) -> None:
    """Whisper scales its queries in a pass of their own."""
    user, inner = node, node.args[0]
    while is_sole(inner, node) and name_of(inner) in _LAYOUTS:  # type: ignore[arg-type]
        user, inner = inner, inner.args[0]  # type: ignore[assignment, union-attr]
    for rest, factor in operands(inner, operator.mul) if is_sole(inner, node) else ():
        is_product = isinstance(rest, Node) and isinstance(rest.target, Linear)
        if is_product and _is_number(factor) and _is_number(node.args[6]):
            user.update_arg(0, rest)
            node.update_arg(6, node.args[6] * factor)


def use_kernels(rewriting: Rewriting) -> None:
    for node in rewriting.nodes():
        if node.target in (attend, forms.scaled_dot_product_attention):
            _fold_scale(node)
            node.target = InterfaceAttention() if node.target is attend else Attention()
    rewriting.prune()
    # Our kernels read heads with any strides, and a product makes any copy that it needs.
    for node in rewriting.nodes():
        if name_of(node) != "contiguous" or not is_sole(node, user := next(iter(node.users))):
            continue
        if isinstance(user.target, Attention | FormulaAttention | Linear):
            rewriting.forward(node, node.args[0])  # type: ignore[arg-type]
