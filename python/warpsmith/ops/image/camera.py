"""A calibrated lens, and the reference's form of kernels/image/lens.h."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .. import _checks
from .._checks import BadArgument
from .framing import sides
from .inputs import Extent, one_of

_COEFFICIENTS = {"pinhole": (0, 4, 5, 8, 12, 14), "fisheye": (0, 4)}
_PARAMETERS = 22


def _numbers(name: str, values: Any) -> Tensor:
    try:
        plain = values.tolist() if hasattr(values, "tolist") else values
        tensor = torch.tensor(plain, dtype=torch.float64, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise BadArgument(TypeError, name, f"is {values!r}", "an array of numbers") from None
    if not tensor.isfinite().all():
        raise BadArgument(ValueError, name, f"is {tensor.tolist()}", "finite numbers")
    return tensor


@dataclass(frozen=True)
class Camera:
    """A calibration in OpenCV's terms. The undistorted image has the same `matrix`.

    Args:
        matrix: `[[fx, skew, cx], [0, fy, cy], [0, 0, 1]]`.
        distortion: `(k1, k2, p1, p2[, k3[, k4, k5, k6[, s1, s2, s3, s4[, tx, ty]]]])` for the model
            "pinhole", or `(k1, k2, k3, k4)` for "fisheye".
        size: The (height, width) that it was calibrated at. Images of other sizes are then taken to
            be the same view, scaled.
    """

    matrix: Any
    distortion: Any
    model: str = "pinhole"
    size: Sequence[int] | None = None
    # As the ops take it: fx, skew, cx, fy, cy, height, width, is_fisheye, and 14 coefficients.
    parameters: tuple[float, ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        try:
            checked = self._checked()
        except BadArgument as bad:
            raise bad.kind(f"warpsmith.image.Camera: {bad}") from None
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def _checked(self) -> dict[str, Any]:
        one_of("model", self.model, _COEFFICIENTS)
        matrix = _numbers("matrix", self.matrix)
        rows = matrix.tolist()
        if matrix.shape != (3, 3) or rows[2] != [0, 0, 1] or rows[1][0] or matrix.diag().min() <= 0:
            wanted = "[[fx, skew, cx], [0, fy, cy], [0, 0, 1]], with fx and fy above 0"
            raise BadArgument(ValueError, "matrix", f"is {rows}", wanted)
        given = () if self.distortion is None else self.distortion
        distortion = tuple(_numbers("distortion", given).flatten().tolist())
        if len(distortion) not in _COEFFICIENTS[self.model]:
            wanted = f"{' or '.join(map(str, _COEFFICIENTS[self.model][1:]))}, for a {self.model}"
            raise BadArgument(ValueError, "distortion", f"has {len(distortion)} numbers", wanted)
        size = None if self.size is None else tuple(map(int, sides("size", self.size)))
        if size is not None and len(size) != 2:
            raise BadArgument(ValueError, "size", f"is {self.size}", "(height, width)")
        listed = [*rows[0], *rows[1][1:], *(size or (0, 0)), self.model == "fisheye", *distortion]
        return {
            "matrix": tuple(map(tuple, rows)),
            "distortion": distortion,
            "size": size,
            "parameters": (*map(float, listed), *[0.0] * (_PARAMETERS - len(listed))),
        }


def parameters_of(camera: Camera, extents: Sequence[Extent]) -> tuple[float, ...]:
    _checks.instance("camera", camera, Camera, "a warpsmith.image.Camera")
    for extent in extents if camera.size is not None else ():
        assert camera.size is not None
        if (camera.size[0] - camera.size[1]) * (extent.height - extent.width) < 0:
            came = f"was calibrated at {camera.size}, and an image is {extent.height, extent.width}"
            wanted = "both upright or both wide. A size is (height, width), unlike OpenCV's"
            raise BadArgument(ValueError, "camera", came, wanted)
    return camera.parameters


def check_parameters(parameters: Sequence[float]) -> None:
    if len(parameters) != _PARAMETERS:
        came = f"has {len(parameters)} numbers"
        raise BadArgument(ValueError, "camera", came, "a Camera's `parameters`")


def _through_pinhole(x: Tensor, y: Tensor, coefficients: Sequence[float]) -> tuple[Tensor, Tensor]:
    k1, k2, p1, p2, k3, k4, k5, k6, s1, s2, s3, s4, about_x, about_y = coefficients
    r2 = x * x + y * y
    radial = (1 + r2 * (k1 + r2 * (k2 + r2 * k3))) / (1 + r2 * (k4 + r2 * (k5 + r2 * k6)))
    x, y = (
        x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x) + r2 * (s1 + r2 * s2),
        y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y * y) + r2 * (s3 + r2 * s4),
    )
    cos_x, sin_x = math.cos(about_x), math.sin(about_x)
    cos_y, sin_y = math.cos(about_y), math.sin(about_y)
    depth = sin_y * x - cos_y * sin_x * y + cos_y * cos_x
    return cos_x * x / depth, (cos_y * y - sin_x * sin_y * x) / depth


def _through_fisheye(x: Tensor, y: Tensor, coefficients: Sequence[float]) -> tuple[Tensor, Tensor]:
    k1, k2, k3, k4 = coefficients[:4]
    radius = torch.hypot(x, y).clamp(min=1e-8)
    angle = radius.atan()
    a2 = angle * angle
    factor = angle * (1 + a2 * (k1 + a2 * (k2 + a2 * (k3 + a2 * k4)))) / radius
    return x * factor, y * factor


def maps_of(parameters: Sequence[float], planes: Tensor) -> tuple[Tensor, Tensor]:
    """Where each pixel of the undistorted `planes` lies in the distorted ones: x, then y."""
    fx, skew, cx, fy, cy, calibrated_height, calibrated_width, is_fisheye = parameters[:8]
    height, width = planes.shape[-2:]
    zoom_x, zoom_y = (
        (calibrated_width / width, calibrated_height / height) if calibrated_width else (1, 1)
    )

    def centres(count: int, zoom: float) -> Tensor:
        return (torch.arange(count, dtype=planes.dtype, device=planes.device) + 0.5) * zoom - 0.5

    y = (centres(height, zoom_y)[:, None] - cy) / fy
    x = (centres(width, zoom_x) - cx - skew * y) / fx
    x, y = (_through_fisheye if is_fisheye else _through_pinhole)(x, y, parameters[8:])
    return (fx * x + skew * y + cx + 0.5) / zoom_x - 0.5, (fy * y + cy + 0.5) / zoom_y - 0.5
