"""Decoding over a paged cache of keys and values."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _checks
from ._attention_call import (
    Attention,
    capped,
    check_groups,
    check_indices,
    check_options,
    check_scores,
    default_scale,
    weights_of,
)
from ._checks import BadArgument
from ._op import Op
from ._outputs import Output
from ._rounding import FP8, LARGEST_FP8
from .attention import VARIANTS

# The fallback gathers about this many elements of a cache at a time.
_MOST_GATHERED = 2**21


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    variant: str | None = None,
) -> Tensor:
    """Attends from each sequence's last query, `[B, H, D]`, to its tokens in a paged KV cache.

    The caches are `[pages, page size, H, D]`. `block_table` lists each sequence's pages, and
    `seq_lens` counts its tokens. The options are those of `scaled_dot_product_attention`.
    Caches of `float8_e4m3fn` are multiplied by their scales, a float32 for each head.

    With `cu_seqlens_q`, `q` is `[tokens, H, D]`. It then has each sequence's last few queries, end
    to end, which are causal among themselves. `max_seqlen_q` is the most that a sequence has.
    """
    options = scale, window, softcap, sinks, k_scale, v_scale, cu_seqlens_q, max_seqlen_q
    return PAGED.call(q, k_cache, v_cache, block_table, seq_lens, *options, variant)


def append_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    variant: str | None = None,
) -> None:
    """Writes keys and values, `[tokens, H, D]`, into a paged KV cache in place.

    A token's slot is `page * page_size + offset`. A slot outside the cache, such as -1, is skipped.
    For caches of `float8_e4m3fn`, elements are divided by their head's scale, and saturate at ±448.
    """
    if not torch.compiler.is_compiling():
        APPEND.call(k, v, k_cache, v_cache, slots, k_scale, v_scale, variant)
        return
    # If one op writes to two views of one tensor, Inductor copies the second, and wrongly.
    no_heads = (*k_cache.shape[:3], 0)
    APPEND.call(k, v[..., :0], k_cache, v_cache.new_empty(no_heads), slots, k_scale, None, variant)
    APPEND.call(k[..., :0], v, k_cache.new_empty(no_heads), v_cache, slots, None, v_scale, variant)


def _check_caches(
    first: str, tokens: Tensor, k_cache: Tensor, v_cache: Tensor, *scales: Any
) -> None:
    _checks.tensor(first, tokens)
    if tokens.dim() != 3:
        raise _checks.bad_shape(first, tokens, "[tokens, heads, head size]")
    for name, cache, scale in zip(("k_cache", "v_cache"), (k_cache, v_cache), scales, strict=True):
        if getattr(k_cache, "dtype", None) == FP8:
            _checks.beside(tokens, name, cache, promotes=True, first=first)
            _check_alike("k_cache", k_cache, name, cache)
        else:
            _check_alike(first, tokens, name, cache)
        if cache.dim() != 4 or cache.shape[:3] != k_cache.shape[:3]:
            raise _checks.bad_shape(name, cache, "[pages, page size, heads, head size], for both")
        if scale is not None:
            _check_scale(f"{name[0]}_scale", scale, name, cache)


def _check_scale(name: str, scale: Tensor, cache_name: str, cache: Tensor) -> None:
    _checks.beside(cache, name, scale, promotes=True, first=cache_name)
    if cache.dtype != FP8:
        raise BadArgument(ValueError, name, "is given", f"None with a cache of {cache.dtype}")
    if scale.dtype != torch.float32:
        raise BadArgument(RuntimeError, name, f"has dtype {scale.dtype}", "torch.float32")
    if tuple(scale.shape) != (cache.shape[2],):
        raise _checks.bad_shape(name, scale, f"one for each of the {cache.shape[2]} heads")


def _check_alike(first: str, tokens: Tensor, name: str, other: Tensor) -> None:
    """Autocast leaves both ops alone."""
    _checks.beside(tokens, name, other, promotes=True, first=first)
    if other.dtype != tokens.dtype:
        wanted = f"the same dtype as `{first}`, {tokens.dtype}"
        raise BadArgument(RuntimeError, name, f"has dtype {other.dtype}", wanted)


def _check_pages(cache: Tensor, table: Tensor, lengths: Tensor, window: Any) -> None:
    pages, size = cache.shape[:2]
    most = table.shape[1] * size
    wanted = f"0 to {most}, which `block_table` has pages for"
    _checks.refuse_any("seq_lens", lengths, (lengths < 0) | (lengths > most), wanted)
    firsts = torch.arange(table.shape[1], device="cpu") * size
    is_needed = firsts < lengths[:, None]
    if window is not None:
        is_needed &= firsts + size > (lengths - window)[:, None]
    is_bad = is_needed & ((table < 0) | (table >= pages))
    _checks.refuse_any("block_table", table, is_bad, f"pages from 0 to {pages - 1}")


def _check_starts(q: Tensor, starts: Any, most: Any) -> None:
    if starts is None:
        if most is not None:
            raise BadArgument(ValueError, "max_seqlen_q", "is given", "None without `cu_seqlens_q`")
        return
    check_indices("q", q, "cu_seqlens_q", starts)
    if starts.dim() != 1 or starts.shape[0] == 0:
        raise _checks.bad_shape("cu_seqlens_q", starts, "[sequences + 1]")
    if most is not None:
        _checks.instance("max_seqlen_q", most, (int, torch.SymInt), "an integer or None")
        if most < 0:
            raise BadArgument(ValueError, "max_seqlen_q", f"is {most}", "0 or more")
    if _checks.is_readable(starts):
        is_bad = (starts.diff(prepend=starts.new_zeros(1)) < 0) | (starts > q.shape[0])
        wanted = f"starts that never fall, from 0 to the {q.shape[0]} tokens"
        _checks.refuse_any("cu_seqlens_q", starts, is_bad, wanted)
        if most is not None and len(starts) > 1 and most < (longest := int(starts.diff().max())):
            raise BadArgument(ValueError, "max_seqlen_q", f"is {most}", f"at least {longest}")


def _describe(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    lengths: Tensor,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    starts: Tensor | None,
    most_queries: int | None,
) -> Output:
    _check_caches("q", q, k_cache, v_cache, k_scale, v_scale)
    _check_starts(q, starts, most_queries)
    sequences = q.shape[0] if starts is None else starts.shape[0] - 1
    _checks.floating("q", q.dtype)
    if k_cache.shape[3] != q.shape[2]:
        raise _checks.bad_shape("k_cache", k_cache, f"the head size of `q`, {q.shape[2]}")
    check_groups("k_cache", k_cache, k_cache.shape[2], q.shape[1])
    for name, indices, rest in (("block_table", table, ", pages"), ("seq_lens", lengths, "")):
        check_indices("q", q, name, indices)
        if indices.dim() != 1 + bool(rest) or indices.shape[0] != sequences:
            raise _checks.bad_shape(name, indices, f"[{sequences}{rest}]")
    check_options(scale, window)
    check_scores("q", q, q.shape[1], softcap, sinks)
    if _checks.is_readable(table) and _checks.is_readable(lengths):
        seen = window if window is None or starts is None else window + starts.diff() - 1
        _check_pages(k_cache, table, lengths, seen)
    return Output((*q.shape[:2], v_cache.shape[3]), q.dtype)


def _visible(
    cache: Tensor, table: Tensor, lengths: Tensor, window: int | None
) -> tuple[Tensor, Tensor]:
    """Which of the table's places each sequence sees, and whether it has all their pages."""
    pages, page_size = cache.shape[:2]
    places = torch.arange(table.shape[1] * page_size, device=table.device)
    seen = places < lengths[:, None]
    if window is not None:
        seen = seen & (places >= lengths[:, None] - window)
    is_missing = ((table < 0) | (table >= pages)).repeat_interleave(page_size, 1)
    return seen, (lengths >= 0) & (lengths <= len(places)) & ~(seen & is_missing).any(1)


def widened(tokens: Tensor, scale: Tensor | None) -> Tensor:
    """What `[..., H, D]` of a cache stand for."""
    wide = tokens.float() if tokens.dtype == FP8 else tokens
    return wide if scale is None else wide * scale[:, None]


def _gathered(cache: Tensor, table: Tensor, seen: Tensor, scale: Tensor | None = None) -> Tensor:
    cache = cache if cache.shape[0] > 0 else cache.new_zeros((1, *cache.shape[1:]))
    tokens = widened(cache[table.clamp(0, cache.shape[0] - 1)].flatten(1, 2), scale)
    # Whatever else a page holds may be NaN.
    return tokens.where(seen[..., None, None], 0).transpose(1, 2)


def unpaged(
    k_cache: Tensor, v_cache: Tensor, table: Tensor, lengths: Tensor, window: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Keys and values as `[B, H, S, D]`, and which of them are seen."""
    seen, _ = _visible(k_cache, table, lengths, window)
    return _gathered(k_cache, table, seen), _gathered(v_cache, table, seen), seen[:, None, None]


def _joined(pieces: Iterator[Tensor], dim: int, length: int) -> Tensor:
    """As `torch.cat`, but it keeps no piece. Each would stop malloc from reusing a large gap."""
    first = next(pieces)
    shape = list(first.shape)
    shape[dim] = length
    whole, start = first.new_empty(shape), 0
    for piece in itertools.chain([first], pieces):
        whole.narrow(dim, start, piece.shape[dim]).copy_(piece)
        start += piece.shape[dim]
    return whole


def _attended(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    lengths: Tensor,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    pages_at_once: int | None = None,
) -> Tensor:
    """Only the scores exist whole."""
    seen, is_sound = _visible(k_cache, table, lengths, window)
    step, size = pages_at_once or max(table.shape[1], 1), k_cache.shape[1]
    spans = [
        (table[:, first : first + step], slice(first * size, (first + step) * size))
        for first in ([0] if pages_at_once is None else range(0, max(table.shape[1], 1), step))
    ]
    wide, heads = torch.promote_types(q.dtype, torch.float32), k_cache.shape[2]
    groups = q.unflatten(1, (heads, q.shape[1] // max(heads, 1))).to(wide)
    with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
        pieces = (
            groups @ _gathered(k_cache, own, seen[:, span], k_scale).to(wide).mT
            for own, span in spans
        )
        scores = _joined(pieces, -1, seen.shape[1]) if pages_at_once else next(pieces)
        scores = capped(scores * (default_scale(q) if scale is None else scale), softcap)
        column = None if sinks is None else sinks.reshape(*groups.shape[1:3], 1)
        weights = weights_of(scores.where(seen[:, None, None], -math.inf), column)
        output: Any = sum(
            weights[..., span] @ _gathered(v_cache, own, seen[:, span], v_scale).to(wide)
            for own, span in spans
        )
    return output.flatten(1, 2).to(q.dtype).where(is_sound[:, None, None], math.nan)


def _by_token(tokens: int, table: Tensor, lengths: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """Each query as the last of a sequence of its own: its row of the table, and its length. That
    is 0 outside every sequence, and -1 where the starts or the length make no sense.
    """
    starts, places = starts.long().contiguous(), torch.arange(tokens, device=starts.device)
    ends = torch.searchsorted(starts, places, right=True)
    is_inside, rows = (ends > 0) & (ends < len(starts)), (ends - 1).clamp(0, max(len(table) - 1, 0))
    whole = F.pad(lengths, (0, 1))[rows]
    own = (whole + places + 1 - starts[ends.clamp(max=len(starts) - 1)]).clamp(min=0)
    is_sound = (starts.diff(prepend=starts.new_zeros(1)) >= 0).all() & (starts[-1] <= tokens)
    return rows, own.where(whole >= 0, -1).where(is_inside, 0).where(is_sound, -1)


def _reference(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor, lengths: Tensor, *options: Any
) -> Tensor:
    if (starts := options[6]) is not None:
        rows, lengths = _by_token(q.shape[0], table, lengths, starts)
        table = F.pad(table, (0, 0, 0, 1))[rows]
        if _checks.is_readable(lengths):  # each query's own copy of its keys might not fit
            return in_pieces(q, k_cache, v_cache, table, lengths, *options[:6])
    return _attended(q, k_cache, v_cache, table, lengths, *options[:6])


def _by_sequence(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor, lengths: Tensor, *options: Any
) -> Tensor:
    """It reads the starts and the lengths, and so waits for the GPU."""
    scale, window, softcap, sinks, *scales, starts, _ = options
    bounds = [0, *starts.tolist(), len(q)]
    parts = [q.new_zeros(bounds[1], q.shape[1], v_cache.shape[3])]
    if bounds != sorted(bounds):
        return parts[0].new_full((len(q), *parts[0].shape[1:]), math.nan)
    for row, span in enumerate(itertools.pairwise(bounds[1:-1])):
        own, length = q[slice(*span)], lengths[row : row + 1]
        pages = table[row : row + 1, : max(-(-int(length) // max(k_cache.shape[1], 1)), 0)]
        seen, is_sound = _visible(k_cache, pages, length, window and window + len(own) - 1)
        keys, values = (
            _gathered(cache, pages, seen, factor)[0, :, : max(int(length), 0)].transpose(0, 1)
            for cache, factor in zip((k_cache, v_cache), scales, strict=True)
        )
        of_queries, of_keys = (starts.new_tensor([0, len(x)]) for x in (own, keys))
        call = Attention(
            own, keys.to(q.dtype), values.to(q.dtype), None, of_queries, of_keys, 0, True
        )
        output = call._replace(scale=scale, window=window, softcap=softcap, sinks=sinks)
        parts.append(output.low_memory().where(is_sound, math.nan))
    return torch.cat([*parts, parts[0].new_zeros(len(q) - bounds[-2], *parts[0].shape[1:])])


def _low_memory(q: Tensor, *arguments: Any) -> Tensor:
    if arguments[10] is None:
        return in_pieces(q, *arguments[:10])
    if q.is_meta or (q.is_cuda and torch.cuda.is_current_stream_capturing()):
        return _reference(q, *arguments)
    with torch.autocast(q.device.type, enabled=False):
        return _by_sequence(q, *arguments)


def in_pieces(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor, lengths: Tensor, *options: Any
) -> Tensor:
    size = max(k_cache.shape[1], 1)
    pages = max(_MOST_GATHERED // max(math.prod(k_cache.shape[1:]), 1), 1)

    def used(table: Tensor, lengths: Tensor) -> Tensor:
        is_known = _checks.is_readable(lengths) and len(lengths) > 0
        return table[:, : -(-int(lengths.max()) // size)] if is_known else table

    rows = max(pages // max(used(table, lengths).shape[1], 1), 1)
    parts = zip(q.split(rows), table.split(rows), lengths.split(rows), strict=True)
    pieces = (
        _attended(own, k_cache, v_cache, used(t, n), n, *options, pages_at_once=pages)  # type: ignore[misc]
        for own, t, n in parts
    )
    return _joined(pieces, 0, len(q))


def _describe_append(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, *scales: Any
) -> list[Output]:
    _check_caches("k", k, k_cache, v_cache, *scales)
    _check_alike("k", k, "v", v)
    check_indices("k", k, "slots", slots)
    for name, tokens, cache in (("k", k, k_cache), ("v", v, v_cache)):
        if tuple(tokens.shape) != (wanted := (k.shape[0], *cache.shape[2:])):
            raise _checks.bad_shape(name, tokens, f"{wanted}, to fit `{name}_cache`")
    if tuple(slots.shape) != (k.shape[0],):
        raise _checks.bad_shape("slots", slots, f"one for each of the {k.shape[0]} tokens")
    return []


def _append(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_scale: Any = None,
    v_scale: Any = None,
) -> None:
    pages, page_size = k_cache.shape[:2]
    if pages * page_size == 0 or slots.shape[0] == 0:
        return
    # Leaving tokens out would wait for the GPU. So a skipped one repeats a wanted one's write or,
    # if there is none, writes back what is there.
    is_wanted = (slots >= 0) & (slots < pages * page_size)
    own = torch.arange(slots.shape[0], device=slots.device)
    sources = own.where(is_wanted, is_wanted.int().argmax())
    targets = slots[sources].clamp(0, pages * page_size - 1)
    place = (targets // page_size, targets % page_size)
    for tokens, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
        if cache.dtype == FP8:
            levels = tokens.float() if scale is None else tokens.float() / scale[:, None]
            tokens = levels.clamp(-LARGEST_FP8, LARGEST_FP8).to(FP8).view(torch.uint8)
            cache = cache.view(torch.uint8)
        cache.index_put_(place, tokens[sources].where(is_wanted.any(), cache[place]))


PAGED = Op(
    "paged_attention(Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_table, Tensor seq_lens,"
    " *, float? scale=None, int? window=None, float? softcap=None, Tensor? sinks=None,"
    " Tensor? k_scale=None, Tensor? v_scale=None, Tensor? cu_seqlens_q=None,"
    " SymInt? max_seqlen_q=None, str? variant=None) -> Tensor",
    _describe,
    _reference,
    {name: VARIANTS[name] for name in ("decoding", "block_decoding")}
    | {"pieces": "the last block of a sequence merges its pieces, so there is no second pass"},
    low_memory=_low_memory,
)
APPEND = Op(
    "append_kv(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots, *,"
    " Tensor? k_scale=None, Tensor? v_scale=None, str? variant=None) -> ()",
    _describe_append,
    _append,
    {"scalar": "a thread moves one element", "vectorized": "a thread moves 16 bytes"},
)
