"""What the readers share: from codes, scales and zeros to our layout."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops._rounding import FP8, FP8_BLOCK, pack_codes, pack_groups
from ...ops.quantized import QuantizedWeight


class RefusedError(Exception):
    """Says what about a checkpoint we cannot load."""


def require(what: str, found: Any, *wanted: Any) -> None:
    if found not in wanted:
        raise RefusedError(f"{what} is {found!r}; wanted {' or '.join(map(repr, wanted))}")


class Layer(NamedTuple):
    """One layer's tensors by the last part of their names, and the model's view of that layer."""

    tensors: Mapping[str, Tensor]
    rows: int
    depth: int
    dtype: torch.dtype

    def part(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise RefusedError(f"it has no `{name}`")
        return self.tensors[name]

    def _group_size(self, groups: int, stated: int | None) -> int:
        """Tools let layers depart from the stated size, and then the shapes tell."""
        if groups == 1:
            return self.depth + -self.depth % 8
        is_stated = stated is not None and stated > 0 and -(self.depth // -stated) == groups
        size = stated if stated and is_stated else self.depth // max(groups, 1)
        if size % 8 or not (is_stated or size * groups == self.depth):
            raise RefusedError(f"its {groups} groups are not of a multiple of 8 columns each")
        return size

    def integers(
        self,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor,
        bits: int,
        group_size: int | None,
        group_of: Tensor | None = None,
    ) -> QuantizedWeight:
        """`codes` is `[rows, depth]` of uint8, and `scales` and `zeros` are `[rows, groups]`.
        With act-order, `group_of` has each column's group.
        """
        require("the shape of its codes", tuple(codes.shape), (self.rows, self.depth))
        require("the shape of its scales", tuple(scales.shape), (self.rows, scales.shape[-1]))
        require("the shape of its zeros", tuple(zeros.shape), tuple(scales.shape))
        size, order = self._group_size(scales.shape[1], group_size), None
        in_order = torch.arange(self.depth, device=codes.device) // size
        if group_of is not None and not torch.equal(group_of.long(), in_order):
            ordered, order = group_of.long().sort(stable=True)
            if not torch.equal(ordered, in_order):
                raise RefusedError(f"its groups do not each have {size} columns")
            codes, order = codes[:, order], order.int()
        exact = (x for x in (scales.bfloat16(), scales.half()) if torch.equal(x.to(scales), scales))
        if (narrow := next(exact, None)) is None or not narrow.isfinite().all():
            raise RefusedError("its scales are not finite numbers of float16 or bfloat16")
        groups = pack_groups(narrow, zeros)
        return QuantizedWeight(
            pack_codes(codes, bits), groups, bits, size, self.depth, self.dtype, order
        )

    def floats(self, codes: Tensor, scales: Tensor, block: list[int] | None) -> QuantizedWeight:
        """`scales` has one for each block or, with no `block`, for the tensor or for each row."""
        require("the dtype of its weight", codes.dtype, FP8)
        require("the shape of its weight", tuple(codes.shape), (self.rows, self.depth))
        if block is None or scales.dim() < 2:
            scales = scales.reshape(-1, 1)
            block = [self.rows if len(scales) == 1 else 1, self.depth]
        require("the number of its scales down", len(scales), -(self.rows // -block[0]))
        scales = scales.float().repeat_interleave(block[0], 0)[: self.rows]
        if not scales.isfinite().all() or (codes.view(torch.uint8) & 0x7F == 0x7F).any():
            raise RefusedError("it holds NaN or infinity")
        size = self._group_size(scales.shape[1], block[1])
        if size == FP8_BLOCK < self.depth and block[0] % FP8_BLOCK:
            # Our groups of 128 are whole blocks, so these become two groups each.
            size //= 2
            scales = scales.repeat_interleave(2, 1)[:, : -(self.depth // -size)]
        groups = scales.contiguous().view(torch.int32)
        return QuantizedWeight(pack_codes(codes, 8), groups, 8, size, self.depth, self.dtype)


def fields_of(words: Tensor, bits: int) -> Tensor:
    """The numbers packed along the last dimension, lowest bits first, as uint8."""
    if words.dim() != 2 or words.is_floating_point():
        raise RefusedError("a packed tensor is not a matrix of integers")
    octets = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


class Reader(NamedTuple):
    # A layer is quantised if it has a tensor of one of these names.
    marks: tuple[str, ...]
    # All that it may have beside its bias.
    parts: tuple[str, ...]
    read: Callable[[Layer], QuantizedWeight]
