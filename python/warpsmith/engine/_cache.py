"""One layer's paged KV cache, in the model's dtype or in fp8."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops._rounding import FP8, LARGEST_FP8
from ..ops.paged_attention import append_kv, paged_attention, widened

# Later tokens may be this much larger than the prompts' before they saturate.
_HEADROOM = 4


class KvCache(NamedTuple):
    keys: Tensor
    values: Tensor
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None

    @staticmethod
    def empty(
        shape: tuple[int, int, int],
        sizes: tuple[int, int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> "KvCache":
        """`shape` has the pages, their size and the heads."""
        parts = [torch.empty(*shape, size, dtype=dtype, device=device) for size in sizes]
        if dtype == FP8:
            parts += [torch.ones(shape[2], dtype=torch.float32, device=device) for _ in sizes]
        return KvCache(*parts)

    def fit_scales(self, k: Tensor, v: Tensor) -> None:
        """To the first tokens. A scale stays 1 unless they are large, since a short prompt says
        little about what follows. As a power of two, it does not change how numbers round.
        """
        for tokens, scale in ((k, self.k_scale), (v, self.v_scale)):
            if scale is not None:
                least = tokens.abs().amax((0, 2)).float() * (_HEADROOM / LARGEST_FP8)
                scale.copy_(least.clamp(min=1).log2().ceil().exp2())

    def append(self, k: Tensor, v: Tensor, slots: Tensor) -> None:
        append_kv(k, v, *self[:2], slots, k_scale=self.k_scale, v_scale=self.v_scale)

    def read(self, slots: Tensor, dtype: torch.dtype) -> list[Tensor]:
        pairs = zip(self[:2], self[2:], strict=True)
        return [widened(x.flatten(0, 1)[slots], scale).to(dtype) for x, scale in pairs]

    def attend(self, q: Tensor, pages: Tensor, lengths: Tensor, **options: Any) -> Tensor:
        options |= {"k_scale": self.k_scale, "v_scale": self.v_scale}
        return paged_attention(q, self.keys, self.values, pages, lengths, **options)

    def grown(self, pages: int) -> "KvCache":
        parts = [x.new_empty(pages, *x.shape[1:]) for x in self[:2]]  # type: ignore[union-attr]
        for new, old in zip(parts, (self.keys, self.values), strict=True):
            new[: len(old)] = old
        return self._replace(keys=parts[0], values=parts[1])
