"""The values that a quantised weight can take, and their layout in docs/quantization.md."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_BLOCK = 128
ROW_MULTIPLE = 32
# Set in a group's word if its scale is float16.
_HALF_SCALE = -(2**31)
LEAST_SCALE = 2.0**-126
LARGEST_FP8 = 448.0
# A group's range is tried at each of these shares of its full width.
_CLIPPINGS = {4: (1.0, 0.975, 0.95, 0.925, 0.9, 0.85), 8: (1.0,)}


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """From a byte for each. 4-bit codes become int32, in the order of the tensor cores."""
    padded = F.pad(codes.view(torch.uint8), (0, -codes.shape[1] % ROW_MULTIPLE))
    if bits == 8:
        return padded.contiguous().view(codes.dtype)
    # Of each 32 codes, number 16 * byte + 8 * nibble + half is in that nibble of that half-word.
    units = padded.reshape(-1, 2, 2, 8)
    packed = (units[:, :, 0] | units[:, :, 1] << 4).transpose(1, 2).flatten()
    return packed.view(torch.int32).view(len(padded), padded.shape[1] // 8)


def upgraded_codes(codes: Tensor, bits: int) -> Tensor:
    """Format version 1 has 4-bit codes in their natural order, as uint8. Others pass through."""
    if bits != 4 or codes.dtype != torch.uint8 or codes.dim() != 2 or codes.shape[1] % 16:
        return codes
    return pack_codes(torch.stack([codes & 15, codes >> 4], 2).flatten(1), bits)


def pack_groups(scales: Tensor, zeros: Tensor) -> Tensor:
    """`scales` is bfloat16 or float16, and `zeros` has whole numbers from 0 to 256."""
    words = scales.view(torch.int16).int() & 0xFFFF | zeros.float().abs().view(torch.int32)
    return (words | _HALF_SCALE if scales.dtype == torch.float16 else words).contiguous()


class Grid(NamedTuple):
    """A weight is a level times its group's scale. Each tensor is `[rows, groups]`."""

    bits: int
    is_fp8: bool
    scales: Tensor
    lowest: Tensor
    highest: Tensor
    zeros: Tensor

    def nearest(self, values: Tensor, groups: int | tuple[slice, None]) -> Tensor:
        """The levels. `groups` indexes the tensors' columns, to line them up with `values`."""
        index = (slice(None), *(groups if isinstance(groups, tuple) else (groups,)))
        levels = (values / self.scales[index]).clamp_(self.lowest[index], self.highest[index])
        return levels.to(FP8).float() if self.is_fp8 else levels.round_()

    def pack(self, levels: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        """The codes and the groups, from levels that are `grouped`."""
        codes = (levels + self.zeros[..., None]).flatten(1)[:, :depth]
        packed = pack_codes(codes.to(FP8 if self.is_fp8 else torch.uint8), self.bits)
        if self.is_fp8:
            return packed, self.scales.contiguous().view(torch.int32)
        return packed, pack_groups(self.scales.bfloat16(), self.zeros)


EVERY_GROUP = slice(None), None


def grouped(matrix: Tensor, group_size: int) -> Tensor:
    """`[rows, groups, size]` in float32, padded with zeros."""
    size = min(group_size, matrix.shape[1])
    return F.pad(matrix.float(), (0, -matrix.shape[1] % size)).unflatten(1, (-1, size))


def integer_grid(
    values: Tensor, bits: int, dtype: torch.dtype, importance: Tensor | None = None
) -> Grid:
    """With the least squared error on `grouped` values, weighted by their columns' `importance`."""
    top, largest = 2**bits - 1, min(torch.finfo(dtype).max, 2.0**127)
    # The range holds 0, so that a weight of 0 stays 0.
    low, high = values.amin(2).clamp(max=0), values.amax(2).clamp(min=0)

    def grid_of(scales: Tensor, zeros: Tensor) -> Grid:
        # Rounding up must not leave the weight's dtype.
        most = (largest / scales).floor()
        return Grid(bits, False, scales, -zeros.minimum(most), (top - zeros).minimum(most), zeros)

    best = None
    for share in _CLIPPINGS[bits]:
        # A little more, so that rounding to bfloat16 does not narrow the range.
        scales = ((high - low) * (share * (1 + 2**-8) / top)).clamp(min=LEAST_SCALE)
        scales = scales.bfloat16().float()
        zeros = (-low * share / scales).round().clamp(0, top).abs()
        errors = grid_of(scales, zeros).nearest(values, EVERY_GROUP)
        errors = errors.mul_(scales[..., None]).sub_(values)
        errors = errors.div_((high - low).clamp(min=LEAST_SCALE)[..., None]).square_()
        error = (errors if importance is None else errors.mul_(importance)).sum(2)
        tried = torch.stack([scales, zeros, error])
        best = tried if best is None else tried.where(error < best[2], best)
    assert best is not None
    return grid_of(best[0], best[1])


def fp8_grid(values: Tensor, block_rows: int) -> Grid:
    """Each group of `block_rows` rows shares a scale, which takes its largest value to 448."""
    largest = F.pad(values.abs().amax(2), (0, 0, 0, -len(values) % block_rows))
    shared = largest.unflatten(0, (-1, block_rows)).amax(1).repeat_interleave(block_rows, 0)
    scales = (shared[: len(values)] / LARGEST_FP8).clamp(min=LEAST_SCALE)
    highest = torch.full_like(scales, LARGEST_FP8)
    return Grid(8, True, scales, -highest, highest, torch.zeros_like(scales))
