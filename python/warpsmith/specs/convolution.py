"""The convolution's samples, error bounds and benchmark cases."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.convolution import CONV2D, conv2d
from ._tolerances import gradients, sum_error
from .spec import Case, Evidence, Family, Sample, Shape, SizeOption, Spec


def _function(call: Evidence) -> Callable[..., Tensor]:
    return partial(F.conv2d, **call.options)


def _atol(call: Evidence) -> Tensor:
    magnitudes = _function(call)(*(tensor.abs() for tensor in call.inputs))
    return sum_error(call.output, magnitudes, math.prod(call.inputs[1].shape[1:]))


def _grad_atols(call: Evidence) -> list[Tensor]:
    magnitudes = gradients(_function(call), [x.abs() for x in call.inputs], call.grad.abs())
    return [sum_error(torch.zeros_like(total), total, 0) for total in magnitudes]


def _depthwise(shape: Shape, taps: int, stride: int = 1, **options: Any) -> Sample:
    channels = shape[-3]
    options = {"stride": stride, "padding": taps // 2, "groups": channels, **options}
    return _Depthwise(shape, (channels, 1, taps, taps), (channels,), **options)


class _Depthwise(Sample):
    def shrunk(self, elements: int, *, is_product: bool) -> tuple[Shape, ...]:
        return (self._rows_within(elements), *self.shapes[0][1:]), *self.shapes[1:]

    def __repr__(self) -> str:
        taps, stride = self.shapes[1][-1], self.options["stride"]
        return (
            f"depthwise {taps}x{taps}{f' stride={stride}' * (stride > 1)} {Sample(self.shapes[0])}"
        )


_SAMPLES = [
    _depthwise((5, 16, 9, 11), 3),
    _depthwise((1, 40, 19, 18), 7),
    _depthwise((2, 35, 8, 21), 5, 2),
    _depthwise((8, 17, 7), 7, 2, padding=(0, 4)),
    _depthwise((0, 16, 5, 5), 3, 2),
    Sample((2, 3, 10, 37), (4, 3, 3, 3), padding="same"),
    Sample(
        (2, 4, 13, 9), (6, 2, 2, 4), (6,), stride=(2, 3), padding=(0, 4), dilation=(3, 1), groups=2
    ),
]


def _case(shape: Shape, taps: int, stride: int = 1, *, last: bool = True, **options: Any) -> Case:
    # Without the bias, for which PyTorch runs a second kernel.
    sample = _depthwise(shape, taps, stride)
    sample.shapes = sample.shapes[:2]
    return Case("conv2d", sample, layout="channels_last" if last else "contiguous", **options)


_CONVNEXT = (32, 256, 56, 56)

FAMILY = Family(
    "convolution",
    specs=[
        Spec(
            CONV2D,
            conv2d,
            _SAMPLES,
            flops_per_element=0,
            atol=_atol,
            grad_atols=_grad_atols,
            count_flops=lambda given, shape: 2 * math.prod(shape) * math.prod(given[1].shape[1:]),
            input_scale=1.0,
        )
    ],
    cases=[_case(_CONVNEXT, 7, bar=1.4)],
    # Layers of ConvNeXt, MobileNet and EfficientNet.
    sweep=[
        _case(_CONVNEXT, 7, last=False),
        _case(_CONVNEXT, 7, backward=True),
        _case(_CONVNEXT, 7, dtype=torch.float32),
        _case((64, 768, 7, 7), 7),
        _case((64, 144, 56, 56), 3),
        _case((64, 144, 56, 56), 3, last=False),
        _case((64, 96, 112, 112), 3, 2),
        _case((64, 96, 112, 112), 3, 2, backward=True),
        _case((64, 672, 14, 14), 5),
    ],
    ladder=[_case(_CONVNEXT, 7, last=False)],
    size_option=SizeOption(
        "--depthwise",
        ["N", "C", "H", "W", "TAPS"],
        lambda *sizes: [_case(sizes[:4], sizes[4])],
    ),
)
