"""The private ops of a layer in the engine's steps. Their kernels' headers describe them."""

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
from .paged_attention import APPEND, in_pieces
from .quantized_linear import VARIANTS
from .rope import ROPE

# That `attend` cuts into pieces. On Hopper it also takes more, but leaves each whole.
MOST_SEQUENCES = 32
# Of one sequence, that `attend` takes as sequences of their own.
MOST_NEWEST = 8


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


class Bundles(NamedTuple):
    """Neighbouring sequences that begin with the same whole pages."""

    entries: Tensor  # [sequences, 3] of int32: a `Bundle` of kernels/attention/problem.h for each
    most: int  # in one bundle


def project(
    input: Tensor, weights: Weights, prologue: Prologue, epilogue: Epilogue
) -> tuple[Tensor, Tensor] | None:
    """The result and the prologue's sum, or None if the kernel does not take the call.

    No kernel still in the stream may write to the weights: they are read before it has ended.
    """
    norm, post_norm, skip = prologue
    return PROJECT.attempt(input, *weights, *norm, *post_norm, skip, *epilogue, None)


def attend(
    heads: Sequence[Tensor],
    norms: HeadNorms,
    rotation: Rotation,
    paged: Paged,
    scoring: Scoring,
    gate: Tensor | None = None,
    earlier: Tensor | None = None,
) -> Tensor | None:
    """Rotates the newest queries and keys, stores the keys and values, and attends to the caches.
    The gate's sigmoid multiplies the result. Gives None if the kernel does not take the call.

    `earlier` counts, for each sequence, those just before it that are its own earlier tokens.
    No kernel still in the stream may write to that, to the norms' weights or to `paged`.
    """
    return ATTEND.attempt(*heads, *norms, *rotation, *paged, *scoring, earlier, gate, None)


def attend_in_bundles(
    q: Tensor, cache: Any, pages: Tensor, lengths: Tensor, bundles: Bundles, scoring: Scoring
) -> Tensor | None:
    """`paged_attention` with no window and no sinks, or None. `cache` has the keys, the values and
    their scales.
    """
    options = scoring.scale, scoring.softcap, *cache[2:]
    return ATTEND_IN_BUNDLES.attempt(q, *cache[:2], pages, lengths, *bundles, *options, None)


def store(
    heads: Sequence[Tensor], norms: HeadNorms, rotation: Rotation, caches: Any, slots: Tensor
) -> Tensor | None:
    """`attend` without its attention, for any number of tokens. Gives the queries, or None."""
    return STORE.attempt(*heads, *norms, *rotation, *caches, slots, None)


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


def _store(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> Tensor:
    norms, (cos, sin, interleaved) = HeadNorms(*arguments[:3]), arguments[3:6]
    weights = [*norms.weights, None, None]
    q, k = (Norm(w, *norms[1:]).of(x) for x, w in zip((q, k), weights, strict=False))
    if cos is not None:
        rotated = ROPE.reference(
            q[:, :, None], k[:, :, None], cos[:, None], sin[:, None], interleaved
        )
        q, k = (heads[:, :, 0] for heads in rotated)
    APPEND.reference(k.to(v.dtype), v, *arguments[6:])
    return q.to(v.dtype)


def _attend(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> Tensor:
    k_cache, v_cache, pages, lengths, _, *scoring, earlier, gate = arguments[6:]
    slots = _slots(pages, lengths - 1, k_cache.shape[1])
    q = _store(q, k, v, *arguments[:8], slots)
    output = in_pieces(q, k_cache, v_cache, pages, lengths, *scoring)
    output = output if gate is None else output * gate.sigmoid()
    return output.where(lengths[:, None, None] >= (1 if earlier is None else 0), math.nan)


def _attend_in_bundles(q: Tensor, k_cache: Tensor, v_cache: Tensor, *arguments: Any) -> Tensor:
    pages, lengths, bundles, _, scale, softcap, *scales = arguments
    is_shared = torch.arange(pages.shape[1], device=q.device) * k_cache.shape[1] < bundles[:, :1]
    pages = pages[bundles[:, 1]].where(is_shared, pages)
    return in_pieces(q, k_cache, v_cache, pages, lengths, scale, None, softcap, None, *scales)


PROJECT = Op(
    "_project(Tensor input, Tensor[] values, Tensor[] groups, Tensor[] biases, int bits,"
    " int group_size, Tensor? norm_weight, float norm_offset, float eps, Tensor? post_weight,"
    " float post_offset, float post_eps, Tensor? skip, str? activation, bool gated,"
    " Tensor? residual, *, str? variant=None) -> (Tensor, Tensor)",
    _describe_projection,
    _project,
    {name: VARIANTS[name] for name in ("streaming", "mma", "wgmma")},
)
_NEWEST = (
    "Tensor q, Tensor k, Tensor v, Tensor[] norm_weights, float norm_offset, float eps,"
    " Tensor? cos, Tensor? sin, bool interleaved, Tensor(a!) k_cache, Tensor(b!) v_cache"
)
STORE = Op(
    f"_store({_NEWEST}, Tensor slots, *, str? variant=None) -> Tensor",
    lambda q, *_: Output(tuple(q.shape), q.dtype),
    _store,
    {"pieces": "a warp takes a few heads of one token"},
)
ATTEND = Op(
    f"_attend({_NEWEST}, Tensor pages, Tensor lengths, Tensor(c!) arrivals, float scale,"
    " int? window, float? softcap, Tensor? sinks, Tensor? earlier, Tensor? gate, *,"
    " str? variant=None) -> Tensor",
    lambda q, *_: Output(tuple(q.shape), q.dtype),
    _attend,
    {"pieces": "a block takes a piece of one sequence's keys, for one head"},
)
ATTEND_IN_BUNDLES = Op(
    "_attend_in_bundles(Tensor q, Tensor k_cache, Tensor v_cache, Tensor pages, Tensor lengths,"
    " Tensor bundles, int most_in_bundle, float scale, float? softcap, Tensor? k_scale,"
    " Tensor? v_scale, *, str? variant=None) -> Tensor",
    lambda q, _, v_cache, *__: Output((*q.shape[:2], v_cache.shape[3]), q.dtype),
    _attend_in_bundles,
    {"decoding": "a bundle's queries are the rows of one tile, which reads the shared keys once"},
)
