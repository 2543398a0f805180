"""Every step from source pixels to a model's input, in one kernel."""

import math
import numbers
import re
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _checks
from .._checks import BadArgument
from .._op import Op
from .._outputs import Output
from . import colours, framing, inputs, resizing
from ._taps import resize_into
from .camera import Camera, check_parameters, parameters_of
from .framing import Size
from .inputs import Extent, Prepared, Reader
from .warping import undistorted

Levels = float | Sequence[float] | Tensor | None


class _Steps(NamedTuple):
    """The op's arguments after the images."""

    size: Sequence[int]
    crop: Sequence[int]
    letterbox: float | None
    source: str
    mean: Sequence[float]
    std: Sequence[float]
    camera: Sequence[float]
    mode: str
    antialias: bool
    dtype: torch.dtype | None
    channels_last: bool
    matrix: str
    full_range: bool
    uv: Any

    def place(self, height: int, width: int) -> framing.Placement:
        return framing.place(height, width, self.size, self.crop, self.letterbox is not None)


def preprocess(
    images: Any,
    size: Size,
    *,
    crop: Size | None = None,
    letterbox: float | None = None,
    source: str = "rgb",
    mean: Levels = None,
    std: Levels = None,
    camera: Camera | None = None,
    mode: str = "bilinear",
    antialias: bool = True,
    dtype: torch.dtype = torch.float32,
    channels_last: bool = False,
    return_transform: bool = False,
    matrix: str = "bt601",
    full_range: bool = False,
    variant: str | None = None,
) -> Any:
    """Turns images into a model's input, `[N, 3, H, W]`, in one kernel.

    It converts to RGB, undistorts, resizes, crops the centre, divides uint8 by 255, and computes
    `(x - mean) / std`, in that order.

    Args:
        size: (height, width), or the length of the shorter side.
        crop: The size of the centre that is kept. An image that is too small is padded with 0.
        letterbox: Keep the aspect ratio, fit the image inside `size`, and pad with this level.
        source: "rgb", "bgr", "rgba", "bgra", "gray" or "nv12".
        camera: The lens whose distortion is removed.
        return_transform: Also return a `Transform`, which maps points back to the source.
        matrix: For NV12, "bt601", "bt709" or "bt2020".
        full_range: For NV12, whether the luma starts at 0 and not at 16.
    """
    transforms: list[tuple[list[Extent], _Steps]] = []

    def prepare_and_keep(reader: Reader) -> Prepared:
        op, arguments = prepare(
            reader, images, size, crop, letterbox, source, mean, std, camera, mode, antialias,
            dtype, channels_last, False, matrix, full_range,
        )  # fmt: skip
        if return_transform:
            steps = _Steps(*arguments[1:])
            transforms.append((_extents_of(arguments[0], source, steps.uv), steps))
        return op, arguments

    output = inputs.run("preprocess", prepare_and_keep, variant)
    if not return_transform:
        return output
    extents, steps = transforms[0]
    placements = [steps.place(extent.height, extent.width) for extent in extents]
    return output, framing.transform_of(extents, placements, output)


def _floats(name: str, given: Any, default: float) -> list[float]:
    if given is None:
        return [default]
    given = given.flatten().tolist() if hasattr(given, "flatten") else given
    listed = given if isinstance(given, list | tuple) else [given]
    for value in listed:
        _checks.instance(name, value, (numbers.Real, torch.SymFloat), "a number, or three")
    return [float(value) for value in listed]


def _is_pair_of_planes(images: Sequence[Any]) -> bool:
    """Two NV12 frames are told from (y, uv) by their shapes: uv has half of y's rows."""
    shapes: list[Sequence[int]] = [getattr(image, "shape", ()) for image in images]
    if len(shapes) != 2 or min(map(len, shapes)) < 2:
        return False
    luma, uv = shapes
    return len(luma) > 2 or len(uv) > 2 or (luma[0] // 2, luma[1]) == tuple(uv)


def _read(reader: Reader, images: Any, source: str) -> tuple[Any, Any]:
    if not isinstance(images, list | tuple):
        return reader.planes(images, source)
    if source == "nv12":
        images = [
            each if isinstance(each, list | tuple) else reader.tensor(each) for each in images
        ]
        if _is_pair_of_planes(images):
            return reader.planes(images, source)
    planes = [reader.planes(image, source) for image in images]
    if all(uv is None for _, uv in planes):
        return [frame for frame, _ in planes], []
    for index, (frame, uv) in enumerate(planes):
        inputs.nv12_extent_of(frame, uv, f"images[{index}]")
    split = [colours.split_nv12(frame, uv) for frame, uv in planes]
    return [luma for luma, _ in split], [uv for _, uv in split]


def prepare(
    reader: Reader,
    images: Any,
    size: Size,
    crop: Size | None,
    letterbox: float | None,
    source: str,
    mean: Levels,
    std: Levels,
    camera: Camera | None,
    mode: str,
    antialias: bool,
    dtype: torch.dtype,
    channels_last: bool,
    return_transform: bool,
    matrix: str,
    full_range: bool,
) -> Prepared:
    colours.check_colours(source, matrix, full_range)
    if isinstance(letterbox, bool) or not isinstance(letterbox, numbers.Real | None):
        wanted = "the level to pad with, such as 114, or None"
        raise BadArgument(TypeError, "letterbox", f"is {letterbox!r}", wanted)
    frames, uv = _read(reader, images, source)
    steps = _Steps(
        framing.sides("size", size),
        [] if crop is None else framing.sides("crop", crop),
        None if letterbox is None else float(letterbox),
        source,
        _floats("mean", mean, 0.0),
        _floats("std", std, 1.0),
        [] if camera is None else parameters_of(camera, _extents_of(frames, source, uv)),
        mode,
        antialias,
        dtype,
        channels_last,
        matrix,
        full_range,
        uv,
    )
    return _PREPROCESS_LIST if isinstance(frames, list) else PREPROCESS, [frames, *steps]


def _extents_of(images: Any, source: str, uv: Any) -> list[Extent]:
    # "rgb" and "bgr" give only the colours' order. Grey, or a fourth channel, is plain to see.
    exact = source not in ("rgb", "bgr")
    if not isinstance(images, list | tuple):
        return [colours.extent_in(source, images, uv, exact=exact)]
    if len(uv) not in (0, len(images)):
        raise BadArgument(ValueError, "uv", f"has {len(uv)} planes", "one for each image")
    return inputs.extents_of_list(
        images,
        lambda i, name: colours.extent_in(
            source, images[i], uv[i] if uv else None, name, exact=exact
        ),
    )


def _check_numbers(steps: _Steps) -> None:
    for name, values in (("mean", steps.mean), ("std", steps.std)):
        fits = len(values) in (1, 3) and all(map(math.isfinite, values))
        if not fits or (name == "std" and 0 in values):
            wanted = "one or three finite numbers" + ", and no 0" * (name == "std")
            raise BadArgument(ValueError, name, f"is {list(values)}", wanted)
    if not math.isfinite(steps.letterbox or 0):
        raise BadArgument(ValueError, "letterbox", f"is {steps.letterbox}", "a finite level")
    if steps.camera:
        check_parameters(steps.camera)


def _describe(images: Any, *options: Any) -> Output:
    steps = _Steps(*options)
    colours.check_colours(steps.source, steps.matrix, steps.full_range)
    resizing.check_filter(steps.mode, steps.antialias)
    _check_numbers(steps)
    _checks.instance("channels_last", steps.channels_last, bool, "True or False")
    dtype = steps.dtype or torch.float32
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise BadArgument(TypeError, "dtype", f"is {steps.dtype}", "a floating-point torch.dtype")
    extents = _extents_of(images, steps.source, steps.uv)
    size = framing.output_size(extents, steps.size, steps.crop, steps.letterbox is not None)
    count = extents[0].batch[0] if extents[0].batch else len(extents)
    return Output((count, 3, *size), dtype, (0, 2, 3, 1) if steps.channels_last else None)


def _framed(images: Tensor, uv: Tensor | None, steps: _Steps, may_tile: bool) -> Tensor:
    """[N, 3, H, W] in RGB, not yet normalised."""
    if steps.source == "nv12":
        images = colours.rgb_of_nv12(
            *colours.split_nv12(images, uv), steps.matrix, steps.full_range
        )
    images = undistorted(images[..., :3], steps.camera) if steps.camera else images[..., :3]
    of_bytes = images.dtype == torch.uint8
    size, output, (top, left) = steps.place(*images.shape[-3:-1])
    if may_tile and resizing.needs_tiles(images, size, output, steps.mode):
        # Only the part that the crop keeps.
        corner, images = (max(top, 0), max(left, 0)), images if images.dim() == 4 else images[None]
        kept = min(top + output[0], size[0]) - corner[0], min(left + output[1], size[1]) - corner[1]
        wide = torch.promote_types(images.dtype, torch.float32)
        part = images.new_empty(len(images), *kept, images.shape[3], dtype=wide)
        planes = resize_into(part, images, size, corner, steps.mode, steps.antialias).movedim(-1, 1)
        size, top, left = kept, top - corner[0], left - corner[1]
    else:
        planes = inputs.as_planes(images)
        planes = resizing.resized(planes, size, steps.mode, steps.antialias, of_bytes)
        planes = inputs.rounded(planes) if of_bytes else planes
    if steps.crop or steps.letterbox is not None:
        margins = (-left, output[1] + left - size[1], -top, output[0] + top - size[0])
        planes = F.pad(planes, margins, value=steps.letterbox or 0)
    planes = planes.flip(1) if steps.source.startswith("bgr") else planes
    return planes.expand(-1, 3, -1, -1)


def _reference(images: Any, *options: Any, may_tile: bool = False) -> Tensor:
    steps = _Steps(*options)
    if isinstance(images, list | tuple):
        pairs = zip(images, steps.uv or [None] * len(images), strict=True)
        planes, dtype = (
            torch.cat([_framed(image, uv, steps, may_tile) for image, uv in pairs]),
            images[0].dtype,
        )
    else:
        planes, dtype = _framed(images, steps.uv, steps, may_tile), images.dtype
    planes = planes / 255 if dtype == torch.uint8 else planes
    # Channel by channel, since a tensor of the means would have to be uploaded.
    channels = [
        (planes[:, c] - steps.mean[c % len(steps.mean)]) / steps.std[c % len(steps.std)]
        for c in range(3)
    ]
    return torch.stack(channels, 1).to(steps.dtype or torch.float32)


_OPTIONS = (
    'int[1] size, int[] crop=[], float? letterbox=None, str source="rgb", float[] mean=[0.0],'
    ' float[] std=[1.0], float[] camera=[], str mode="bilinear", bool antialias=True,'
    ' ScalarType? dtype=None, bool channels_last=False, str matrix="bt601", bool full_range=False'
)
_VARIANTS = {
    **resizing.VARIANTS,
    "composed": "the lens and the filter as one set of weights, which a batch of uint8 shares",
}
_END = "*, str? variant=None) -> Tensor"
PREPROCESS = Op(
    f"preprocess(Tensor images, {_OPTIONS}, Tensor? uv=None, {_END}",
    _describe,
    _reference,
    _VARIANTS,
    low_memory=partial(_reference, may_tile=True),
)
_PREPROCESS_LIST = Op(
    f"_preprocess_list(Tensor[] images, {re.sub('=[^,]*', '', _OPTIONS)}, Tensor[] uv, {_END}",
    _describe,
    _reference,
    _VARIANTS,
    "preprocess",
    partial(_reference, may_tile=True),
)
