"""Resizing, as Pillow does it with antialiasing and as OpenCV does without."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _checks
from .._checks import BadArgument
from .._op import Op
from .._outputs import Output
from . import framing, inputs
from .framing import Pair, Size
from .inputs import Prepared, Reader

VARIANTS = {
    "direct": "a thread reads every tap of its own pixel",
    "columns": "one axis at a time, so that each source pixel is read once",
    "banded": "uint8 on the tensor cores, as products with banded matrices",
}
_RADII = {"area": 0.5, "bilinear": 1, "bicubic": 2}
_STEEPEST = 24


def resize(
    images: Any,
    size: Size,
    mode: str = "bilinear",
    antialias: bool = True,
    *,
    variant: str | None = None,
) -> Tensor:
    """By "nearest", "bilinear", "bicubic" or "area". A list of mixed sizes gives one batch."""
    return inputs.run("resize", prepare, variant, images, size, mode, antialias)


def prepare(reader: Reader, images: Any, size: Size, mode: str, antialias: bool) -> Prepared:
    options = [framing.sides("size", size), mode, antialias]
    if isinstance(images, list | tuple):
        return _RESIZE_LIST, [[reader.tensor(image) for image in images], *options]
    return RESIZE, [reader.tensor(images), *options]


def check_filter(mode: str, antialias: bool) -> None:
    inputs.one_of("mode", mode, ("nearest", "bilinear", "bicubic", "area"))
    _checks.instance("antialias", antialias, bool, "True or False")


def _describe(images: Tensor | Sequence[Tensor], size: Size, mode: str, antialias: bool) -> Output:
    check_filter(mode, antialias)
    if isinstance(images, Tensor):
        extent = inputs.extent_of(images)
        return Output(
            (*extent.batch, *framing.output_size([extent], size), extent.channels), images.dtype
        )
    extents = inputs.extents_of_list(images, lambda i, name: inputs.extent_of(images[i], name))
    channels = extents[0].channels
    for index, extent in enumerate(extents):
        if extent.channels != channels:
            came = f"has {extent.channels} channels"
            raise BadArgument(ValueError, f"images[{index}]", came, f"the first's {channels}")
    return Output((len(images), *framing.output_size(extents, size), channels), images[0].dtype)


def _nearest(planes: Tensor, dim: int, count: int) -> Tensor:
    # Pillow's running sum, whose rounding errors decide a tie. The CPU adds in the same order.
    steps = torch.full((count,), planes.shape[dim] / count, dtype=torch.float64, device="cpu")
    centres = torch.cat([steps[:1] / 2, steps[1:]]).cumsum(0)
    return planes.index_select(dim, centres.long().to(planes.device))


def _weights(distances: Tensor, mode: str) -> Tensor:
    if mode == "area":
        return ((distances > -0.5) & (distances <= 0.5)).double()
    x = distances.abs()
    if mode == "bilinear":
        return (1 - x).clamp(min=0)
    return torch.where(
        x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (x - 1) * (2 - x).clamp(min=0) ** 2
    )


def _filtered(planes: Tensor, dim: int, count: int, mode: str) -> Tensor:
    """One antialiased pass, in Pillow's arithmetic."""
    size = planes.shape[dim]
    stretch = max(size / count, 1.0)
    radius = _RADII[mode] * stretch
    outputs, offsets = (torch.arange(n, device="cpu") for n in (count, math.ceil(2 * radius) + 1))
    centres = (outputs[:, None].double() + 0.5) * (size / count)
    pixels = (centres - radius + 0.5).long().clamp(min=0) + offsets
    inside = pixels < (centres + radius + 0.5).long().clamp(max=size)
    weights = _weights((pixels - centres + 0.5) * (1 / stretch), mode) * inside
    weights = (weights / weights.sum(-1, keepdim=True)).to(planes)
    taps = planes.movedim(dim, -1)[..., pixels.clamp(max=size - 1).to(planes.device)]
    return (taps * weights).where(weights != 0, 0).sum(-1).movedim(-1, dim)


def resized(planes: Tensor, size: Pair, mode: str, antialias: bool, of_bytes: bool) -> Tensor:
    if mode == "nearest":
        return _nearest(_nearest(planes, -2, size[0]), -1, size[1])
    if not antialias and mode != "area":
        return F.interpolate(planes, size, mode=mode)
    # Pillow keeps bytes between its passes, which cuts off a cubic's overshoot.
    between = inputs.rounded if of_bytes and mode == "bicubic" else None
    height, width = planes.shape[-2:]
    # PyTorch's own filter is wrong for one column on the CPU. On a GPU it fails at large ratios
    # and on an empty batch.
    is_steep = height > _STEEPEST * size[0] or width > _STEEPEST * size[1]
    if mode == "area" or size[1] == 1 or is_steep or planes.shape[0] == 0:
        planes = _filtered(planes, -1, size[1], mode)
        return _filtered(between(planes) if between else planes, -2, size[0], mode)
    if between:
        planes = between(F.interpolate(planes, (height, size[1]), mode=mode, antialias=True))
    return F.interpolate(planes, size, mode=mode, antialias=True)


def _reference(images: Any, size: Sequence[int], mode: str, antialias: bool) -> Tensor:
    if isinstance(images, list | tuple):
        return torch.stack([_reference(image, size, mode, antialias) for image in images])
    wanted = framing.place(*images.shape[-3:-1], size).output  # type: ignore[call-arg, arg-type]
    planes = resized(inputs.as_planes(images), wanted, mode, antialias, images.dtype == torch.uint8)
    return inputs.from_planes(planes, images)


_OPTIONS = 'int[1] size, str mode="bilinear", bool antialias=True, *, str? variant=None) -> Tensor'
RESIZE = Op(f"resize(Tensor images, {_OPTIONS}", _describe, _reference, VARIANTS)
_RESIZE_LIST = Op(
    f"_resize_list(Tensor[] images, {_OPTIONS}", _describe, _reference, VARIANTS, "resize"
)
