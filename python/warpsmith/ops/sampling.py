"""The private ops that end a step of the engine, as in kernels/sampling/sampling.h."""

import math
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from ._op import Op
from ._outputs import Output

MOST_END_TOKENS = 8
# A draw's words, and the places of those that change from step to step.
_DRAW = struct.Struct(f"=Qiifi{MOST_END_TOKENS}ififfii")
DRAW_WORDS = _DRAW.size // 4
POSITION, SLOT = 2, 3
_LARGEST = 2**31 - 1
# Below this, a temperature's inverse is not finite.
_COLDEST = 1e-30


class Rule(NamedTuple):
    """How a token is chosen. A temperature of 0 takes the likeliest."""

    repetition_penalty: float = 1.0
    end_tokens: tuple[int, ...] = ()
    least_steps: int = 0  # before an end token may be drawn
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def packed(self, stream: int, first: int, *, log_probs: bool = False) -> bytes:
        """The draw of a sequence's first new token, which is at position `first`."""
        ends = [x for x in self.end_tokens if self.least_steps and 0 <= x <= _LARGEST]
        return _DRAW.pack(
            (stream - first) % 2**64,
            first,
            -1,
            self.repetition_penalty,
            min(first + self.least_steps, _LARGEST),
            *ends,
            *[-1] * (MOST_END_TOKENS - len(ends)),
            self.temperature and min(max(self.temperature, _COLDEST), 1 / _COLDEST),
            min(self.top_k, _LARGEST),
            self.top_p,
            self.min_p,
            log_probs,
            0,
        )


def _mixed(x: Tensor) -> Tensor:
    """SplitMix64's finaliser, on signed integers that wrap."""

    def folded(x: Tensor, shift: int) -> Tensor:
        return x ^ (x >> shift & (1 << 64 - shift) - 1)

    x = folded(x, 30) * (0xBF58476D1CE4E5B9 - 2**64)
    return folded(folded(x, 27) * (0x94D049BB133111EB - 2**64), 31)


def stream_of(seed: int, index: int) -> int:
    """Of one of the sequences that share a seed. It has `_mixed` of the seed, without tensors."""
    x = seed % 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ x >> shift) * factor % 2**64
    return (x ^ x >> 31) + (index << 32)


def _gumbel(streams: Tensor, vocabulary: int) -> Tensor:
    tokens = torch.arange(vocabulary, device=streams.device)
    bits = _mixed(_mixed(streams) + tokens * (0x9E3779B97F4A7C15 - 2**64))
    return -(-(((bits >> 41 & 2**23 - 1) + 0.5) * 2**-23).log()).log()


def _drawn(scores: Tensor, streams: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """The scores' largest is 0."""
    vocabulary, ranked = scores.shape[1], scores.sort(descending=True).values
    count = top_k.long().clamp(max=vocabulary).where(top_k > 0, vocabulary)
    least = ranked.gather(1, count - 1)
    shares = ranked.masked_fill(ranked < least, -math.inf).double().softmax(1).cumsum(1)
    short = (shares[:, :-1] < top_p).sum(1, keepdim=True)
    least = least.maximum(ranked.gather(1, short)).where(top_p < 1, least).maximum(min_p.log())
    kept = scores.masked_fill(scores < least, -math.inf)
    return (kept + _gumbel(streams, vocabulary)).argmax(1, keepdim=True)


def _sample(logits: Tensor, draws: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
    columns = draws.split(1, 1)
    position, slot, penalty, first_end = columns[POSITION:6]
    *ends, temperature, top_k, top_p, min_p, wants_log_prob, _ = columns[6:]
    penalty, temperature, top_p, min_p = (
        x.view(torch.float32) for x in (penalty, temperature, top_p, min_p)
    )
    scores, tokens = logits.float(), torch.arange(logits.shape[1], device=logits.device)
    if len(seen) > 0:
        is_seen = seen[slot[:, 0].clamp(0, len(seen) - 1)] & (slot >= 0) & (slot < len(seen))
        scores = (scores * penalty).where(scores < 0, scores / penalty).where(is_seen, scores)
    for end in ends if bool((position < first_end).any()) else ():
        scores = scores.masked_fill((tokens == end) & (position < first_end), -math.inf)
    top, chosen = scores.max(1, keepdim=True)
    if bool((is_drawn := (temperature > 0) & top.isfinite()).any()):
        streams = draws[:, :2].contiguous().view(torch.int64) + position
        cooled = ((scores - top) / temperature).where(is_drawn, 0)
        chosen = _drawn(cooled, streams, top_k, top_p, min_p).where(is_drawn, chosen)
    log_probs = logits.float().log_softmax(1).gather(1, chosen).where(wants_log_prob != 0, 0)
    return chosen[:, 0], log_probs[:, 0]


def _advance(
    chosen: Tensor,
    log_probs: Tensor,
    draws: Tensor,
    latest: Tensor,
    seen: Tensor,
    mailbox: Tensor,
    turn: Tensor,
    inputs: Tensor | None,
    places: Tensor | None,
) -> None:
    is_live = (draws[:, SLOT] >= 0) & (draws[:, SLOT] < len(latest))
    rows = is_live.nonzero()[:, 0]
    slots, tokens = draws[rows, SLOT].long(), chosen[rows]
    news = torch.stack([tokens.int(), log_probs[rows].float().view(torch.int32)], 1)
    mailbox[int(turn) % len(mailbox), rows.to(mailbox.device)] = news.to(mailbox.device)
    turn.add_(1).remainder_(len(mailbox))
    latest[slots] = tokens
    is_token = (tokens >= 0) & (tokens < seen.shape[1])
    seen[slots[is_token], tokens[is_token]] = True
    if inputs is not None and places is not None:
        inputs[0, rows] = tokens
        for counters in (draws[:, POSITION], inputs[1], places):
            counters += is_live


SAMPLE = Op(
    "_sample(Tensor logits, Tensor draws, Tensor seen, *, str? variant=None) -> (Tensor, Tensor)",
    lambda logits, *_: [Output((len(logits),), x) for x in (torch.int64, torch.float32)],
    _sample,
    {"block": "a block takes one row"},
)
ADVANCE = Op(
    "_advance(Tensor chosen, Tensor log_probs, Tensor(a!) draws, Tensor(b!) latest,"
    " Tensor(c!) seen, Tensor(d!) mailbox, Tensor(e!) turn, Tensor(f!)? inputs, Tensor(g!)? places,"
    " *, str? variant=None) -> ()",
    lambda *_: [],
    _advance,
    {"block": "one block takes all the rows"},
)
