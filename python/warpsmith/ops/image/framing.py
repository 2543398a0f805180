"""Where a source image lands in the output, as in kernels/image/framing.cpp."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _checks
from .._checks import BadArgument
from .inputs import Extent

Size = int | Sequence[int]
Pair = tuple[int, int]


class Placement(NamedTuple):
    """Each is down, then across."""

    resized: Pair
    output: Pair
    start: Pair  # of the output in the resized image; below 0 where it is padded


class Transform(NamedTuple):
    """A point of the source is `point * scale + offset`, counted from the images' corners.

    Both are float32 [N, 2], with x before y as in a box. With a camera, the source is the
    undistorted image.
    """

    scale: Tensor
    offset: Tensor

    def to_source(self, boxes: Tensor, index: int | None = None) -> Tensor:
        """Points (x, y) or boxes (x1, y1, x2, y2): of image `index`, or else [N, ..., 2 or 4]."""
        if index is None and len(self.scale) == 1:
            index = 0
        fits = boxes.dim() > 0 and boxes.shape[-1] % 2 == 0
        if not fits or (index is None and (boxes.dim() < 2 or len(boxes) != len(self.scale))):
            raise ValueError(
                f"warpsmith.image.Transform: `boxes` has shape {tuple(boxes.shape)}; wanted "
                f"[{len(self.scale)}, ..., 2 or 4], or an `index` and [..., 2 or 4]"
            )
        chosen = (slice(None), *[None] * (boxes.dim() - 1)) if index is None else index
        scale, offset = (part[chosen].to(boxes.device) for part in self)
        return (boxes.unflatten(-1, (-1, 2)) * scale + offset).flatten(-2)


def sides(name: str, size: Any) -> list[int]:
    listed = list(size) if isinstance(size, list | tuple) else [size]
    for side in listed:
        _checks.instance(name, side, (numbers.Integral, torch.SymInt), "an integer, or two")
    if len(listed) not in (1, 2) or min(listed) < 1:
        came = listed[0] if len(listed) == 1 else tuple(listed)
        raise BadArgument(ValueError, name, f"is {came}", "one or two integers of 1 or more")
    return listed


def _rounded_quotient(numerator: int, denominator: int) -> int:
    """A half goes to the even number, as with round(), but this works on traced sizes too."""
    down = numerator // denominator
    return down + (2 * (numerator % denominator) + down % 2 + denominator - 1) // (2 * denominator)


def _crop_start(size: int, crop: int) -> int:
    """As torchvision's, which pads an image that is too small."""
    return -((crop - size) // 2) if crop > size else _rounded_quotient(size - crop, 2)


def _resized(height: int, width: int, size: Sequence[int], letterbox: bool) -> Pair:
    if letterbox and size[0] * width <= size[-1] * height:
        return size[0], max(_rounded_quotient(width * size[0], height), 1)
    if letterbox:
        return max(_rounded_quotient(height * size[-1], width), 1), size[-1]
    if len(size) == 2:
        return size[0], size[1]
    return (
        (size[0], size[0] * width // height)
        if height <= width
        else (size[0] * height // width, size[0])
    )


def place(
    height: int, width: int, size: Sequence[int], crop: Sequence[int] = (), letterbox: bool = False
) -> Placement:
    output = resized = _resized(height, width, size, letterbox)
    top = left = 0
    for window in (size if letterbox else (), crop):
        if window:
            top += _crop_start(output[0], window[0])
            left += _crop_start(output[1], window[-1])
            output = (window[0], window[-1])
    return Placement(resized, output, (top, left))


def output_size(
    extents: Sequence[Extent], size: Size, crop: Sequence[int] = (), letterbox: bool = False
) -> Pair:
    """The one that all the images come out at."""
    size = sides("size", size)
    if crop or letterbox:
        window = sides("crop", crop) if crop else size
        return window[0], window[-1]
    first, *others = (place(extent.height, extent.width, size).output for extent in extents)
    for index, other in enumerate(others, 1):
        if other != first:
            came = f"would come out at {other}, and the first at {first}"
            wanted = "one size for all: give (height, width), or preprocess' `crop` or `letterbox`"
            raise BadArgument(ValueError, f"images[{index}]", came, wanted)
    return first


def transform_of(
    extents: Sequence[Extent], placements: Sequence[Placement], output: Tensor
) -> Transform:
    rows = []
    for extent, (resized, _, start) in zip(extents, placements, strict=True):
        x, y = extent.width / resized[1], extent.height / resized[0]
        rows.append([x, y, start[1] * x, start[0] * y])
    is_compiling = torch.compiler.is_compiling()
    if output.is_cuda and (is_compiling or torch.cuda.is_current_stream_capturing()):
        # A graph cannot hold a copy from ordinary host memory.
        cells = [output.new_full((), value, dtype=torch.float32) for row in rows for value in row]
        table = torch.stack(cells).view(-1, 4)
    else:
        table = torch.tensor(rows, dtype=torch.float32).to(output.device, non_blocking=True)
    return Transform(*(half.expand(output.shape[0], 2).contiguous() for half in table.chunk(2, 1)))
