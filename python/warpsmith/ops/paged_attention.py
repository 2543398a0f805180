"""Decoding over a paged cache of keys and values."""

import math

import torch
from torch import Tensor

from . import _checks
from ._attention_call import check_groups, check_indices, check_options, default_scale, weights_of
from ._checks import BadArgument
from ._op import Op
from ._outputs import Output
from .attention import VARIANTS


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    variant: str | None = None,
) -> Tensor:
    """Each sequence's last query, `[B, H, D]`, against its first `seq_lens` tokens in the caches,
    `[pages, page size, H, D]`. `block_table` lists each sequence's pages.
    """
    return PAGED.call(q, k_cache, v_cache, block_table, seq_lens, scale, window, variant)


def append_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    variant: str | None = None,
) -> None:
    """Writes `[tokens, H, D]` into the caches in place, at page * page size + offset. A slot
    outside the cache, such as -1, is skipped.
    """
    if not torch.compiler.is_compiling():
        APPEND.call(k, v, k_cache, v_cache, slots, variant)
        return
    # If one op writes to two views of one tensor, Inductor copies the second, and wrongly.
    no_heads = (*k_cache.shape[:3], 0)
    APPEND.call(k, v[..., :0], k_cache, v_cache.new_empty(no_heads), slots, variant)
    APPEND.call(k[..., :0], v, k_cache.new_empty(no_heads), v_cache, slots, variant)


def _check_caches(first: str, tokens: Tensor, k_cache: Tensor, v_cache: Tensor) -> None:
    _checks.tensor(first, tokens)
    if tokens.dim() != 3:
        raise _checks.bad_shape(first, tokens, "[tokens, heads, head size]")
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        _check_alike(first, tokens, name, cache)
        if cache.dim() != 4 or cache.shape[:3] != k_cache.shape[:3]:
            raise _checks.bad_shape(name, cache, "[pages, page size, heads, head size], for both")


def _check_alike(first: str, tokens: Tensor, name: str, other: Tensor) -> None:
    """Autocast leaves both ops alone."""
    _checks.beside(tokens, name, other, promotes=True, first=first)
    if other.dtype != tokens.dtype:
        wanted = f"the same dtype as `{first}`, {tokens.dtype}"
        raise BadArgument(RuntimeError, name, f"has dtype {other.dtype}", wanted)


def _describe(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    lengths: Tensor,
    scale: float | None,
    window: int | None,
) -> Output:
    _check_caches("q", q, k_cache, v_cache)
    _checks.floating("q", q.dtype)
    if k_cache.shape[3] != q.shape[2]:
        raise _checks.bad_shape("k_cache", k_cache, f"the head size of `q`, {q.shape[2]}")
    check_groups("k_cache", k_cache, k_cache.shape[2], q.shape[1])
    for name, indices, rest in (("block_table", table, ", pages"), ("seq_lens", lengths, "")):
        check_indices("q", q, name, indices)
        if indices.dim() != 1 + bool(rest) or indices.shape[0] != q.shape[0]:
            raise _checks.bad_shape(name, indices, f"[{q.shape[0]}{rest}]")
    check_options(scale, window)
    return Output((*q.shape[:2], v_cache.shape[3]), q.dtype)


def unpaged(
    k_cache: Tensor, v_cache: Tensor, table: Tensor, lengths: Tensor, window: int | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Keys and values as `[B, H, S, D]`, which of them are seen, and which samples are sound."""
    pages, page_size = k_cache.shape[:2]
    places = torch.arange(table.shape[1] * page_size, device=table.device)
    seen = places < lengths[:, None]
    if window is not None:
        seen = seen & (places >= lengths[:, None] - window)
    is_missing = ((table < 0) | (table >= pages)).repeat_interleave(page_size, 1)
    is_sound = (lengths >= 0) & (lengths <= len(places)) & ~(seen & is_missing).any(1)

    def gathered(cache: Tensor) -> Tensor:
        cache = cache if pages > 0 else cache.new_zeros((1, *cache.shape[1:]))
        tokens = cache[table.clamp(0, cache.shape[0] - 1)].flatten(1, 2)
        # Whatever else a page holds may be NaN.
        return tokens.where(seen[..., None, None], 0).transpose(1, 2)

    return gathered(k_cache), gathered(v_cache), seen[:, None, None], is_sound[:, None, None]


def _reference(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    lengths: Tensor,
    scale: float | None,
    window: int | None,
) -> Tensor:
    keys, values, seen, is_sound = unpaged(k_cache, v_cache, table, lengths, window)
    wide = torch.promote_types(q.dtype, torch.float32)
    groups = q.unflatten(1, (keys.shape[1], q.shape[1] // max(keys.shape[1], 1))).to(wide)
    with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
        scores = groups @ keys.to(wide).mT * (default_scale(q) if scale is None else scale)
        output = weights_of(scores.where(seen, -math.inf)) @ values.to(wide)
    return output.flatten(1, 2).to(q.dtype).where(is_sound, math.nan)


def _describe_append(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor
) -> list[Output]:
    _check_caches("k", k, k_cache, v_cache)
    _check_alike("k", k, "v", v)
    check_indices("k", k, "slots", slots)
    for name, tokens, cache in (("k", k, k_cache), ("v", v, v_cache)):
        if tuple(tokens.shape) != (wanted := (k.shape[0], *cache.shape[2:])):
            raise _checks.bad_shape(name, tokens, f"{wanted}, to fit `{name}_cache`")
    if tuple(slots.shape) != (k.shape[0],):
        raise _checks.bad_shape("slots", slots, f"one for each of the {k.shape[0]} tokens")
    return []


def _append(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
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
    for tokens, cache in ((k, k_cache), (v, v_cache)):
        cache.index_put_(place, tokens[sources].where(is_wanted.any(), cache[place]))


PAGED = Op(
    "paged_attention(Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_table, Tensor seq_lens,"
    " *, float? scale=None, int? window=None, str? variant=None) -> Tensor",
    _describe,
    _reference,
    {name: VARIANTS[name] for name in ("decoding", "block_decoding")},
)
APPEND = Op(
    "append_kv(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots, *,"
    " str? variant=None) -> ()",
    _describe_append,
    _append,
    {"scalar": "a thread moves one element", "vectorized": "a thread moves 16 bytes"},
)
