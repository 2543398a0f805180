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
from .elementwise import ACTIVATIONS
from .paged_attention import APPEND, PAGED
from .quantized_linear import VARIANTS
from .rope import ROPE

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
    """An RMS norm, whose scale is `offset + weight`. Without a weight there is no norm."""

    weight: Tensor | None = None
    offset: float = 0.0
    eps: float = 0.0

    def of(self, input: Tensor) -> Tensor:
        """In at least float32."""
        wide = input.to(torch.promote_types(input.dtype, torch.float32))
        if self.weight is None:
            return wide
        return F.rms_norm(wide, wide.shape[-1:], self.weight.to(wide.dtype) + self.offset, self.eps)


class Prologue(NamedTuple):
    """What is multiplied is `norm(input)` or, with a skip, `norm(skip + post_norm(input))`."""

    norm: Norm = Norm()
    post_norm: Norm = Norm()
    skip: Tensor | None = None


class Epilogue(NamedTuple):
    """The products stand side by side. If `gated`, the first one's activation multiplies the
    second.
    """

    activation: str | None = None
    gated: bool = False
    residual: Tensor | None = None


class HeadNorms(NamedTuple):
    weights: Sequence[Tensor] = ()  # of the queries and of the keys
    offset: float = 0.0
    eps: float = 0.0


class Rotation(NamedTuple):
    """As for `rope`, with tables `[sequences, R]`."""

    cos: Tensor | None = None
    sin: Tensor | None = None
    interleaved: bool = False


class Scoring(NamedTuple):
    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None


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
    input: Tensor, weights: Weights, prologue: Prologue, epilogue: Epilogue
) -> tuple[Tensor, Tensor] | None:
    """The result and the prologue's sum, or None if the kernel does not take the call.

    No kernel still in the stream may write to the weights: they are read before it has ended.
    """
    norm, post_norm, skip = prologue
    return PROJECT.attempt(input, *weights, *norm, *post_norm, skip, *epilogue, None)


def attend(
    heads: Sequence[Tensor], norms: HeadNorms, rotation: Rotation, paged: Paged, scoring: Scoring
) -> Tensor | None:
    """Rotates the newest queries and keys, stores the keys and values, and attends to the caches.
    Gives None if the kernel does not take the call.

    No kernel still in the stream may write to the norms' weights or to `paged`.
    """
    return ATTEND.attempt(*heads, *norms, *rotation, *paged, *scoring, None)


def sample(logits: Tensor, seen: Tensor | None, seed: Tensor, steps: Tensor, rule: Rule) -> Tensor:
    return SAMPLE.call(logits, seen, seed, steps, *rule, None)


def _products(input: Tensor, weights: Weights) -> list[Tensor]:
    products = []
    for i, weight in enumerate(weights.values):
        if weights.groups:
            format = weights.bits, weights.group_size, input.shape[1]
            weight = unpacked(weight, weights.groups[i], *format, input.dtype)
        products.append(F.linear(input, weight, weights.biases[i] if weights.biases else None))
    return products


def _describe_projection(input: Tensor, values: Sequence[Tensor], *rest: Any) -> list[Output]:
    skip, _, gated, _ = rest[-4:]
    columns = sum(map(len, values[:1] if gated else values))
    sum_shape = (0 if skip is None else len(input), input.shape[1])
    return [Output((len(input), columns), input.dtype), Output(sum_shape, input.dtype)]


def _project(input: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    norm, post_norm, skip = Norm(*arguments[5:8]), Norm(*arguments[8:11]), arguments[11]
    activation, gated, residual = arguments[12:]
    total = input[:0].clone()
    if skip is not None:
        input = total = (post_norm.of(input) + skip).to(input.dtype)
    products = _products(norm.of(input).to(input.dtype), Weights(*arguments[:5]))
    output = products[0] if gated else torch.cat(products, 1)
    output = output if activation is None else ACTIVATIONS[activation](output)
    output = output * products[1] if gated else output
    return output if residual is None else output + residual, total


def _slots(pages: Tensor, positions: Tensor, page_size: int) -> Tensor:
    """-1 where a position has no page."""
    entries = positions.long() // page_size
    page = pages.gather(1, entries.clamp(0, pages.shape[1] - 1)[:, None])[:, 0]
    exists = (entries >= 0) & (entries < pages.shape[1]) & (page >= 0)
    return (page * page_size + positions % page_size).where(exists, -1)


def _attend(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> Tensor:
    norms, (cos, sin, interleaved) = HeadNorms(*arguments[:3]), arguments[3:6]
    k_cache, v_cache, pages, lengths, _, *scoring = arguments[6:]
    weights = [*norms.weights, None, None]
    q, k = (Norm(w, *norms[1:]).of(x) for x, w in zip((q, k), weights, strict=False))
    if cos is not None:
        rotated = ROPE.reference(
            q[:, :, None], k[:, :, None], cos[:, None], sin[:, None], interleaved
        )
        q, k = (heads[:, :, 0] for heads in rotated)
    slots = _slots(pages, lengths - 1, k_cache.shape[1])
    APPEND.reference(k.to(v.dtype), v, k_cache, v_cache, slots)
    output = PAGED.reference(q.to(v.dtype), k_cache, v_cache, pages, lengths, *scoring)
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
    inputs: Tensor,
    page_size: int,
    end_tokens: Sequence[int],
    pad_token: int,
) -> None:
    def within(index: Tensor, size: int) -> tuple[Tensor, Tensor]:
        return index.clamp(0, size - 1), (index >= 0) & (index < size)

    steps, positions, _, ended = progress.long()
    sequences = torch.arange(len(chosen), device=chosen.device)
    inputs.copy_(torch.stack([chosen, positions]))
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
    " int group_size, Tensor? norm_weight, float norm_offset, float eps, Tensor? post_weight,"
    " float post_offset, float post_eps, Tensor? skip, str? activation, bool gated,"
    " Tensor? residual, *, str? variant=None) -> (Tensor, Tensor)",
    _describe_projection,
    _project,
    {name: VARIANTS[name] for name in ("streaming", "mma", "wgmma")},
)
ATTEND = Op(
    "_attend(Tensor q, Tensor k, Tensor v, Tensor[] norm_weights, float norm_offset, float eps,"
    " Tensor? cos, Tensor? sin, bool interleaved, Tensor(a!) k_cache, Tensor(b!) v_cache,"
    " Tensor pages, Tensor lengths, Tensor(c!) arrivals, float scale, int? window, float? softcap,"
    " Tensor? sinks, *, str? variant=None) -> Tensor",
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
    " Tensor pages, Tensor(d!) inputs, int page_size, int[] end_tokens, int pad_token, *,"
    " str? variant=None) -> ()",
    lambda *_: [],
    _advance,
    {"block": "a thread takes one sequence"},
)
