"""The private ops of `generate`'s step. Their kernels' headers describe them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ._op import Op
from ._outputs import Output
from ._quantized_fallback import unpacked
from .paged_attention import APPEND, PAGED
from .quantized import VARIANTS

MOST_END_TOKENS = 8
# The rows of `progress`.
STEPS, LENGTHS, SLOTS, ENDED = range(4)


class Weights(NamedTuple):
    """Up to three matrices of one format, for one input. With 16 `bits` they are not quantised."""

    values: Sequence[Tensor]
    groups: Sequence[Tensor] = ()
    biases: Sequence[Tensor] = ()
    bits: int = 16
    group_size: int = 0


class Norm(NamedTuple):
    weight: Tensor | None = None
    eps: float = 0.0


class HeadNorms(NamedTuple):
    weights: Sequence[Tensor] = ()  # of the queries and of the keys
    eps: float = 0.0


class Paged(NamedTuple):
    """One layer's caches, and where each sequence is in them."""

    k_cache: Tensor
    v_cache: Tensor
    pages: Tensor
    lengths: Tensor  # with the newest token
    arrivals: Tensor  # [sequences, heads of keys]: int32 zeros, which the kernel counts with


class Rule(NamedTuple):
    """How a token is chosen. A temperature of 0 takes the likeliest."""

    repetition_penalty: float = 1.0
    end_tokens: tuple[int, ...] = ()
    least_steps: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


def project(
    input: Tensor,
    weights: Weights,
    norm: Norm = Norm(),  # noqa: B008 (a tuple)
    *,
    residual: Tensor | None = None,
    gated: bool = False,
) -> Tensor:
    """The normalised input's products side by side, or `silu(first) * second`, plus `residual`.

    No kernel still in the stream may write to the weights: they are read before it has ended.
    """
    return PROJECT.call(input, *weights, *norm, residual, gated, None)


def attend(
    heads: Sequence[Tensor],
    norms: HeadNorms,
    angles: Tensor,
    paged: Paged,
    scale: float,
    window: int | None,
) -> Tensor:
    """Rotates the newest queries and keys, stores the keys and values, and attends to the caches.

    Of the tensors, a kernel still in the stream may write to `heads` alone.
    """
    return ATTEND.call(*heads, *norms, angles, *paged, scale, window, None)


def kernel_attends(q: Tensor, k: Tensor) -> bool:
    """Whether select_step.cpp takes such heads, on a GPU that has the projections' kernel."""
    sequences, heads, size = q.shape
    if q.is_cuda and size > 64:
        room = torch.cuda.get_device_properties(q.device).shared_memory_per_multiprocessor
        if room <= 100 * 1024:
            return False
    return sequences <= 32 and heads <= 16 * k.shape[1] and size <= 128 and size % 16 == 0


def sample(logits: Tensor, seen: Tensor | None, seed: Tensor, steps: Tensor, rule: Rule) -> Tensor:
    return SAMPLE.call(logits, seen, seed, steps, *rule, None)


def _products(input: Tensor, weights: Weights, norm: Norm) -> list[Tensor]:
    wide = torch.promote_types(input.dtype, torch.float32)
    if norm.weight is not None:
        input = F.rms_norm(input.to(wide), input.shape[1:], norm.weight.to(wide), norm.eps).to(
            input.dtype
        )
    products = []
    for i, weight in enumerate(weights.values):
        if weights.groups:
            format = weights.bits, weights.group_size, input.shape[1]
            weight = unpacked(weight, weights.groups[i], *format, input.dtype)
        products.append(F.linear(input, weight, weights.biases[i] if weights.biases else None))
    return products


def _describe_projection(input: Tensor, values: Sequence[Tensor], *rest: Any) -> Output:
    gated = rest[-1]
    return Output((len(input), sum(map(len, values[:1] if gated else values))), input.dtype)


def _project(input: Tensor, *arguments: Any) -> Tensor:
    *weights, norm_weight, eps, residual, gated = arguments
    products = _products(input, Weights(*weights), Norm(norm_weight, eps))
    output = F.silu(products[0]) * products[1] if gated else torch.cat(products, 1)
    return output if residual is None else output + residual


def _slots(pages: Tensor, positions: Tensor, page_size: int) -> Tensor:
    """-1 where a position has no page."""
    entries = positions.long() // page_size
    page = pages.gather(1, entries.clamp(0, pages.shape[1] - 1)[:, None])[:, 0]
    exists = (entries >= 0) & (entries < pages.shape[1]) & (page >= 0)
    return (page * page_size + positions % page_size).where(exists, -1)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, norms: Sequence[Tensor], eps: float, angles: Tensor, *rest: Any
) -> Tensor:
    k_cache, v_cache, pages, lengths, _, scale, window = rest
    cos, sin = angles[:, None].chunk(2, 2)

    def turned(heads: Tensor, weights: Sequence[Tensor]) -> Tensor:
        heads = heads.to(torch.promote_types(heads.dtype, torch.float32))
        for weight in weights:
            heads = F.rms_norm(heads, weight.shape, weight.to(heads.dtype), eps)
        first, second = heads.chunk(2, 2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], 2).to(v.dtype)

    slots = _slots(pages, lengths - 1, k_cache.shape[1])
    APPEND.reference(turned(k, norms[1:]), v, k_cache, v_cache, slots)
    output = PAGED.reference(turned(q, norms[:1]), k_cache, v_cache, pages, lengths, scale, window)
    return output.where(lengths[:, None, None] > 0, math.nan)


def _mixed(x: Tensor) -> Tensor:
    """SplitMix64's finaliser, on signed integers that wrap."""

    def folded(x: Tensor, shift: int) -> Tensor:
        return x ^ (x >> shift & (1 << 64 - shift) - 1)

    x = folded(x, 30) * (0xBF58476D1CE4E5B9 - 2**64)
    return folded(folded(x, 27) * (0x94D049BB133111EB - 2**64), 31)


def _gumbel(seed: Tensor, steps: Tensor, vocabulary: int) -> Tensor:
    sequences, tokens = (torch.arange(n, device=seed.device) for n in (len(steps), vocabulary))
    streams = _mixed(_mixed(seed) + (sequences << 32) + steps)
    bits = _mixed(streams[:, None] + tokens * (0x9E3779B97F4A7C15 - 2**64))
    return -(-(((bits >> 41 & 2**23 - 1) + 0.5) * 2**-23).log()).log()


def _sample(
    logits: Tensor, seen: Tensor | None, seed: Tensor, steps: Tensor, *options: Any
) -> Tensor:
    rule, scores, vocabulary = Rule(*options), logits.float(), logits.shape[1]
    if seen is not None:
        penalty = rule.repetition_penalty
        scores = (scores * penalty).where(scores < 0, scores / penalty).where(seen, scores)
    for token in rule.end_tokens if rule.least_steps > 0 else ():
        is_token = torch.arange(vocabulary, device=logits.device) == token
        scores = scores.masked_fill(is_token & (steps < rule.least_steps)[:, None], -math.inf)
    top, likeliest = scores.max(1, keepdim=True)
    if rule.temperature == 0:
        return likeliest[:, 0]
    scores = (scores - top) / rule.temperature
    if 0 < rule.top_k < vocabulary:
        scores = scores.masked_fill(scores < scores.topk(rule.top_k).values[:, -1:], -math.inf)
    if rule.top_p < 1:
        ranked = scores.sort(descending=True).values
        short = (ranked.double().softmax(1).cumsum(1)[:, :-1] < rule.top_p).sum(1, keepdim=True)
        scores = scores.masked_fill(scores < ranked.gather(1, short), -math.inf)
    if rule.min_p > 0:
        scores = scores.masked_fill(scores < math.log(rule.min_p), -math.inf)
    drawn = (scores + _gumbel(seed, steps, vocabulary)).argmax(1, keepdim=True)
    return drawn.where(top.isfinite(), likeliest)[:, 0]


def _advance(
    chosen: Tensor,
    progress: Tensor,
    tokens: Tensor,
    seen: Tensor | None,
    pages: Tensor,
    embedding: Tensor,
    all_angles: Tensor,
    hidden: Tensor,
    angles: Tensor,
    page_size: int,
    end_tokens: Sequence[int],
    pad_token: int,
) -> None:
    def within(index: Tensor, size: int) -> tuple[Tensor, Tensor]:
        return index.clamp(0, size - 1), (index >= 0) & (index < size)

    steps, positions, _, ended = progress.long()
    sequences = torch.arange(len(chosen), device=chosen.device)
    for rows, table, index in ((hidden, embedding, chosen), (angles, all_angles, positions)):
        row, exists = within(index, len(table))
        rows.copy_(table[row].where(exists[:, None], math.nan))
    row, exists = within(steps, len(tokens))
    given = chosen.where(ended == 0, pad_token)
    tokens[row, sequences] = given.where(exists, tokens[row, sequences])
    if seen is not None:
        column, exists = within(chosen, seen.shape[1])
        seen[sequences, column] |= exists
    for token in end_tokens:
        ended = ended | (chosen == token)
    slots = _slots(pages, positions, page_size)
    progress.copy_(torch.stack([steps + 1, positions + 1, slots, ended]))


_BLOCK = {"block": "a block takes one sequence"}
PROJECT = Op(
    "_project(Tensor input, Tensor[] values, Tensor[] groups, Tensor[] biases, int bits,"
    " int group_size, Tensor? norm_weight, float eps, Tensor? residual, bool gated, *,"
    " str? variant=None) -> Tensor",
    _describe_projection,
    _project,
    {"streaming": VARIANTS["streaming"]},
)
ATTEND = Op(
    "_attend(Tensor q, Tensor k, Tensor v, Tensor[] norm_weights, float eps, Tensor angles,"
    " Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor pages, Tensor lengths, Tensor(c!) arrivals,"
    " float scale, int? window, *, str? variant=None) -> Tensor",
    lambda q, *_: Output(tuple(q.shape), q.dtype),
    _attend,
    {"pieces": "a block takes a piece of one sequence's keys, for one head"},
)
SAMPLE = Op(
    "_sample(Tensor logits, Tensor? seen, Tensor seed, Tensor steps, float repetition_penalty,"
    " int[] end_tokens, int least_steps, float temperature, int top_k, float top_p, float min_p, *,"
    " str? variant=None) -> Tensor",
    lambda logits, *_: Output((len(logits),), torch.int64),
    _sample,
    _BLOCK,
)
ADVANCE = Op(
    "_advance(Tensor chosen, Tensor(a!) progress, Tensor(b!) tokens, Tensor(c!)? seen,"
    " Tensor pages, Tensor embedding, Tensor all_angles, Tensor(d!) hidden, Tensor(e!) angles,"
    " int page_size, int[] end_tokens, int pad_token, *, str? variant=None) -> ()",
    lambda *_: [],
    _advance,
    _BLOCK,
)
