"""Colour formats."""

from typing import Any

import torch
from torch import Tensor

from .. import _checks
from .._checks import BadArgument
from .._op import Op
from .._outputs import Output
from . import inputs
from .inputs import Extent, Prepared, Reader

FORMATS = {"rgb": 3, "bgr": 3, "rgba": 4, "bgra": 4, "gray": 1}
# How much of the luma is red, and how much blue.
_MATRICES = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}


def convert(
    images: Any,
    source: str,
    target: str,
    *,
    matrix: str = "bt601",
    full_range: bool = False,
    variant: str | None = None,
) -> Tensor:
    """Converts images between "rgb", "bgr", "rgba", "bgra" and "gray", or from "nv12"."""
    return inputs.run("convert", prepare, variant, images, source, target, matrix, full_range)


def prepare(
    reader: Reader, images: Any, source: str, target: str, matrix: str, full_range: bool
) -> Prepared:
    frames, uv = reader.planes(images, source)
    return CONVERT, [frames, source, target, matrix, full_range, uv]


def check_colours(source: str, matrix: str, full_range: bool) -> None:
    inputs.one_of("source", source, [*FORMATS, "nv12"])
    inputs.one_of("matrix", matrix, _MATRICES)
    _checks.instance("full_range", full_range, bool, "True or False")


def extent_in(
    source: str, images: Tensor, uv: Tensor | None, name: str = "images", *, exact: bool = True
) -> Extent:
    if source == "nv12":
        return inputs.nv12_extent_of(images, uv, name)
    if uv is not None:
        raise BadArgument(ValueError, "source", f"is {source!r}", "'nv12', with a `uv` plane")
    extent = inputs.extent_of(images, name)
    if exact and extent.channels != FORMATS[source]:
        wanted = f"{FORMATS[source]} in the last dimension, for {source!r}"
        raise BadArgument(ValueError, name, f"has {extent.channels} channels", wanted)
    return extent


def _describe(
    images: Tensor, source: str, target: str, matrix: str, full_range: bool, uv: Tensor | None
) -> Output:
    check_colours(source, matrix, full_range)
    inputs.one_of("target", target, FORMATS)
    batch, height, width, _ = extent_in(source, images, uv)
    return Output((*batch, height, width, FORMATS[target]), images.dtype)


def split_nv12(frames: Tensor, uv: Tensor | None) -> tuple[Tensor, Tensor]:
    if uv is not None:
        return frames, uv
    height = frames.shape[-2] // 3 * 2
    return frames[..., :height, :], frames[..., height:, :]


def rgb_of_nv12(luma: Tensor, uv: Tensor, matrix: str, full_range: bool) -> Tensor:
    red, blue = _MATRICES[matrix]
    # As in OpenCV, nothing is darker than black.
    y = luma.float() if full_range else (luma.float() - 16).clamp(min=0) * (255 / 219)
    chroma = (uv.float() - 128) * (2 if full_range else 2 * 255 / 224)
    to_blue, to_red = chroma[..., ::2] * (1 - blue), chroma[..., 1::2] * (1 - red)
    to_green = -(to_red * red + to_blue * blue) / (1 - red - blue)
    tints = torch.stack([to_red, to_green, to_blue], -1)
    tints = tints.repeat_interleave(2, -2).repeat_interleave(2, -3)
    return inputs.stored_as(y[..., None] + tints, torch.uint8)


def _reference(
    images: Tensor, source: str, target: str, matrix: str, full_range: bool, uv: Tensor | None
) -> Tensor:
    if source == "nv12":
        luma, uv = split_nv12(images, uv)
        images = luma[..., None] if target == "gray" else rgb_of_nv12(luma, uv, matrix, full_range)
    if target == "gray" and images.shape[-1] == 1:
        return images.clone()
    channels = list(images.unbind(-1)) * (3 if images.shape[-1] == 1 else 1)
    if source.startswith("bgr") != target.startswith("bgr"):
        channels[0], channels[2] = channels[2], channels[0]
    if target == "gray":
        red, blue = _MATRICES[matrix]
        r, g, b = (inputs.as_floats(channel[..., None]) for channel in channels[:3])
        return inputs.stored_as(red * r + (1 - red - blue) * g + blue * b, images.dtype)
    if len(channels) < FORMATS[target]:
        channels.append(torch.full_like(channels[0], 255 if images.dtype == torch.uint8 else 1))
    return torch.stack(channels[: FORMATS[target]], -1)


CONVERT = Op(
    'convert(Tensor images, str source, str target, str matrix="bt601", bool full_range=False,'
    " Tensor? uv=None, *, str? variant=None) -> Tensor",
    _describe,
    _reference,
    {"pixels": "a pixel at a time, in any format", "words": "four uint8 pixels as whole words"},
)
