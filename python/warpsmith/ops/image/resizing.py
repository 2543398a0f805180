"""Resizing, as Pillow does it with antialiasing and as OpenCV does without."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _checks
from .._checks import BadArgument
from .._op import Op
from .._outputs import Output
from . import framing, inputs
from ._taps import nearest_pixels, resize_into, taps_of
from .framing import Pair, Size
from .inputs import Prepared, Reader

VARIANTS = {
    "direct": "a thread reads every tap of its own pixel",
    "columns": "one axis at a time, so that each source pixel is read once",
    "banded": "uint8 on the tensor cores, as products with banded matrices",
}
_MOST_AT_ONCE = 2**22
_STEEPEST = 24


def resize(
    images: Any,
    size: Size,
    mode: str = "bilinear",
    antialias: bool = True,
    *,
    variant: str | None = None,
) -> Tensor:
    """Resizes by "nearest", "bilinear", "bicubic" or "area". Mixed sizes give one batch."""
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
    return planes.index_select(dim, nearest_pixels(planes.shape[dim], count).to(planes.device))


def _filtered(planes: Tensor, dim: int, count: int, mode: str) -> Tensor:
    return taps_of(planes.shape[dim], count, mode, True).apply(planes, dim)


def needs_tiles(images: Tensor, size: Pair, output: Pair, mode: str) -> bool:
    """Whether `resized` would hold far more than the images and the `output` that is kept."""
    height, width = images.shape[-3:-1]
    pixels = max(size[0], height) * size[1]
    gathers = mode == "area" or size[1] == 1 or _is_steep(height, width, size)
    held = max(pixels, height * width) if gathers else pixels
    is_large = held * images.numel() // max(height * width, 1) > _MOST_AT_ONCE
    grows = pixels > 4 * min(height * width, output[0] * output[1]) and pixels > height * width
    return is_large and (gathers or grows) and not images.requires_grad


def _is_steep(height: int, width: int, size: Pair) -> bool:
    return height > _STEEPEST * size[0] or width > _STEEPEST * size[1]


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
    if mode == "area" or size[1] == 1 or _is_steep(height, width, size) or planes.shape[0] == 0:
        planes = _filtered(planes, -1, size[1], mode)
        return _filtered(between(planes) if between else planes, -2, size[0], mode)
    if between:
        planes = between(F.interpolate(planes, (height, size[1]), mode=mode, antialias=True))
    return F.interpolate(planes, size, mode=mode, antialias=True)


def _reference(
    images: Any, size: Sequence[int], mode: str, antialias: bool, may_tile: bool = False
) -> Tensor:
    if isinstance(images, list | tuple):
        return torch.stack([_reference(x, size, mode, antialias, may_tile) for x in images])
    wanted = framing.place(*images.shape[-3:-1], size).output  # type: ignore[call-arg, arg-type]
    if may_tile and needs_tiles(images, wanted, wanted, mode):
        result = images.new_empty(*images.shape[:-3], *wanted, images.shape[-1])
        batches = (x if x.dim() == 4 else x[None] for x in (result, images))
        resize_into(next(batches), next(batches), wanted, (0, 0), mode, antialias)
        return result
    planes = resized(inputs.as_planes(images), wanted, mode, antialias, images.dtype == torch.uint8)
    return inputs.from_planes(planes, images)


_low_memory = partial(_reference, may_tile=True)
_OPTIONS = 'int[1] size, str mode="bilinear", bool antialias=True, *, str? variant=None) -> Tensor'
RESIZE = Op(
    f"resize(Tensor images, {_OPTIONS}", _describe, _reference, VARIANTS, low_memory=_low_memory
)
_RESIZE_LIST = Op(
    f"_resize_list(Tensor[] images, {_OPTIONS}",
    _describe,
    _reference,
    VARIANTS,
    "resize",
    _low_memory,
)
