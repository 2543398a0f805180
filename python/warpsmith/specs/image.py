"""The image ops' samples, error bounds and benchmark cases."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..ops._checks import EPS32
from ..ops.image import colours, preprocessing, resizing, warping
from ..ops.image.camera import Camera
from ..ops.image.inputs import Prepared, Reader
from .spec import Case, Evidence, Family, Sample, Shape, SizeOption, Spec


@dataclass(frozen=True)
class ImageSpec(Spec):
    """For a function that prepares the op's arguments. Several images are passed as a list."""

    prepare: Callable[..., Prepared] = resizing.prepare

    def arguments(self, *args: Any, **kwargs: Any) -> list[Any]:
        *given, variant = super().arguments(*args, **kwargs)
        return [*self.prepare(Reader(), *given)[1], variant]

    def keywords(self, sample: Sample, tensors: Sequence[Any]) -> dict[str, Any]:
        if self.name == "remap":
            return super().keywords(sample, tensors)
        return {"images": tensors[0] if len(tensors) == 1 else list(tensors), **sample.options}

    def reference(self, sample: Sample, *, as_peer: bool = False) -> Callable[..., Tensor]:
        stand_ins = [
            torch.empty(shape, dtype=torch.uint8, device="meta") for shape in sample.shapes
        ]
        options = self.arguments(**self.keywords(sample, stand_ins))[1:-1]
        reference = self.op.reference
        if self.name == "remap":
            return reference
        return lambda *images: reference(images[0] if len(images) == 1 else images, *options)

    def suited(self, tensors: list[Tensor]) -> list[Tensor]:
        if self.name != "remap":
            return tensors
        # A slight turn and zoom, which leaves a corner outside.
        images, model, _ = tensors
        y, x = (torch.linspace(-1, 1, size, device=model.device) for size in model.shape)
        across = (1 + 0.99 * x + 0.07 * y[:, None]) * images.shape[-2] / 2
        return [images, across, (1 + 0.99 * y[:, None] - 0.07 * x) * images.shape[-3] / 2]

    def dtypes_of(self, sample: Sample) -> Sequence[torch.dtype]:
        return [torch.uint8] if sample.options.get("source") == "nv12" else self.dtypes


def _atol(call: Evidence, *, samples: bool, normalises: bool) -> float:
    options = call.options
    images = call.inputs[:1] if samples else call.inputs
    if images[0].dtype == torch.uint8:
        # Each rounding to whole levels may fall on the other side, and a cubic enlarges that.
        error = 1.0 + (options.get("mode") == "bicubic") + (normalises and "camera" in options)
        error = (error + 1e-3) / 255 if normalises else error
    else:
        # A float32 position is good to a few ulps of the image's side.
        largest = max(float(image.abs().max()) if image.numel() else 0 for image in images)
        side = max(max(image.shape[-3:-1]) for image in images)
        error = EPS32 * largest * (16 * side if samples or "camera" in options else 16)
    return error / min(options.get("std", [1]))


def _texture_atol(call: Evidence) -> float:
    """A weight is off by up to 1/256 on each axis, between pixels that may be far apart."""
    images = call.inputs[0]
    return (
        2 * float(images.max().clamp(min=0) - images.min().clamp(max=0)) / 256
        if images.numel()
        else 0
    )


def _camera(height: int, width: int, model: str = "pinhole") -> Camera:
    """A wide-angle lens."""
    focal = 0.73 * width
    matrix = [[focal, 0, 0.49 * width], [0, focal, 0.52 * height], [0, 0, 1]]
    distortion = (-0.28, 0.09, 0.001, -0.0005, -0.01) if model == "pinhole" else (-0.03, 0.01, 0, 0)
    return Camera(matrix, distortion, model, (height, width))


class _Frames(Sample):
    def shrunk(self, elements: int, *, is_product: bool) -> tuple[Shape, ...]:
        first = self.shapes[0]
        if len(first) == 4 or self.options.get("source") == "nv12":
            return (self._rows_within(elements), *first[1:]), *self.shapes[1:]
        return self.shapes[:4]

    def __repr__(self) -> str:
        options = {k: v for k, v in self.options.items() if k not in ("mean", "std", "camera")}
        options |= {"camera": self.options["camera"].model} if "camera" in self.options else {}
        words = [
            f"{key}={'x'.join(map(str, value)) if isinstance(value, tuple) else value}"
            for key, value in options.items()
        ]
        shapes = self._sizes() if len(self.shapes) < 4 else f"{len(self.shapes)} of mixed sizes"
        return " ".join([shapes, *words]).replace("torch.", "")


_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_DTYPES = (torch.uint8, torch.float16, torch.float32)


def _spec(module: Any, name: str, prepare: Any, samples: Sequence[Sample], flops: int) -> Spec:
    warps = module is warping
    return ImageSpec(
        getattr(module, name.upper()),
        getattr(module, name),
        samples,
        flops,
        partial(_atol, samples=warps, normalises=module is preprocessing),
        differentiable=False,
        dtypes=_DTYPES,
        input_scale=1.0,
        variant_atols={"texture": _texture_atol} if warps else {},
        prepare=prepare,
    )


_SPECS = [
    _spec(
        resizing,
        "resize",
        resizing.prepare,
        [
            _Frames((2, 45, 70, 3), size=(13, 20)),
            _Frames((37, 29, 1), size=16, mode="bicubic"),
            _Frames((2, 40, 50, 4), size=(9, 77), mode="area"),
            _Frames((1, 9, 11, 3), size=(40, 35), mode="bicubic"),
            _Frames((2, 30, 60, 3), size=(7, 7), mode="nearest"),
            _Frames((33, 20, 3), size=(50, 9), antialias=False),
            _Frames((33, 20, 4), size=(10, 49), mode="bicubic", antialias=False),
            _Frames((40, 30, 3), (17, 90, 3), size=(12, 16)),
            _Frames((0, 8, 8, 3), size=4),
        ],
        4,
    ),
    _spec(
        colours,
        "convert",
        colours.prepare,
        [
            _Frames((2, 9, 12, 3), source="bgr", target="rgb"),
            _Frames((35, 131, 3), source="rgb", target="gray"),
            _Frames((5, 8, 1), source="gray", target="rgba"),
            _Frames((2, 5, 8, 4), source="rgba", target="bgr"),
            _Frames((7, 136, 4), source="bgra", target="gray", matrix="bt709"),
            _Frames((2, 9, 16), source="nv12", target="rgb"),
            _Frames((15, 10), source="nv12", target="bgra", matrix="bt709", full_range=True),
            _Frames((6, 8), source="nv12", target="gray"),
        ],
        2,
    ),
    _spec(
        warping,
        "remap",
        warping.prepare_remap,
        [
            _Frames((5, 20, 28, 3), (17, 36), (17, 36)),
            _Frames((31, 19, 1), (40, 33), (40, 33)),
            _Frames((2, 9, 9, 4), (5, 4), (5, 4)),
        ],
        8,
    ),
    _spec(
        warping,
        "undistort",
        warping.prepare_undistort,
        [
            _Frames((5, 30, 44, 3), camera=_camera(30, 44)),
            _Frames((21, 33, 1), camera=_camera(42, 66, "fisheye")),
            _Frames((2, 16, 20, 4), camera=_camera(16, 20)),
        ],
        8,
    ),
    _spec(
        preprocessing,
        "preprocess",
        preprocessing.prepare,
        [
            _Frames((9, 36, 48, 3), size=(10, 12), camera=_camera(36, 48), dtype=torch.float16),
            _Frames((2, 45, 70, 3), size=20, crop=17, **_IMAGENET),
            _Frames((50, 31, 3), size=(24, 32), letterbox=1, source="bgr", channels_last=True),
            _Frames((40, 30, 1), (25, 90, 4), (64, 64, 3), size=16, crop=(14, 20), mode="bicubic"),
            _Frames((2, 48, 40), size=(15, 15), source="nv12", dtype=torch.bfloat16, **_IMAGENET),
            _Frames((30, 26), size=12, source="nv12", camera=_camera(20, 26, "fisheye")),
        ],
        4,
    ),
]

_VIDEO = (32, 1080, 1920, 3)
_LENS = _camera(1080, 1920)


def _case(op: str, *shapes: Shape, pixels: torch.dtype = torch.uint8, **options: Any) -> Case:
    return Case(op, _Frames(*shapes, **options), pixels)


def _for_a_model(*shapes: Shape, bar: float | None = None, **options: Any) -> Case:
    options = {"size": (224, 224), **options, "dtype": torch.float16, **_IMAGENET}
    return Case("preprocess", _Frames(*shapes, **options), torch.uint8, bar)


def _three_calls(images: Tensor, **options: Any) -> Tensor:
    small = resizing.resize(warping.undistort(images, _LENS), (224, 224), **options)
    return colours.convert(small, "bgr", "rgb")


def _fused(shape: Shape, bar: float | None = None, **options: Any) -> Case:
    case = _for_a_model(shape, source="bgr", camera=_LENS, **options)
    return Case(case.op, case.sample, case.dtype, bar, separate=partial(_three_calls, **options))


_PHOTOGRAPHS = [(375 + 37 * i % 700, 500 + 61 * i % 900, 3) for i in range(64)]

FAMILY = Family(
    "image",
    specs=_SPECS,
    cases=[
        _for_a_model(_VIDEO, bar=8.0),
        _fused(_VIDEO, bar=2.0),
        _fused(_VIDEO, bar=2.0, antialias=False),
    ],
    sweep=[
        _for_a_model(_VIDEO, size=256, crop=224, mode="bicubic"),
        _for_a_model(_VIDEO, size=640, letterbox=114, antialias=False),
        _for_a_model((32, 1620, 1920), source="nv12"),
        _for_a_model(*_PHOTOGRAPHS, size=256, crop=224),
        _for_a_model(_VIDEO[1:]),
        _fused(_VIDEO[1:]),
        _case("resize", _VIDEO, size=720),
        _case("resize", (8, *_VIDEO[1:]), size=256, pixels=torch.float32),
        _case("resize", (32, 256, 256, 3), size=1024, mode="bicubic"),
        _case("convert", _VIDEO, source="bgr", target="rgb"),
        _case("convert", (32, 1620, 1920), source="nv12", target="rgb"),
        _case("undistort", _VIDEO, camera=_LENS),
        _case("undistort", (8, *_VIDEO[1:]), camera=_LENS, pixels=torch.float16),
    ],
    ladder=[
        _for_a_model(_VIDEO),
        _for_a_model(_VIDEO, camera=_LENS),
        _case("remap", (8, *_VIDEO[1:]), _VIDEO[1:3], _VIDEO[1:3]),
    ],
    size_option=SizeOption(
        "--frames",
        ["N", "H", "W", "SIDE"],
        lambda *sizes: [_for_a_model((*sizes[:3], 3), size=(sizes[3], sizes[3]))],
    ),
)
