"""The norms' samples, error bounds and benchmark cases."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops import norm
from ..ops._checks import EPS32
from ..ops._op import Op
from ._tolerances import change_in_place, sum_error
from .spec import Case, Evidence, Family, Sample, Shape, SizeOption, Spec, any_shape, rows_of

_EPS = 1e-5


class Normed(Sample):
    """A call of the norm `name` over the last `dims` dimensions, with its first `parameters`."""

    def __init__(
        self, name: str, shape: Shape, dims: int = 1, parameters: int = 2, **options: Any
    ) -> None:
        inputs = [shape] * (2 if name.startswith("add_") else 1)
        given = [shape[-dims:]] * min(parameters, 2 if "layer" in name else 1)
        super().__init__(*inputs, *given, normalized_shape=shape[-dims:], eps=_EPS, **options)
        self._remark = f" over {dims}" * (dims > 1) + f" with {parameters} parameters" * (
            parameters < 2
        )
        self._remark += "".join(f" {name}={value}" for name, value in options.items())

    def __repr__(self) -> str:
        return "x".join(map(str, self.shapes[0])) + self._remark


class _Bounds(NamedTuple):
    """Of a norm with that many inputs."""

    inputs: int
    centred: bool

    def _parts(self, call: Evidence) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The normalised sizes, their relative error, the inverse deviations and the weight."""
        total = torch.stack(list(call.inputs[: self.inputs])).sum(0)
        dims = len(call.options["normalized_shape"])
        normed, mean, inverse = norm.normalised(total, dims, call.options["eps"], self.centred)
        weights = call.inputs[self.inputs : self.inputs + 1]
        weight = weights[0].flatten().abs() if weights else total.new_ones(())
        weight = weight + abs(call.options.get("weight_offset", 0))
        # The mean is rounded in proportion to itself, however small the deviation.
        return normed.abs() + self.centred, EPS32 * (8 + 4 * mean.abs() * inverse), inverse, weight

    def of_outputs(self, call: Evidence) -> list[Tensor | float]:
        size, relative, _, weight = self._parts(call)
        return [(relative * size * weight).view(call.output.shape), *[0.0] * (self.inputs - 1)]

    def of_gradients(self, call: Evidence) -> list[Tensor]:
        size, relative, inverse, weight = self._parts(call)
        grad = call.grad.reshape(size.shape).abs()
        scaled = grad * weight
        terms = scaled + 2 * size * (scaled * size).mean(-1, keepdim=True)
        of_input = (2 * relative * inverse * terms).view(call.output.shape)

        shape, width = call.options["normalized_shape"], size.shape[-1]
        rows = math.prod(size.shape[:-1])
        totals = ((grad * size).sum_to_size(width), grad.sum_to_size(width))
        # Sums run down the columns in trees, or in runs of about the root of their length.
        of_parameters = [sum_error(total, total, math.sqrt(rows)) for total in totals]
        of_parameters[0] += (grad * size * relative).sum_to_size(width)
        given = len(call.inputs) - self.inputs
        return [of_input] * self.inputs + [atol.view(shape) for atol in of_parameters[:given]]


class _AddingSpec(Spec):
    def suited(self, tensors: list[Tensor]) -> list[Tensor]:
        """Their sum is exact, since the oracle would not round it."""
        for tensor in tensors[:2]:
            change_in_place(tensor, lambda x: x.clamp_(-8, 8).mul_(16).round_().div_(16))
        return tensors


_SHAPES = [
    (5,),
    (0, 3),
    (3, 0),
    (5, 1),
    (700, 3),
    (200, 27),
    (70, 8),
    (5, 13, 128),
    (37, 197),
    (300, 768),
]
_SHAPES += [(3, 3001), (5, 8192), (2, 50257)]


def _spec(op: Op, function: Callable[..., Any]) -> Spec:
    adds = op.name.startswith("add_")
    bounds = _Bounds(1 + adds, "layer" in op.name)
    samples = [Normed(op.name, shape) for shape in _SHAPES]
    samples += [
        Normed(op.name, (9, 4, 6, 10), dims=2),
        Normed(op.name, (9, 72), parameters=0),
    ]
    samples += [Normed(op.name, (9, 520), parameters=1)]
    if "rms" in op.name:
        shapes = (200, 27), (37, 1152), (3, 3001), (2, 50257)
        samples += [Normed(op.name, shape, weight_offset=1.0) for shape in shapes]
        samples += [Normed(op.name, (9, 72), parameters=0, weight_offset=-0.5)]
    kind = _AddingSpec if adds else Spec
    return kind(op, function, samples, 8, bounds.of_outputs, bounds.of_gradients)


def _case(name: str, shape: Shape, *args: Any, **options: Any) -> Case:
    return any_shape(name, Normed(name, shape), *args, **options)


_LARGE = (16384, 8192)
_WIDTHS = (3, 8, 47, 128, 520, 1024, 1152, 3001, 16384, 65536, 262144)

FAMILY = Family(
    "norm",
    specs=[
        _spec(norm.RMS_NORM, norm.rms_norm),
        _spec(norm.LAYER_NORM, norm.layer_norm),
        _spec(norm.ADD_RMS_NORM, norm.add_rms_norm),
        _spec(norm.ADD_LAYER_NORM, norm.add_layer_norm),
    ],
    cases=[
        _case("rms_norm", _LARGE, bar=0.98),
        _case("layer_norm", (131072, 768), bar=0.98),
        _case("rms_norm", _LARGE, bar=1.1, backward=True),
        _case("layer_norm", _LARGE, bar=1.2, backward=True),
        _case("add_rms_norm", (16384, 4096)),
        _case("add_layer_norm", (65536, 768)),
        _case("add_rms_norm", (16384, 4096), backward=True),
        _case("add_layer_norm", (65536, 768), backward=True),
    ],
    sweep=[
        *(_case("layer_norm", rows_of(width, 2**26)) for width in _WIDTHS),
        *(_case("rms_norm", rows_of(width, 2**26)) for width in (64, 2048, 5120)),
        _case("rms_norm", (4096, 4096)),
        _case("layer_norm", (32768, 1024), torch.float32),
        *(_case("layer_norm", rows_of(n, 2**26), backward=True) for n in (96, 768, 3001, 65536)),
        *(_case("rms_norm", rows_of(n, 2**24), backward=True) for n in (128, 2048)),
        _case("layer_norm", (32768, 1024), torch.float32, backward=True),
    ],
    ladder=[Case("rms_norm", Normed("rms_norm", _LARGE))],
    size_option=SizeOption(
        "--norm",
        ["ROWS", "WIDTH"],
        lambda *shape: [Case(name, Normed(name, shape)) for name in ("rms_norm", "layer_norm")],
    ),
)
