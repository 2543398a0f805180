"""Attention over dense and packed sequences."""

import math
from typing import Any

import torch
from torch import Tensor

from . import _checks
from ._attention_call import (
    Attention,
    check_groups,
    check_indices,
    check_options,
    check_scores,
    laid_out_as,
    with_sinks,
)
from ._checks import BadArgument
from ._op import Op
from ._outputs import NOTHING, Output

VARIANTS = {
    "naive": "the scores written to memory",
    "tiled": "tiles and an online softmax, for any dtype and head size",
    "mma": "tensor cores, through mma.sync (Ampere and later)",
    "wgmma": "TMA and wgmma, with the softmax behind the products (Hopper)",
    "decoding": "up to 16 queries, with the keys split across SMs",
    "block_decoding": "a block takes a whole sequence, so that no second kernel merges (16 bits)",
}


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """As `F.scaled_dot_product_attention`, with three more options.

    Args:
        window: With `is_causal`, query i sees only the keys from i - window + 1 to i.
        softcap: A scaled score s becomes `softcap * tanh(s / softcap)`, before the mask.
        sinks: One logit for each head of queries, which joins each row's softmax and has no
            value. It has a gradient.
    """
    if attn_mask is not None and type(attn_mask).__name__ == "CausalBias":
        if is_causal:
            raise ValueError(
                f"warpsmith.{DENSE.name}: `attn_mask` is causal; wanted no `is_causal`"
            )
        attn_mask, is_causal = _spelt_out(attn_mask, query.device)
    options = (dropout_p, is_causal, scale, enable_gqa, window, softcap, sinks)
    arguments = (query, key, value, attn_mask, *options)
    if torch.compiler.is_compiling() and dropout_p != 0:
        # The compiler may merge two calls of an op of ours, which would then share their draws.
        return _dense(*arguments).reference()
    return DENSE.call(*arguments, variant)


def _spelt_out(bias: Any, device: torch.device) -> tuple[Tensor | None, bool]:
    """The mask and `is_causal` that a `causal_lower_right` or `causal_upper_left` stands for."""
    queries, keys = bias.seq_len_q, bias.seq_len_kv
    if queries == keys or bias.variant.name == "UPPER_LEFT":
        return None, True
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril_(keys - queries), False


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """Attends within each of the sequences that are packed end to end in `[tokens, H, D]`.

    `cu_seqlens_q` and `cu_seqlens_k` hold each sequence's start, and then the end of the last. If
    causal, a sequence's last query sees its last key. The options are those of
    `scaled_dot_product_attention`.
    """
    lengths = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return PACKED.call(q, k, v, *lengths, is_causal, scale, window, softcap, sinks, variant)


def _dense(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    _grouped: bool,
    *rest: Any,
) -> Attention:
    return Attention(query, key, value, mask, None, None, 0, causal, scale, *rest)._replace(
        dropout=dropout
    )


def _packed(
    q: Tensor, k: Tensor, v: Tensor, of_q: Tensor, of_k: Tensor, _: int, *rest: Any
) -> Attention:
    return Attention(q, k, v, None, of_q, of_k, *rest)


def _check_common(call: Attention, names: tuple[str, str, str]) -> None:
    _checks.tensor(names[0], call.query)
    _checks.floating(names[0], call.query.dtype)
    for name, tensor in zip(names, call[:3], strict=True):
        _checks.beside(call.query, name, tensor, first=names[0])
        if call.query_starts is not None and tensor.dim() != 3:
            raise _checks.bad_shape(name, tensor, "[tokens, heads, head size]")
        if tensor.dim() < 2:
            raise _checks.bad_shape(name, tensor, "[..., tokens, head size]")
    if call.key.shape[-1] != call.query.shape[-1]:
        wanted = f"the head size of `{names[0]}`, {call.query.shape[-1]}"
        raise _checks.bad_shape(names[1], call.key, wanted)
    _checks.instance("is_causal", call.causal, bool, "True or False")
    check_options(call.scale, call.window)
    heads = call.heads_first(call.query).shape[-3] if call.query.dim() > 2 else 1
    check_scores(names[0], call.query, heads, call.softcap, call.sinks)
    if call.window is not None and not call.causal:
        raise BadArgument(
            ValueError, "window", "is given without `is_causal`", "both, or no window"
        )


def _matrices(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> tuple[int, ...]:
    """The sizes before the tokens', once the three are broadcast."""
    sizes = tuple(query.shape[:-2])
    for name, tensor in (("key", key), ("value", value)):
        own = tuple(tensor.shape[:-2])
        if grouped and own and query.dim() > 2:
            check_groups(name, tensor, own[-1], query.shape[-3])
            own = (*own[:-1], 1)
        try:
            sizes = tuple(_checks.broadcast_shapes(torch.Size(sizes), torch.Size(own)))
        except RuntimeError:
            wanted = f"leading sizes that broadcast with {sizes}; fewer heads need `enable_gqa`"
            raise _checks.bad_shape(name, tensor, wanted) from None
    return sizes


def _describe_dense(*arguments: Any) -> Output:
    call, dropout, grouped = _dense(*arguments), arguments[4], arguments[7]
    _check_common(call, ("query", "key", "value"))
    query, key, value, mask = call[:4]
    _checks.number("dropout_p", dropout)
    if not 0 <= dropout <= 1:
        raise BadArgument(RuntimeError, "dropout_p", f"is {dropout}", "0 to 1")
    _checks.instance("enable_gqa", grouped, bool, "True or False")
    if value.shape[-2] != key.shape[-2]:
        raise _checks.bad_shape("value", value, f"as many tokens as `key`, {key.shape[-2]}")
    rows = (*_matrices(query, key, value, grouped), query.shape[-2])
    if mask is not None:
        _checks.beside(query, "attn_mask", mask, promotes=True, first="query")
        if mask.dtype not in (torch.bool, torch.float32, query.dtype, _checks.product_dtype(query)):
            wanted = f"bool, float32 or that of `query`, {query.dtype}"
            raise BadArgument(RuntimeError, "attn_mask", f"has dtype {mask.dtype}", wanted)
        scores = (*rows, key.shape[-2])
        pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
        if mask.dim() > len(scores) or any(own != size and own != 1 for own, size in pairs):
            raise _checks.bad_shape("attn_mask", mask, f"one that broadcasts to {scores}")
    shape = (*rows, value.shape[-1])
    is_broadcast = len(shape) != query.dim()
    return (
        Output(shape, _checks.product_dtype(query)) if is_broadcast else laid_out_as(query, shape)
    )


def _describe_packed(*arguments: Any) -> Output:
    q, k, v, of_q, of_k, most_queries, most_keys = arguments[:7]
    _checks.tensor("cu_seqlens_q", of_q)
    _check_common(_packed(*arguments), ("q", "k", "v"))
    if v.shape[:2] != k.shape[:2]:
        raise _checks.bad_shape("v", v, f"the tokens and heads of `k`, {tuple(k.shape[:2])}")
    check_groups("k", k, k.shape[1], q.shape[1])
    for name, starts in (("cu_seqlens_q", of_q), ("cu_seqlens_k", of_k)):
        check_indices("q", q, name, starts)
        if starts.dim() != 1 or starts.shape[0] == 0 or starts.shape != of_q.shape:
            raise _checks.bad_shape(name, starts, "[sequences + 1], for both queries and keys")
    for name, starts, tokens in (("cu_seqlens_q", of_q, q), ("cu_seqlens_k", of_k, k)):
        if _checks.is_readable(starts):
            is_bad = (starts.diff(prepend=starts.new_zeros(1)) < 0) | (starts > tokens.shape[0])
            wanted = f"starts that never fall, from 0 to the {tokens.shape[0]} tokens"
            _checks.refuse_any(name, starts, is_bad, wanted)
    for name, length in (("max_seqlen_q", most_queries), ("max_seqlen_k", most_keys)):
        _checks.instance(name, length, (int, torch.SymInt), "an integer")
    return laid_out_as(q, (*q.shape[:2], v.shape[2]))


DENSE = Op(
    "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None,"
    " float dropout_p=0.0, bool is_causal=False, float? scale=None, bool enable_gqa=False, *,"
    " int? window=None, float? softcap=None, Tensor? sinks=None, str? variant=None) -> Tensor",
    _describe_dense,
    lambda *arguments: _dense(*arguments).reference(),
    VARIANTS,
    low_memory=lambda *arguments: _dense(*arguments).low_memory(),
)
PACKED = Op(
    "varlen_attention(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k,"
    " SymInt max_seqlen_q, SymInt max_seqlen_k, *, bool is_causal=False, float? scale=None,"
    " int? window=None, float? softcap=None, Tensor? sinks=None, str? variant=None) -> Tensor",
    _describe_packed,
    lambda *arguments: _packed(*arguments).reference(),
    {name: VARIANTS[name] for name in ("tiled", "mma", "wgmma")},
    low_memory=lambda *arguments: _packed(*arguments).low_memory(),
)


def _describe_keeping(*arguments: Any) -> list[Output]:
    call = Attention(*arguments)
    output = laid_out_as(call.query, (*call.query.shape[:-1], call.value.shape[-1]))
    return [output, Output((*call.heads_first(call.query).shape[:-1], 2), torch.float32)]


def _keeping(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Attention(*arguments)
    parts = []
    for chunk in call.chunks():
        scores, sinks = call.scores(*chunk), call.sink_column()
        scores = scores if sinks is None else with_sinks(scores, sinks)
        # A last column gives even an empty row a maximum.
        top = torch.nn.functional.pad(scores, (0, 1), value=-math.inf).amax(-1, keepdim=True)
        is_blind = top == -math.inf
        top = top.masked_fill(is_blind, 0)
        rest = (scores - top).exp().sum(-1, keepdim=True).log().masked_fill(is_blind, math.inf)
        parts.append(torch.cat([top, rest], -1))
    return call.reference(), torch.cat(parts, -2).float()


def summed_like(call: Attention, gradient: Tensor, tensor: Tensor) -> Tensor:
    """From heads first, with one for each of the queries', to the shape of `tensor`."""
    shape = call.heads_first(tensor).shape
    if len(shape) > 2 and 1 < shape[-3] < gradient.shape[-3]:
        gradient = gradient.unflatten(-3, (shape[-3], -1)).sum(-3)
    return call.heads_first(gradient.sum_to_size(shape))


def _describe_backward(*arguments: Any) -> list[Output]:
    """Of the queries, the keys, the values, the mask and the sinks. Those not made are empty."""
    call = Attention(*arguments[4:])
    optional = (call.mask if arguments[3] else None, call.sinks)
    return [
        *(laid_out_as(x, x.shape)._replace(dtype=x.dtype) for x in call[:3]),
        *(NOTHING if x is None else Output(tuple(x.shape), x.dtype) for x in optional),
    ]


def _backward(
    grad: Tensor, _output: Tensor, _statistics: Tensor, for_mask: bool, *arguments: Any
) -> tuple[Tensor, ...]:
    """What was kept has no history, which a second derivative needs."""
    call = Attention(*arguments)
    queries, keys, values, grads = map(call.widened, (*call[:3], grad))
    of_queries, of_masks = [], []
    of_keys = of_values = of_sinks = keys.new_zeros(())
    for chunk in call.chunks():
        weights, own = call.weights(*chunk), grads.narrow(-2, *chunk)
        of_weights = call.dropped(own @ values.mT, chunk[0])
        delta = (weights * of_weights).sum(-1, keepdim=True)
        of_scores = weights * (of_weights - delta)
        of_masks += [of_scores] if for_mask else []
        if (sinks := call.sink_column()) is not None:
            of_sinks = of_sinks - ((1 - weights.sum(-1, True)) * delta).sum_to_size(sinks.shape)
        if call.softcap is not None:
            of_scores = of_scores * (1 - (call.unmasked_scores(*chunk) / call.softcap).square())
        of_queries.append(of_scores @ keys * call.factor())
        of_keys = of_keys + of_scores.mT @ queries.narrow(-2, *chunk) * call.factor()
        of_values = of_values + call.dropped(weights, chunk[0]).mT @ own
    gradients = (torch.cat(of_queries, -2), of_keys, of_values)
    nothing, mask = NOTHING.empty(grad.device), call.mask if for_mask else None
    return (
        *(summed_like(call, g, x).to(x.dtype) for g, x in zip(gradients, call[:3], strict=True)),
        nothing if mask is None else torch.cat(of_masks, -2).sum_to_size(mask.shape).to(mask.dtype),
        nothing if call.sinks is None else of_sinks.flatten().to(call.sinks.dtype),
    )


_CALL = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? query_starts,"
    " Tensor? key_starts, SymInt most_keys, bool causal, float? scale, int? window,"
    " float? softcap, Tensor? sinks, float dropout, Tensor? seed, *, str? variant=None"
)
Op(
    f"_attention_keeping({_CALL}) -> (Tensor, Tensor)",
    _describe_keeping,
    _keeping,
    VARIANTS,
    shown_as=lambda *arguments: Attention(*arguments).name(),
)
Op(
    f"_attention_backward(Tensor grad, Tensor output, Tensor statistics, bool for_mask, {_CALL})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _describe_backward,
    _backward,
    VARIANTS,
)
