"""From what users call an image to tensors, and the checks that every image op makes."""

import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _arrays
from .. import _checks
from .._checks import BadArgument
from .._op import Op

CHANNELS = (1, 3, 4)
# An op, and all its arguments but `variant`.
Prepared = tuple[Op, list[Any]]


def _from_pillow(name: str, image: Any) -> Tensor:
    if image.mode.startswith("I"):
        wanted = "8-bit or floating-point pixels, since the range of others is unknown"
        raise BadArgument(ValueError, name, f"is a Pillow image of mode {image.mode}", wanted)
    if image.mode not in ("L", "RGB", "RGBA", "F"):
        has_alpha = image.has_transparency_data
        image = image.convert("L" if image.mode == "1" else "RGBA" if has_alpha else "RGB")
    shape = (image.height, image.width, len(image.getbands()))
    dtype = torch.float32 if image.mode == "F" else torch.uint8
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(bytearray(image.tobytes()), dtype=dtype).view(shape)


class Reader:
    """Makes tensors of one call's arrays, and remembers those that another library owns."""

    def __init__(self) -> None:
        self.borrowed: list[tuple[object, Tensor]] = []

    def tensor(self, value: object, name: str = "images") -> Tensor:
        if isinstance(value, Tensor | torch.fx.Proxy):
            return value  # type: ignore[return-value]
        if "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image):
            return _from_pillow(name, value)
        if (tensor := _arrays.as_tensor(value)) is None:
            wanted = "a tensor, an array of numbers or a Pillow image"
            raise BadArgument(TypeError, name, f"is of type {type(value).__name__}", wanted)
        if tensor.is_cuda:
            self.borrowed.append((value, tensor))
        return tensor

    def planes(self, value: Any, source: str) -> tuple[Tensor, Tensor | None]:
        """The images, and their chroma if it is given apart."""
        if source != "nv12" or not isinstance(value, list | tuple) or len(value) != 2:
            return self.tensor(value), None
        luma, uv = self.tensor(value[0]), self.tensor(value[1])
        # Decoders give these planes a last dimension of 1 and of 2.
        luma = luma.squeeze(-1) if luma.dim() > 2 else luma
        has_pairs = uv.dim() == luma.dim() + 1 and uv.dim() > 1 and uv.shape[-1] == 2
        return luma, uv.flatten(-2) if has_pairs else uv


def run(name: str, prepare: Callable[..., Prepared], variant: str | None, *given: Any) -> Tensor:
    reader = Reader()
    try:
        op, arguments = prepare(reader, *given)
    except BadArgument as bad:
        raise bad.kind(f"warpsmith.{name}: {bad}") from None
    result = op.call(*arguments, variant)
    if reader.borrowed:
        _arrays.release(reader.borrowed)
    return result


class Extent(NamedTuple):
    batch: Sequence[int]  # [N], or nothing
    height: int
    width: int
    channels: int


def one_of(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise BadArgument(ValueError, name, f"is {value!r}", f"one of {', '.join(choices)}")


def _bad_shape(name: str, images: Tensor, wanted: str) -> BadArgument:
    return BadArgument(ValueError, name, f"has shape {tuple(images.shape)}", wanted)


def extent_of(images: Tensor, name: str = "images") -> Extent:
    _checks.tensor(name, images)
    if images.dtype != torch.uint8 and not images.is_floating_point():
        raise BadArgument(TypeError, name, f"has dtype {images.dtype}", "uint8, float16 or float32")
    if images.dim() not in (3, 4) or images.shape[-1] not in CHANNELS:
        wanted = "[N, H, W, C] or [H, W, C] with 1, 3 or 4 channels"
        if images.dim() == 2:
            wanted += ". A grey image needs `[..., None]`, and NV12 needs source='nv12'"
        elif images.dim() in (3, 4) and images.shape[-3] in CHANNELS:
            wanted += ". This looks channels-first: pass `images.movedim(-3, -1)`, which is no copy"
        raise _bad_shape(name, images, wanted)
    *batch, height, width, channels = images.shape
    if height == 0 or width == 0:
        raise _bad_shape(name, images, "images of one pixel or more")
    return Extent(batch, height, width, channels)


def nv12_extent_of(frames: Tensor, uv: Tensor | None, name: str = "images") -> Extent:
    for plane in (frames, frames if uv is None else uv):
        _checks.tensor(name, plane)
        if plane.dtype != torch.uint8:
            raise BadArgument(TypeError, name, f"has dtype {plane.dtype}", "uint8, for NV12")
    if frames.dim() not in (2, 3):
        raise _bad_shape(name, frames, "NV12: [N, H * 3 / 2, W], [H * 3 / 2, W] or a pair (y, uv)")
    *batch, rows, width = frames.shape
    if rows % (3 if uv is None else 2) or width % 2 or rows == 0 or width == 0:
        wanted = "an even height and width, since four NV12 pixels share their colour"
        raise _bad_shape(name, frames, wanted + ", in H * 3 / 2 rows" * (uv is None))
    if uv is not None and tuple(uv.shape) != (shape := (*batch, rows // 2, width)):
        raise _bad_shape("uv", uv, f"{shape}, or that in pairs, beside y of {tuple(frames.shape)}")
    if uv is not None and uv.device != frames.device:
        raise BadArgument(RuntimeError, "uv", f"is on {uv.device}", f"y's device, {frames.device}")
    return Extent(batch, rows // 3 * 2 if uv is None else rows, width, 3)


def extents_of_list(images: Sequence[Tensor], extent: Callable[[int, str], Extent]) -> list[Extent]:
    """`extent` takes an image's index and its name."""
    if not images:
        raise BadArgument(ValueError, "images", "is empty", "one image or more")
    extents = [extent(index, f"images[{index}]") for index in range(len(images))]
    for index, image in enumerate(images):
        if extents[index].batch:
            raise _bad_shape(f"images[{index}]", image, "a single image, in a list")
        if (image.dtype, image.device) != (images[0].dtype, images[0].device):
            came, wanted = (f"{each.dtype} on {each.device}" for each in (image, images[0]))
            raise BadArgument(
                RuntimeError, f"images[{index}]", f"is {came}", f"the first's {wanted}"
            )
    return extents


def as_floats(images: Tensor) -> Tensor:
    return images.to(torch.promote_types(images.dtype, torch.float32))


def rounded(levels: Tensor) -> Tensor:
    return (levels + 0.5).floor().clamp(0, 255)


def stored_as(values: Tensor, dtype: torch.dtype) -> Tensor:
    return (rounded(values) if dtype == torch.uint8 else values).to(dtype)


def as_planes(images: Tensor) -> Tensor:
    """[N, C, H, W], as PyTorch's own ops want them."""
    return as_floats(images if images.dim() == 4 else images[None]).movedim(-1, 1)


def from_planes(planes: Tensor, model: Tensor) -> Tensor:
    return stored_as(planes if model.dim() == 4 else planes[0], model.dtype).movedim(-3, -1)
