"""Resizing as sums of taps, one axis at a time. It can make any part of a result alone."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from . import inputs
from .framing import Pair

_RADII = {"area": 0.5, "bilinear": 1, "bicubic": 2}
# Of the values that one tile gathers.
_MOST_GATHERED = 2**19


class Taps(NamedTuple):
    """For each output along an axis: the source's pixels and their weights, on the CPU."""

    pixels: Tensor
    weights: Tensor

    def part(self, first: int, count: int) -> tuple["Taps", slice]:
        """Those outputs' taps, counted from the start of the span that they read."""
        pixels = self.pixels[first : first + count]
        span = slice(int(pixels.min()), int(pixels.max()) + 1)
        return Taps(pixels - span.start, self.weights[first : first + count]), span

    def apply(self, planes: Tensor, dim: int) -> Tensor:
        weights = self.weights.to(planes)
        taps = planes.movedim(dim, -1)[..., self.pixels.to(planes.device)]
        return (taps * weights).where(weights != 0, 0).sum(-1).movedim(-1, dim)


def nearest_pixels(size: int, count: int) -> Tensor:
    # Pillow's running sum, whose rounding errors decide a tie. The CPU adds in the same order.
    steps = torch.full((count,), size / count, dtype=torch.float64, device="cpu")
    return torch.cat([steps[:1] / 2, steps[1:]]).cumsum(0).long()


def _weights(distances: Tensor, mode: str, a: float) -> Tensor:
    if mode == "area":
        return ((distances > -0.5) & (distances <= 0.5)).double()
    x = distances.abs()
    if mode == "bilinear":
        return (1 - x).clamp(min=0)
    return torch.where(
        x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, a * (x - 1) * (2 - x).clamp(min=0) ** 2
    )


def taps_of(size: int, count: int, mode: str, antialias: bool, wanted: range | None = None) -> Taps:
    """Pillow's or, without antialiasing, OpenCV's, which repeats the edge."""
    first, end = (0, count) if wanted is None else (wanted.start, wanted.stop)
    if mode == "nearest":
        pixels = nearest_pixels(size, count)[first:end, None]
        return Taps(pixels, torch.ones_like(pixels))
    centres = (torch.arange(first, end, device="cpu")[:, None].double() + 0.5) * (size / count)
    if not antialias and mode != "area":
        reach = int(_RADII[mode])
        pixels = (centres - 0.5).floor().long() + torch.arange(1 - reach, 1 + reach, device="cpu")
        return Taps(pixels.clamp(0, size - 1), _weights(pixels - centres + 0.5, mode, -0.75))
    stretch = max(size / count, 1.0)
    radius = _RADII[mode] * stretch
    offsets = torch.arange(math.ceil(2 * radius) + 1, device="cpu")
    pixels = (centres - radius + 0.5).long().clamp(min=0) + offsets
    inside = pixels < (centres + radius + 0.5).long().clamp(max=size)
    weights = _weights((pixels - centres + 0.5) * (1 / stretch), mode, -0.5) * inside
    return Taps(pixels.clamp(max=size - 1), weights / weights.sum(-1, keepdim=True))


def resize_into(
    result: Tensor, images: Tensor, size: Pair, corner: Pair, mode: str, antialias: bool
) -> Tensor:
    """Fills `result` with the part of the resized images that begins at `corner`, a tile at a time.
    Both are `[N, H, W, C]`.
    """
    (_, height, width, channels), is_bytes = result.shape, images.dtype == torch.uint8
    down, across = (
        taps_of(images.shape[axis + 1], size[axis], mode, antialias, range(start, start + length))
        for axis, (start, length) in enumerate(zip(corner, (height, width), strict=True))
    )
    shrinks = max(images.shape[1] / size[0], 1)
    rows = max(1, min(height, int(256 / shrinks)))
    taps_down, taps_across = down.pixels.shape[1], across.pixels.shape[1]
    in_column = channels * max((rows * shrinks + taps_down) * taps_across, rows * taps_down)
    columns = max(1, int(_MOST_GATHERED / in_column))
    for image, target in zip(images, result, strict=True):
        for top in range(0, height, rows):
            vertical, ys = down.part(top, rows)
            for left in range(0, width, columns):
                horizontal, xs = across.part(left, columns)
                planes = horizontal.apply(inputs.as_planes(image[ys, xs])[0], -1)
                if is_bytes and antialias and mode == "bicubic":  # as Pillow, between its passes
                    planes = inputs.rounded(planes)
                planes = vertical.apply(planes, -2)
                tile = inputs.rounded(planes) if is_bytes else planes
                target[top : top + rows, left : left + columns] = tile.movedim(0, -1)
    return result
