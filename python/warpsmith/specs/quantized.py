"""The samples, error bounds and benchmark cases of `quantized_linear`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops._quantized_fallback import unpacked
from ..ops.matmul import linear
from ..ops.quantized import (
    QUANTIZED_LINEAR,
    QuantizedWeight,
    linear_arguments,
    quantize,
    quantized_linear,
    stored_shapes,
)
from ._tolerances import product_atol, sum_error
from .spec import Case, Evidence, Family, Sample, Shape, SizeOption, Spec


class Quantized(Sample):
    """An input, the codes and the groups of a weight with `outputs` rows, and perhaps a bias."""

    def __init__(
        self, shape: Shape, outputs: int, bits: int = 4, group_size: int = 128, bias: bool = False
    ) -> None:
        stored = stored_shapes(outputs, shape[-1], bits, group_size)
        super().__init__(shape, *stored, *[(outputs,)] * bias, bits=bits, group_size=group_size)

    def suited(self, tensors: list[Tensor]) -> list[Tensor]:
        input, codes, _, *bias = tensors
        generator = torch.Generator(input.device).manual_seed(0)
        values = torch.randn(len(codes), input.shape[-1], generator=generator, device=input.device)
        # Groups differ in scale and in zero, so that taking the wrong one shows.
        ripple = torch.arange(input.shape[-1], device=input.device).div(37).sin()
        weight = quantize((values + ripple) * (1.5 + ripple) / 4, **self.options)
        return [input, weight.codes, weight.groups, *bias]

    def shrunk(self, elements: int, *, is_product: bool) -> tuple[Shape, ...]:
        most = round(elements ** (1 / 3))
        shape = tuple(min(size, most) for size in self.shapes[0])
        return Quantized(shape, min(self.shapes[1][0], most), **self.options).shapes

    def _sizes(self) -> str:
        *rows, depth = self.shapes[0]
        return f"{math.prod(rows)}x{self.shapes[1][0]}x{depth}" + " bias" * (len(self.shapes) > 3)


def _weight_of(tensors: Sequence[Tensor], bits: int, group_size: int) -> Tensor:
    input, codes, groups = tensors[:3]
    return unpacked(codes, groups, bits, group_size, input.shape[-1], input.dtype)


class _QuantizedSpec(Spec):
    def arguments(self, *args: Any, **kwargs: Any) -> list[Any]:
        return linear_arguments(*args, **kwargs)

    def keywords(self, sample: Sample, tensors: Sequence[Any]) -> dict[str, Any]:
        input, codes, groups, *bias = tensors
        bits, group_size = sample.options["bits"], sample.options["group_size"]
        depth = sample.shapes[0][-1]
        weight = QuantizedWeight(codes, groups, bits, group_size, depth, torch.float32)
        return {"input": input, "weight": weight, "bias": bias[0] if bias else None}

    def rivals(
        self, sample: Sample, inputs: Sequence[Sequence[Tensor]]
    ) -> dict[str, Callable[..., Any]]:
        """The same product with a weight that was never quantised."""
        weights = {x[1].data_ptr(): _weight_of(x, **sample.options) for x in inputs}

        def unquantised(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
            return lambda input, codes, _, *bias: product(input, weights[codes.data_ptr()], *bias)

        return {"eager": unquantised(F.linear), "ws.linear": unquantised(linear)}


def _atol(call: Evidence) -> Tensor:
    return product_atol(F.linear, (call.inputs[0], _weight_of(call.inputs, **call.options)))


def _grad_atols(call: Evidence) -> list[Tensor]:
    rows = call.grad.reshape(math.prod(call.grad.shape[:-1]), call.grad.shape[-1])
    of_bias = sum_error(rows.sum(0), rows.abs().sum(0), len(rows))
    of_input = product_atol(torch.matmul, (call.grad, _weight_of(call.inputs, **call.options)))
    return [of_input, of_bias][: len(call.inputs) - 2]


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
