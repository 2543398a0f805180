"""Reading an image at given places: remap, and undistort, whose places come from a lens."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _checks
from .._checks import BadArgument
from .._op import Op
from .._outputs import Output
from . import inputs
from .camera import Camera, check_parameters, maps_of, parameters_of
from .inputs import Prepared, Reader

_VARIANTS = {
    "exact": "four reads a pixel, at a place that several images share",
    "words": "uint8 RGB read and written as words, and blended by dot products",
    "texture": "the texture units read and blend, with positions to 1/256 of a pixel",
}


def remap(images: Any, map_x: Any, map_y: Any, *, variant: str | None = None) -> Tensor:
    """Pixel (y, x) is read at `(map_y[y, x], map_x[y, x])`, bilinearly. Outside the image is 0."""
    return inputs.run("remap", prepare_remap, variant, images, map_x, map_y)


def undistort(images: Any, camera: Camera, *, variant: str | None = None) -> Tensor:
    """Gives the images as a lens with no distortion would have taken them. It needs no maps."""
    return inputs.run("undistort", prepare_undistort, variant, images, camera)


def prepare_remap(reader: Reader, images: Any, map_x: Any, map_y: Any) -> Prepared:
    frames = reader.tensor(images)

    def beside_frames(name: str, given: Any) -> Tensor:
        tensor = reader.tensor(given, name)
        # OpenCV makes its maps on the host.
        return tensor if tensor is given else tensor.to(frames.device)

    return REMAP, [frames, beside_frames("map_x", map_x), beside_frames("map_y", map_y)]


def prepare_undistort(reader: Reader, images: Any, camera: Camera) -> Prepared:
    frames = reader.tensor(images)
    return UNDISTORT, [frames, parameters_of(camera, [inputs.extent_of(frames)])]


def _describe_remap(images: Tensor, map_x: Tensor, map_y: Tensor) -> Output:
    extent = inputs.extent_of(images)
    for name, places in (("map_x", map_x), ("map_y", map_y)):
        _checks.tensor(name, places)
        if not places.is_floating_point():
            wanted = "a floating-point one, as OpenCV's CV_32FC1"
            raise BadArgument(TypeError, name, f"has dtype {places.dtype}", wanted)
        if places.dim() != 2 or places.shape != map_x.shape:
            wanted = "the output's (height, width), in both maps"
            raise BadArgument(ValueError, name, f"has shape {tuple(places.shape)}", wanted)
        if places.device != images.device:
            wanted = f"the same device as `images`, {images.device}"
            raise BadArgument(RuntimeError, name, f"is on {places.device}", wanted)
    return Output((*extent.batch, *map_x.shape, extent.channels), images.dtype)


def _describe_undistort(images: Tensor, camera: Sequence[float]) -> Output:
    inputs.extent_of(images)
    check_parameters(camera)
    return Output(images.shape, images.dtype)


def _sampled(planes: Tensor, map_x: Tensor, map_y: Tensor) -> Tensor:
    def from_minus_one_to_one(places: Tensor, size: int) -> Tensor:
        nearby = places.to(planes.dtype).nan_to_num(-2).clamp(-2, size + 1)
        return (2 * nearby + 1) / size - 1

    height, width = planes.shape[-2:]
    grid = torch.stack(
        [from_minus_one_to_one(map_x, width), from_minus_one_to_one(map_y, height)], -1
    )
    return F.grid_sample(planes, grid.expand(planes.shape[0], -1, -1, -1), align_corners=False)


def _remapped(images: Tensor, map_x: Tensor, map_y: Tensor) -> Tensor:
    return inputs.from_planes(_sampled(inputs.as_planes(images), map_x, map_y), images)


def undistorted(images: Tensor, camera: Sequence[float]) -> Tensor:
    planes = inputs.as_planes(images)
    return inputs.from_planes(_sampled(planes, *maps_of(camera, planes)), images)


REMAP = Op(
    "remap(Tensor images, Tensor map_x, Tensor map_y, *, str? variant=None) -> Tensor",
    _describe_remap,
    _remapped,
    _VARIANTS,
)
UNDISTORT = Op(
    "undistort(Tensor images, float[] camera, *, str? variant=None) -> Tensor",
    _describe_undistort,
    undistorted,
    _VARIANTS,
)
