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


def _boxed(planes: Tensor, dim: int, count: int) -> Tensor:
    """The mean of the pixels whose centres lie in each box, in Pillow's arithmetic."""
    size = planes.shape[dim]
    stretch = max(size / count, 1.0)
    centres = (torch.arange(count, dtype=torch.float64, device="cpu")[:, None] + 0.5) * (
        size / count
    )
    pixels = (centres - stretch / 2 + 0.5).long() + torch.arange(
        math.ceil(stretch) + 1, device="cpu"
    )
    distances = (pixels - centres + 0.5) * (1 / stretch)
    inside = (distances > -0.5) & (distances <= 0.5) & (pixels < size)
    inside &= pixels < (centres + stretch / 2 + 0.5).long()
    inside = inside.to(planes.device)
    taps = planes.movedim(dim, -1)[..., pixels.clamp(max=size - 1).to(planes.device)]
    return (taps.where(inside, 0).sum(-1) / inside.sum(-1)).movedim(-1, dim)


def resized(planes: Tensor, size: Pair, mode: str, antialias: bool, of_bytes: bool) -> Tensor:
    if mode in ("nearest", "area"):
        along = _nearest if mode == "nearest" else _boxed
        return along(along(planes, -2, size[0]), -1, size[1])
    # Pillow keeps bytes between its passes, which cuts off a cubic's overshoot.
    clamps = of_bytes and mode == "bicubic"
    if not antialias or not (clamps or size[1] == 1):
        return F.interpolate(planes, size, mode=mode, antialias=antialias)
    planes = F.interpolate(planes, (planes.shape[-2], size[1]), mode=mode, antialias=True)
    planes = inputs.rounded(planes) if clamps else planes
    if size[1] == 1:
        # PyTorch's CPU kernel filters a single column wrongly, and a single row rightly.
        return F.interpolate(planes.mT, (1, size[0]), mode=mode, antialias=True).mT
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
