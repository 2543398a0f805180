"""The samples, error bounds and benchmark cases of `quantized_linear`."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops._quantized_fallback import unpacked
from ..ops.matmul import linear
from ..ops.quantized import Format, quantize
from ..ops.quantized_linear import QUANTIZED_LINEAR, linear_arguments, quantized_linear
from .matmul import linear_atol, linear_grad_atols
from .spec import Case, Evidence, Family, Sample, Shape, SizeOption, Spec


class Quantized(Sample):
    """An input, the codes and the groups of a weight with `outputs` rows, and perhaps a bias. With
    an activation there is a bias and a residual.
    """

    def __init__(
        self,
        shape: Shape,
        outputs: int,
        bits: int = 4,
        group_size: int = 128,
        bias: bool = False,
        **options: str,
    ) -> None:
        self.format = Format(bits, group_size, options.get("scheme", "int"))
        self.blank = self.format.blank(torch.empty(outputs, shape[-1], device="meta"))
        stored = tuple(self.blank.codes.shape), tuple(self.blank.groups.shape)
        added = [(outputs,), (*shape[:-1], outputs)][: 2 if "activation" in options else bias]
        super().__init__(shape, *stored, *added, bits=bits, group_size=group_size, **options)

    def suited(self, tensors: list[Tensor]) -> list[Tensor]:
        input, codes, _, *added = tensors
        generator = torch.Generator(input.device).manual_seed(0)
        values = torch.randn(len(codes), input.shape[-1], generator=generator, device=input.device)
        # Groups differ in scale and in zero, so that taking the wrong one shows.
        ripple = torch.arange(input.shape[-1], device=input.device).div(37).sin()
        matrix = (values + ripple) * (1.5 + ripple) / 4
        weight = quantize(matrix, *self.format[:2], scheme=self.format.scheme)
        return [input, weight.codes, weight.groups, *added]

    def shrunk(self, elements: int, *, is_product: bool) -> tuple[Shape, ...]:
        most = round(elements ** (1 / 3))
        shape = tuple(min(size, most) for size in self.shapes[0])
        return Quantized(shape, min(self.shapes[1][0], most), **self.options).shapes

    def _sizes(self) -> str:
        *rows, depth = self.shapes[0]
        return f"{math.prod(rows)}x{self.shapes[1][0]}x{depth}" + " bias" * (len(self.shapes) > 3)


def _weight_of(tensors: Sequence[Tensor], options: Mapping[str, Any]) -> Tensor:
    input, codes, groups = tensors[:3]
    format = Format(options["bits"], options["group_size"], options.get("scheme", "int"))
    blank = format.blank(torch.empty(0, input.shape[-1], device="meta"))
    return unpacked(codes, groups, blank.bits, blank.group_size, input.shape[-1], input.dtype)


class _QuantizedSpec(Spec):
    def arguments(self, *args: Any, **kwargs: Any) -> list[Any]:
        return linear_arguments(*args, **kwargs)

    def keywords(self, sample: Sample, tensors: Sequence[Any]) -> dict[str, Any]:
        assert isinstance(sample, Quantized)
        input, codes, groups, *added = tensors
        return {
            "input": input,
            "weight": dataclasses.replace(sample.blank, codes=codes, groups=groups),
            "activation": sample.options.get("activation"),
            **dict(zip(("bias", "residual"), added, strict=False)),
        }

    def rivals(
        self, sample: Sample, inputs: Sequence[Sequence[Tensor]]
    ) -> dict[str, Callable[..., Any]]:
        """The same product with a weight that was never quantised."""
        weights = {x[1].data_ptr(): _weight_of(x, sample.options) for x in inputs}

        def unquantised(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
            return lambda input, codes, _, *bias: product(input, weights[codes.data_ptr()], *bias)

        return {"eager": unquantised(F.linear), "ws.linear": unquantised(linear)}


def _as_linear(call: Evidence) -> Evidence:
    input, _, _, *added = call.inputs
    return call._replace(inputs=[input, _weight_of(call.inputs, call.options), *added])


def _atol(call: Evidence) -> Tensor:
    input, weight = (plain := _as_linear(call)).inputs[:2]
    if call.options.get("scheme", "int") == "int" or not input.is_cuda:
        return linear_atol(plain)
    # An input in fp8 is off by up to 2**-4 of itself, evenly spread: this is five deviations.
    return (
        linear_atol(plain) + 5 * 2**-4 / 3**0.5 * F.linear(input.square(), weight.square()).sqrt()
    )


def _grad_atols(call: Evidence) -> list[Tensor]:
    of_input, _, *of_added = linear_grad_atols(_as_linear(call))
    return [of_input, *of_added]


_SAMPLES = [
    Quantized((0, 32), 3),
    Quantized((3, 0), 5, bias=True),
    Quantized((3, 8), 0),
    Quantized((7, 96), 24, 4, 32, bias=True),
    Quantized((576,), 75),
    Quantized((2, 3, 77), 301, 8, 64, bias=True),
    Quantized((1, 2304), 2200, 4, 64),
    Quantized((13, 4200), 40, 8, 32),
    Quantized((9, 1000), 131, 8, 1024),
    Quantized((5, 200), 33, 4, 24),
    Quantized((3, 50, 264), 136, 4, 256, bias=True),
    Quantized((3, 136), 72, 4, 64, activation="relu"),
    Quantized((30, 1160), 301, 4, 128, activation="gelu"),
    Quantized((300, 520), 200, 8, 128, activation="silu"),
    *(
        Quantized((rows, depth), 264, scheme=scheme, bias=rows > 9)
        for rows, depth in ((3, 256), (20, 1001), (150, 384))
        for scheme in ("fp8", "fp8_block")
    ),
]


def _case(m: int, n: int, k: int, bits: int = 4) -> Case:
    return Case("quantized_linear", Quantized((m, k), n, bits), calls=24 if m <= 64 else 1)


FAMILY = Family(
    "projection",
    specs=[
        _QuantizedSpec(
            QUANTIZED_LINEAR,
            quantized_linear,
            _SAMPLES,
            flops_per_element=0,
            count_flops=lambda arguments, shape: 2 * math.prod(shape) * arguments[0].shape[-1],
            input_scale=0.5,
            atol=_atol,
            grad_atols=_grad_atols,
            constants=frozenset({"codes", "groups"}),
        )
    ],
    cases=[_case(1, n, 4096, bits) for n in (4096, 14336) for bits in (4, 8)],
    sweep=[_case(m, 14336, 4096) for m in (8, 16, 40, 64, 4096)],
    ladder=[_case(m, 4096, 4096) for m in (1, 32)],
    size_option=SizeOption("--quantized", ["M", "N", "K"], lambda *sizes: [_case(*sizes)]),
)
