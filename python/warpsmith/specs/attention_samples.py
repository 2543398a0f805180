"""Calls of the attention ops, with masks, lengths and page tables that make sense."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .spec import Sample, Shape


def _heads(heads: int, key_heads: int) -> str:
    return str(heads) if heads == key_heads else f"{heads}/{key_heads}"


def _options(sample: Sample) -> str:
    hidden = ("enable_gqa", "max_seqlen_q", "max_seqlen_k")
    shown = {name: value for name, value in sample.options.items() if name not in hidden}
    words = (
        "causal" if name == "is_causal" else f"{name}={value}" for name, value in shown.items()
    )
    return "".join(f" {word}" for word in words)


def _shuffled(count: int, device: torch.device) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(count)).to(device)


class Attended(Sample):
    """Queries `[B, H, S, D]`. A `mask` is a shape, and `kind` says what it holds:

    - "bias": the random values as they are;
    - "random": boolean, and hides a third;
    - "padding": boolean, and hides the last half of the keys;
    - "holes": a bias that is 0 or minus infinity over whole regions.
    """

    def __init__(
        self,
        query: Shape,
        key_heads: int | None = None,
        keys: int | None = None,
        *,
        value_width: int | None = None,
        mask: Shape | None = None,
        kind: str = "bias",
        **options: Any,
    ) -> None:
        batch, heads, queries, width = query
        key = (batch, key_heads or heads, queries if keys is None else keys, width)
        masks = [] if mask is None else [mask]
        options |= {"enable_gqa": True} if key[1] != heads else {}
        super().__init__(query, key, (*key[:3], value_width or width), *masks, **options)
        self.kind = kind

    def suited(self, tensors: list[Tensor]) -> list[Tensor]:
        if len(tensors) < 4 or self.kind == "bias":
            return tensors
        mask = tensors[3]
        keys = torch.arange(mask.shape[-1], device=mask.device) / mask.shape[-1]
        if self.kind == "holes":
            return [*tensors[:3], mask.where(keys > 0.7, 0).where(abs(keys - 0.5) > 0.2, -math.inf)]
        shown = mask > -0.43 * mask.float().std() if self.kind == "random" else keys < 0.5
        return [*tensors[:3], torch.empty_like(mask, dtype=torch.bool).copy_(shown)]

    def shrunk(self, elements: int, *, is_product: bool) -> tuple[Shape, ...]:
        """To one sample, and fewer tokens."""
        most = max(2, math.isqrt(elements // self.shapes[0][1]))
        tensors = [
            (1, heads, min(tokens, most), width) for _, heads, tokens, width in self.shapes[:3]
        ]
        masks = [(1, mask[1], min(mask[2], most), min(mask[3], most)) for mask in self.shapes[3:]]
        return (*tensors, *masks)

    def __repr__(self) -> str:
        (batch, heads, queries, width), key, value, *masks = self.shapes
        sizes = f"{batch}x{_heads(heads, key[1])}x{queries}x{width}"
        sizes += f" on {key[2]} keys" * (key[2] != queries) + f" to {value[3]}" * (
            value[3] != width
        )
        mask = "".join(f" {self.kind} mask {'x'.join(map(str, shape))}" for shape in masks)
        return sizes + mask + _options(self)


class Packed(Sample):
    """Sequences of these lengths, and then `spare` tokens that are in none."""

    def __init__(
        self,
        queries: Sequence[int],
        heads: tuple[int, int],
        width: int,
        keys: Sequence[int] | None = None,
        spare: int = 0,
        **options: Any,
    ) -> None:
        self.lengths = queries, keys or queries
        q, k = ((sum(n) + spare, h, width) for n, h in zip(self.lengths, heads, strict=True))
        most = [max(lengths, default=0) for lengths in self.lengths]
        starts = (len(queries) + 1,)
        super().__init__(
            q, k, k, starts, starts, max_seqlen_q=most[0], max_seqlen_k=most[1], **options
        )

    def suited(self, tensors: list[Tensor]) -> list[Tensor]:
        starts = (
            torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
            .clamp(max=len(tokens))
            .to(tokens.device)
            for lengths, tokens in zip(self.lengths, tensors, strict=False)
        )
        return [*tensors[:3], *starts]

    def shrunk(self, elements: int, *, is_product: bool) -> tuple[Shape, ...]:
        """The later sequences become empty."""
        most = max(2, math.isqrt(elements // self.shapes[0][1]))
        return (*((min(shape[0], most), *shape[1:]) for shape in self.shapes[:3]), *self.shapes[3:])

    def __repr__(self) -> str:
        q, k = self.shapes[:2]
        sequences = f"{len(self.lengths[0])} sequences of up to {self.options['max_seqlen_q']}"
        return f"{q[0]}x{_heads(q[1], k[1])}x{q[2]} in {sequences}{_options(self)}"


class Paged(Sample):
    """Sequences of these lengths in shuffled pages, some of them shared if `pages` are too few."""

    def __init__(
        self,
        lengths: Sequence[int],
        heads: tuple[int, int],
        width: int,
        page_size: int,
        pages: int | None = None,
        **options: Any,
    ) -> None:
        self.lengths = lengths
        counts = [math.ceil(length / page_size) for length in lengths]
        cache = (pages or max(sum(counts), 1), page_size, heads[1], width)
        table = (len(lengths), max(counts, default=1))
        super().__init__((len(lengths), heads[0], width), cache, cache, table, table[:1], **options)

    def suited(self, tensors: list[Tensor]) -> list[Tensor]:
        pages, page_size = tensors[1].shape[:2]
        device, width = tensors[1].device, tensors[3].shape[1]
        lengths = torch.tensor(self.lengths, dtype=torch.int32).clamp(max=width * page_size)
        is_used = (torch.arange(width) * page_size < lengths[:, None]).to(device)
        turns = (is_used.flatten().cumsum(0).view(is_used.shape) - 1) % pages
        table = _shuffled(pages, device)[turns].where(is_used, -1)
        return [*tensors[:3], table.int(), lengths.to(device)]

    def shrunk(self, elements: int, *, is_product: bool) -> tuple[Shape, ...]:
        """To fewer pages."""
        q, cache, _, table, lengths = self.shapes
        pages = max(1, min(cache[0], elements // math.prod(cache[1:])))
        cache = (pages, *cache[1:])
        return q, cache, cache, (table[0], min(table[1], math.ceil(pages / table[0]))), lengths

    def __repr__(self) -> str:
        q, cache = self.shapes[:2]
        low, high = min(self.lengths, default=0), max(self.lengths, default=0)
        keys = f"{low} to {high}" if low < high else str(high)
        sizes = f"{q[0]}x{_heads(q[1], cache[2])}x{q[2]} on {keys} keys in pages of {cache[1]}"
        return sizes + _options(self)


def appended(tokens: int, cache: Shape, value_width: int | None = None) -> Sample:
    values = (*cache[:3], value_width or cache[3])
    return Sample((tokens, *cache[2:]), (tokens, *values[2:]), cache, values, (tokens,))


def distinct_slots(tokens: int, cache: Tensor) -> Tensor:
    """Some of them lie outside the cache, at either end."""
    return _shuffled(max(cache.shape[0] * cache.shape[1] + 6, tokens), cache.device)[:tokens] - 3
