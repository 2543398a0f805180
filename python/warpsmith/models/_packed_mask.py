"""The causal mask of samples that are packed end to end. Only its bounds exist until it is read."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ops.attention import varlen_attention
from ._deferred import DeferredTensor
from .recording import TENSOR_TYPES


class Packing:
    """`samples` is `[B, S]`, and changes along a row wherever a sample begins."""

    def __init__(self, samples: Tensor, window: int | None, make: Callable[[], Tensor]) -> None:
        self.shape, self.window, self._make = samples.shape, window, make
        begins = samples.diff(prepend=samples[:, :1] - 1).flatten()
        self.starts = torch.cat([begins, begins.new_ones(1)]).nonzero()[:, 0].int()
        self.longest = int(self.starts.diff().max())
        self.is_written = False
        self._mask: Tensor | None = None

    def read(self) -> Tensor:
        if self._mask is None:
            self._mask = self._make().contiguous()
        return self._mask

    def kept(self) -> Tensor:
        self.is_written = True
        return self.read()

    def as_mask(self) -> Tensor:
        rows, length = self.shape
        model = torch.empty(rows, 1, length, length, dtype=torch.bool, device="meta")
        return PackedMask.like(model, self.starts.device, self)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """From `[B, H, S, D]` to `[B, S, H, D]`."""
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
        bounds = self.starts, self.starts, self.longest, self.longest
        output = varlen_attention(q, k, v, *bounds, is_causal=True, scale=scale, window=self.window)
        return output.unflatten(0, self.shape).contiguous()


class PackedMask(DeferredTensor):
    source: Packing


TENSOR_TYPES.add(PackedMask)


def packing_in(mask: Any, *heads: Tensor) -> Packing | None:
    """If the mask is all that a packing made, and is for those queries, keys and values."""
    if type(mask) is not PackedMask or mask.source.is_written:
        return None
    rows, length = mask.source.shape
    is_whole = mask.shape == (rows, 1, length, length) and mask.is_contiguous()
    fits = all(x.dim() == 4 and x.shape[::2] == (rows, length) for x in heads)
    return mask.source if is_whole and fits and mask.device == heads[0].device else None


def plain_mask(mask: Any) -> Any:
    return mask.computed() if type(mask) is PackedMask else mask
