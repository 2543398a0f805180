"""The calls with which `grouped_linear` and `moe` are checked and timed."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops.quantized import Format, quantize
from ._tolerances import change_in_place
from .spec import Sample, Shape

FORMATS = {
    "int4": Format(4, 128, "int"),
    "int4/32": Format(4, 32, "int"),
    "int4/64": Format(4, 64, "int"),
    "int8": Format(8, 128, "int"),
    "int8/24": Format(8, 24, "int"),
    "fp8": Format(8, 128, "fp8"),
    "fp8_block": Format(8, 128, "fp8_block"),
}


def uneven_choices(tokens: int, experts: int, top_k: int, device: torch.device) -> Tensor:
    """Of 128 experts and 8 choices, the busiest gets about four times the mean."""
    generator = torch.Generator(device).manual_seed(0)
    logits = torch.randn(tokens + 1, experts, generator=generator, device=device)
    return (logits[1:] + 0.35 * logits[0]).topk(top_k).indices


def _side(elements: int) -> int:
    """Of a cube with about that many, in whole vectors."""
    return 8 * max(round(elements ** (1 / 3) / 8), 1)


class _Stacked(Sample):
    """Its weights may be `transposed` views, or be quantised in one of the `FORMATS`."""

    def stored_shapes(self, shape: Shape) -> list[Shape]:
        """The weight's, or those of its codes and its groups."""
        if "format" not in self.options:
            return [shape]
        blank = FORMATS[self.options["format"]].blank(torch.empty(shape, device="meta"))
        return [tuple(blank.codes.shape), tuple(blank.groups.shape)]

    def stored(self, tensor: Tensor, shape: Shape) -> list[Tensor]:
        if "format" not in self.options:
            return [tensor.mT.contiguous().mT if self.options.get("transposed") else tensor]
        generator = torch.Generator(tensor.device).manual_seed(0)
        values = torch.randn(shape, generator=generator, device=tensor.device)
        # Groups differ in scale and in zero, so that taking the wrong one shows.
        ripple = torch.arange(shape[-1], device=tensor.device).div(37).sin()
        format = FORMATS[self.options["format"]]
        weight = quantize(
            (values + ripple) * (1.5 + ripple) / 24, *format[:2], scheme=format.scheme
        )
        return [weight.codes, weight.groups]

    def weight(self, values: Any, groups: Any, shape: Shape) -> Any:
        if "format" not in self.options:
            return values
        blank = FORMATS[self.options["format"]].blank(torch.empty(shape, device="meta"))
        return dataclasses.replace(blank, codes=values, groups=groups)

    def keywords(self, tensors: Sequence[Any]) -> dict[str, Any]:
        raise NotImplementedError


class Grouped(_Stacked):
    """`rest` rows follow the groups. With a format there is a bias."""

    def __init__(
        self, sizes: Sequence[int], outputs: int, depth: int, rest: int = 0, **options: Any
    ) -> None:
        self.options, self._arguments = options, (sizes, outputs, depth, rest)
        self._shape = len(sizes), outputs, depth
        values, *groups = self.stored_shapes(self._shape)
        bias = [self._shape[:2]] if groups or options.get("bias") else []
        super().__init__(
            (sum(sizes) + rest, depth), values, (len(sizes),), *bias, *groups, **options
        )

    def suited(self, tensors: list[Tensor]) -> list[Tensor]:
        input, (values, *groups) = tensors[0], self.stored(tensors[1], self._shape)
        sizes = torch.tensor(self._arguments[0], dtype=torch.int32, device=input.device)
        return [input, values, sizes, *tensors[3:4], *groups]

    def keywords(self, tensors: Sequence[Any]) -> dict[str, Any]:
        input, values, sizes, bias, groups = [*tensors, None, None][:5]
        weight = self.weight(values, groups, self._shape)
        return {"input": input, "weight": weight, "group_sizes": sizes, "bias": bias}

    def smaller(self, elements: int, *, is_product: bool) -> Sample:
        (sizes, outputs, depth, _), most = self._arguments, _side(elements)
        few = [min(size, most) for size in sizes[:4]]
        return Grouped(few, min(outputs, most), min(depth, most), **self.options)

    def _sizes(self) -> str:
        groups, outputs, depth = self._shape
        return f"{self.shapes[0][0]}x{outputs}x{depth} in {groups} groups"


class Layer(_Stacked):
    """With `added` or a format there are biases and a residual. With `elsewhere`, some slots have
    an expert that is not here. With `crowded`, all go to one expert.
    """

    def __init__(
        self, tokens: int, experts: int, top_k: int, hidden: int, inner: int, **options: Any
    ) -> None:
        self.options, self._arguments = options, (tokens, experts, top_k, hidden, inner)
        self._shapes = (experts, 2 * inner, hidden), (experts, hidden, inner)
        (gate_up, *first), (down, *second) = map(self.stored_shapes, self._shapes)
        shapes = [(tokens, hidden), gate_up, down, (tokens, top_k), (tokens, top_k)]
        if first or options.get("added"):
            shapes += [gate_up[:2], down[:2], shapes[0], *first, *second]
        super().__init__(*shapes, **options)

    def suited(self, tensors: list[Tensor]) -> list[Tensor]:
        tokens, count, top_k = self._arguments[:3]
        choices = count + self.options.get("elsewhere", False)
        experts = uneven_choices(tokens, choices, top_k, tensors[0].device)
        if self.options.get("crowded"):
            experts = torch.full_like(experts, count // 2, dtype=torch.int32)
        if "limit" in self.options:
            # The gradient jumps at the limit. Sums of sixteenths are exact, so none crosses it.
            for tensor in (*tensors[:2], *tensors[5:6]):
                change_in_place(tensor, lambda x: x.mul_(4).round_().div_(4))
        if "format" not in self.options:  # or a row of equal terms would overflow float16
            change_in_place(tensors[2], lambda x: x.div_(16))
        (gate_up, *first), (down, *second) = map(self.stored, tensors[1:3], self._shapes)
        return [tensors[0], gate_up, down, experts, *tensors[4:8], *first, *second]

    def keywords(self, tensors: Sequence[Any]) -> dict[str, Any]:
        names = "experts", "weights", "gate_up_bias", "down_bias", "residual"
        gate_up, down = map(self.weight, tensors[1:3], [*tensors[8:], None, None], self._shapes)
        gate = "activation", "limit", "up_offset", "interleaved"
        return {
            "input": tensors[0],
            "gate_up_weight": gate_up,
            "down_weight": down,
            **dict(zip(names, tensors[3:], strict=False)),
            **{name: self.options[name] for name in gate if name in self.options},
        }

    def smaller(self, elements: int, *, is_product: bool) -> Sample:
        return Layer(*(min(size, _side(elements)) for size in self._arguments), **self.options)

    def _sizes(self) -> str:
        tokens, experts, top_k, hidden, inner = self._arguments
        return f"{tokens}x{hidden}, {top_k} of {experts} experts of {inner}"


GROUPED_SAMPLES = [
    Grouped([5, 0, 9, 3], 24, 16, rest=2, bias=True),
    Grouped([0, 0], 8, 8),
    Grouped([], 8, 8, rest=3),
    Grouped([2, 3], 0, 8),
    Grouped([2, 3], 5, 0, bias=True),
    Grouped([7, 70, 1], 13, 21, rest=1, bias=True),
    Grouped([0, 700, 0], 264, 72),
    Grouped([129, 1, 0, 64, 65, 300], 520, 136, rest=140, bias=True),
    Grouped([130, 257, 31], 136, 200, transposed=True),
    Grouped([(7 * i) % 11 for i in range(70)], 40, 64, rest=5),
    Grouped([3, 0, 40], 136, 160, rest=33, format="int4/32"),
    Grouped([200, 77], 72, 264, format="int8"),
    Grouped([9, 60], 264, 256, format="fp8_block"),
    Grouped([4, 5], 10, 50, format="int8/24"),
]

GPT_OSS: dict[str, Any] = {
    "activation": "quick_gelu",
    "limit": 49 / 32,
    "up_offset": 1.0,
    "interleaved": True,
}
LAYER_SAMPLES = [
    Layer(9, 4, 2, 16, 8, added=True),
    Layer(0, 4, 2, 16, 8),
    Layer(3, 2, 1, 0, 8),
    Layer(3, 2, 1, 8, 0, added=True),
    Layer(37, 5, 3, 21, 13, activation="gelu", added=True, elsewhere=True),
    Layer(11, 3, 2, 10, 7, **GPT_OSS),
    Layer(1, 40, 8, 264, 136),
    Layer(2, 70, 3, 136, 72, added=True, elsewhere=True, **GPT_OSS),
    Layer(1, 12, 10, 64, 24, activation="relu"),
    Layer(330, 6, 2, 264, 136, activation="gelu_tanh", elsewhere=True),
    Layer(150, 3, 2, 72, 200, crowded=True, added=True),
    Layer(200, 4, 2, 136, 168, transposed=True, added=True, **GPT_OSS),
    Layer(70, 3, 2, 80, 72, transposed=True),
    Layer(600, 40, 4, 32, 16),
    Layer(1, 9, 4, 384, 160, format="int4"),
    Layer(13, 5, 2, 136, 72, format="int4/64", activation="quick_gelu", interleaved=True),
    Layer(140, 3, 2, 200, 136, format="int4/32", elsewhere=True),
    Layer(5, 4, 2, 264, 128, format="int8"),
    Layer(4, 3, 2, 128, 72, format="fp8"),
    Layer(40, 3, 2, 256, 128, format="fp8_block"),
]
