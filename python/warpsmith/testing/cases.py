"""Calls like a user's example, with other sizes, dtypes and layouts."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..specs.spec import Shape
from .layouts import LAYOUTS, seeded

# Around a vector, a warp, a block and a grid's y.
_ODD_SIZES = (1, 2, 3, 5, 31, 33, 127, 257, 1025, 4099, 70001)
_SMALL_SIZES = (3, 5, 7, 9, 11, 13)
_MOST_ELEMENTS = 2**21
_INDEX_DTYPES = (torch.int32, torch.int64)


def _like(example: Tensor, shape: Shape, seed: int) -> Tensor:
    """Random values that are spread as the example's, so that they stay in its domain."""
    device, values = example.device, example.detach().flatten()
    values = values[:: len(values) // 4096 + 1] if len(values) else example.new_zeros(1)
    place = torch.rand(shape, generator=seeded(device, seed), dtype=torch.float64, device=device)
    if not values.is_floating_point():
        return values[(place * len(values)).long()]
    values = values.double().sort().values
    if values[0] == values[-1]:  # all ones or zeros would hide any wrong index
        return values[0] * (place + 0.5) if values[0] != 0 else 2 * place - 1
    place *= len(values) - 1
    below, above = values[place.long()], values[place.long() + 1]
    return torch.where((above - below).isfinite(), below.lerp(above, place.frac()), below)


@dataclass(frozen=True)
class Case:
    """The example, changed. `shapes` and `layouts` are by a tensor's place among its inputs."""

    example: Sequence[Any] = field(repr=False)
    shapes: Mapping[int, Shape]
    dtype: torch.dtype | None = None
    layouts: Mapping[int, str] = field(default_factory=dict)
    is_example: bool = False

    @staticmethod
    def of(example: Sequence[Any]) -> "Case":
        shapes = {i: tuple(t.shape) for i, t in enumerate(example) if isinstance(t, Tensor)}
        return Case(example, shapes, is_example=True)

    def but(self, **changes: Any) -> "Case":
        return dataclasses.replace(self, is_example=False, **changes)

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def main_dtype(self) -> torch.dtype | None:
        """That of the example's first floating-point tensor, which `dtype` replaces."""
        tensors = (self.example[place] for place in self.shapes)
        return next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), None)

    def _dtype_at(self, place: int) -> torch.dtype:
        own: torch.dtype = self.example[place].dtype
        return self.dtype if self.dtype and own == self.main_dtype else own

    def _resized(self) -> list[tuple[int, int]]:
        pairs = (
            zip(self.example[place].shape, shape, strict=True)
            for place, shape in self.shapes.items()
        )
        return [(old, new) for old, new in itertools.chain(*pairs) if old != new]

    def _tensor(self, place: int) -> Tensor:
        example = self.example[place]
        values = _like(example, self.shapes[place], seed=place)
        if example.dtype in _INDEX_DTYPES and values.numel():
            # They may be indices along any dimension that was long enough for them.
            bounds = [new for old, new in self._resized() if old > example.max()]
            values = torch.where(values < 0, values, values % min(bounds)) if bounds else values
        values = values.to(self._dtype_at(place))
        return LAYOUTS[self.layouts.get(place, "contiguous")](values) if values.dim() else values

    def inputs(self) -> list[Any]:
        if self.is_example:
            return [
                value.detach() if isinstance(value, Tensor) else value for value in self.example
            ]
        return [
            self._tensor(place) if place in self.shapes else value
            for place, value in enumerate(self.example)
        ]

    def __str__(self) -> str:
        def shown(place: int) -> str:
            if place not in self.shapes:
                return repr(self.example[place])
            layout = f" {self.layouts[place]}" if place in self.layouts else ""
            dtype = str(self._dtype_at(place)).removeprefix("torch.")
            return f"{dtype}{list(self.shapes[place])}{layout}"

        return ", ".join(map(shown, range(len(self.example))))


def _sizes_in(example: Case) -> list[int]:
    """Dimensions of one size are taken to be one dimension, and those of size 1 to broadcast."""
    return sorted({size for shape in example.shapes.values() for size in shape if size > 1})


def _with_sizes(
    example: Case, sizes: Mapping[int, int], last: Mapping[int, int] | None = None
) -> Case:
    """`last` is for last dimensions, in place of `sizes`."""
    shapes = {
        place: (
            *(sizes.get(n, n) for n in shape[:-1]),
            *((last or sizes).get(n, n) for n in shape[-1:]),
        )
        for place, shape in example.shapes.items()
    }
    return example.but(shapes=shapes)


def _resized(example: Case) -> Iterator[Case]:
    sizes = _sizes_in(example)
    small = dict(zip(sizes, itertools.cycle(_SMALL_SIZES)))
    yield _with_sizes(example, small)
    for odd in _ODD_SIZES:
        yield _with_sizes(example, dict.fromkeys(sizes, odd))
        for size, others in itertools.product(sizes, (small, {})):
            yield _with_sizes(example, {**others, size: odd})
        # A square example must not hide a kernel that confuses rows with columns.
        for size in sizes:
            if odd > 1 and any(shape.count(size) > 1 for shape in example.shapes.values()):
                yield _with_sizes(example, small, {**small, size: odd})
                yield _with_sizes(example, {**small, size: odd}, small)


def other_sizes(example: Case) -> list[Case]:
    """Smallest first."""
    distinct = {tuple(case.shapes.values()): case for case in _resized(example)}
    most = max(_MOST_ELEMENTS, example.elements)
    return sorted((c for c in distinct.values() if c.elements <= most), key=lambda c: c.elements)


def empty_cases(example: Case) -> Iterator[Case]:
    for size in _sizes_in(example):
        case = _with_sizes(example, {size: 0})
        indices = (
            shape
            for place, shape in case.shapes.items()
            if case.example[place].dtype in _INDEX_DTYPES
        )
        if not any(map(math.prod, indices)):  # there would be nothing for them to point at
            yield case


def with_layouts(cases: Sequence[Case], layouts: Sequence[str]) -> Iterator[Case]:
    """Each tensor alone, and then all of them."""
    for case, layout in itertools.product(cases, layouts):
        places = [place for place, shape in case.shapes.items() if shape]
        groups = [[place] for place in places] + [places] * (len(places) > 1)
        yield from (case.but(layouts=dict.fromkeys(group, layout)) for group in groups)
