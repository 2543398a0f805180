"""Weights in int4, int8 or fp8. docs/quantization.md has the layout."""

import itertools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _checks, _rounding
from ._checks import BadArgument
from ._op import Op
from ._outputs import Output
from ._quantized_fallback import unpacked
from ._rounding import FP8, FP8_BLOCK, ROW_MULTIPLE

SCHEMES = ("int", "fp8", "fp8_block")
# Bounds the float32 copies that quantising makes.
_WEIGHTS_AT_ONCE = 2**24


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A matrix whose weights are `(code - zero) * scale`, with a scale and a zero for each group.

    `codes` is int32 with 4 bits and uint8 with 8, or float8_e4m3fn with no zero. `groups` is int32,
    so that no change of a model's dtype rounds it. If there is an `order`, column `i` of the codes
    is column `order[i]` of the matrix. In fp8, groups of 128 are blocks: each 128 rows have the
    same scales. A stack of experts' matrices has one more leading dimension.
    """

    codes: Tensor
    groups: Tensor
    bits: int
    group_size: int
    in_features: int
    dtype: torch.dtype  # of the weight that it was made from
    order: Tensor | None = None

    def __post_init__(self) -> None:
        if getattr(self.codes, "dtype", None) == torch.uint8 and self.bits == 4:
            object.__setattr__(self, "codes", _rounding.upgraded_codes(self.codes, self.bits))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.codes.shape[:-1], self.in_features))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return (
            self.codes.nbytes
            + self.groups.nbytes
            + (0 if self.order is None else self.order.nbytes)
        )

    def to(self, device: torch.device | str | int) -> "QuantizedWeight":
        device = torch.device(device)
        order = None if self.order is None else self.order.to(device)
        return replace(
            self, codes=self.codes.to(device), groups=self.groups.to(device), order=order
        )

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The matrix that this stands for. In float32 it is exact, but for fp8's one rounding."""
        format = self.bits, self.group_size, self.in_features
        parts = self.codes.flatten(0, -2), self.groups.flatten(0, -2)
        matrix = _DEQUANTIZE.call(*parts, *format, dtype or self.dtype, None).view(self.shape)
        return matrix if self.order is None else matrix.index_select(-1, self.order.argsort())

    def is_like(self, other: "QuantizedWeight") -> bool:
        """Whether one kernel can take both, with the same input."""
        formats = [(x.codes.dtype, x.bits, x.group_size, x.in_features) for x in (self, other)]
        return formats[0] == formats[1] and self.order is other.order

    def halves(self) -> tuple["QuantizedWeight", "QuantizedWeight"] | None:
        """The upper and the lower rows as views, unless that would cut a row or a block."""
        has_blocks = self.codes.dtype == FP8 and self.groups.shape[-1] > 1
        if len(self.codes) % (2 * FP8_BLOCK if has_blocks else 2) or not len(self.codes):
            return None
        parts = zip(self.codes.chunk(2), self.groups.chunk(2), strict=True)
        upper, lower = (replace(self, codes=codes, groups=groups) for codes, groups in parts)
        return upper, lower


torch.export.register_dataclass(QuantizedWeight, serialized_type_name="warpsmith.QuantizedWeight")


def integer_dtype(bits: int) -> torch.dtype:
    """Of the codes."""
    return torch.int32 if bits == 4 else torch.uint8


def stored_shapes(
    out_features: int, in_features: int, bits: int, group_size: int
) -> tuple[tuple[int, int], tuple[int, int]]:
    """Of the codes, and of the groups."""
    padded = (in_features + ROW_MULTIPLE - 1) // ROW_MULTIPLE * ROW_MULTIPLE
    groups = (in_features + group_size - 1) // group_size
    return (out_features, padded // 8 if bits == 4 else padded), (out_features, groups)


def check_format(bits: int, group_size: int) -> None:
    for name, value in (("bits", bits), ("group_size", group_size)):
        _checks.instance(name, value, int, "an integer")
    if bits not in (4, 8):
        raise BadArgument(ValueError, "bits", f"is {bits}", "4 or 8")
    if group_size <= 0 or group_size % 8 != 0:
        raise BadArgument(ValueError, "group_size", f"is {group_size}", "a positive multiple of 8")


def check_weight(name: str, weight: Tensor, ranks: tuple[int, ...] = (2,)) -> None:
    _checks.tensor(name, weight)
    _checks.floating(name, weight.dtype)
    if weight.dim() not in ranks:
        stack = ", or a stack of experts with that shape" * (3 in ranks)
        raise _checks.bad_shape(name, weight, f"[out_features, in_features]{stack}")
    if weight.numel() and not weight.is_meta:
        low, high = weight.detach().aminmax()
        if not max(-float(low), float(high)) < 2.0**120 or bool(low.isnan()):
            raise BadArgument(ValueError, name, "holds NaN or infinity", "numbers below 2**120")


class Format(NamedTuple):
    """How to quantise a matrix. An fp8 scheme has its own bits and groups."""

    bits: int
    group_size: int
    scheme: str

    def check(self) -> None:
        check_format(self.bits, self.group_size)
        if self.scheme not in SCHEMES:
            raise BadArgument(ValueError, "scheme", f"is {self.scheme!r}", f"one of {SCHEMES}")
        if self.scheme != "int" and self.group_size != FP8_BLOCK:
            came = f"is {self.group_size}"
            raise BadArgument(ValueError, "group_size", came, f"none with {self.scheme!r}")

    def blank(self, weight: Tensor) -> QuantizedWeight:
        """Of zeros, with that shape, dtype and device."""
        *experts, rows, depth = weight.shape
        whole_row = max(depth + -depth % 8, 8)
        bits, size = {"fp8": (8, whole_row), "fp8_block": (8, FP8_BLOCK)}.get(self.scheme, self[:2])
        shapes = [(*experts, *shape) for shape in stored_shapes(rows, depth, bits, size)]
        codes = weight.new_zeros(
            shapes[0], dtype=integer_dtype(bits) if self.scheme == "int" else FP8
        )
        groups = weight.new_zeros(shapes[1], dtype=torch.int32)
        return QuantizedWeight(codes, groups, bits, size, depth, weight.dtype)

    def grid(
        self, values: Tensor, dtype: torch.dtype, importance: Tensor | None = None
    ) -> _rounding.Grid:
        if self.scheme == "int":
            return _rounding.integer_grid(values, self.bits, dtype, importance)
        return _rounding.fp8_grid(values, FP8_BLOCK if self.scheme == "fp8_block" else 1)


def row_parts(weight: Tensor, weights_at_once: int = _WEIGHTS_AT_ONCE) -> list[slice]:
    """Each is whole blocks of rows."""
    rows, depth = weight.shape[-2:]
    step = max(1, weights_at_once // max(depth, 1) // FP8_BLOCK) * FP8_BLOCK
    return [slice(first, first + step) for first in range(0, rows if depth else 0, step)]


def quantize(
    weight: Tensor, bits: int = 4, group_size: int = 128, *, scheme: str = "int"
) -> QuantizedWeight:
    """Rounds `[out_features, in_features]` to `bits` bits, in groups along each row.

    A row's last group may be short. At 4 bits a group's outliers are clipped where that lowers its
    squared error. The schemes "fp8" and "fp8_block" round to e4m3 instead, with a scale for each
    row or for each block of 128×128. It waits for the GPU, to refuse a weight that is not finite.
    Of `[experts, out_features, in_features]`, each matrix is rounded on its own.
    """
    format = Format(bits, group_size, scheme)
    try:
        format.check()
        check_weight("weight", weight, (2, 3))
    except BadArgument as bad:
        raise bad.kind(f"warpsmith.quantize: {bad}") from None
    result = format.blank(weight)
    part: Any
    for part in itertools.product(*map(range, weight.shape[:-2]), row_parts(weight)):
        values = _rounding.grouped(weight.detach()[part], result.group_size)
        grid = format.grid(values, weight.dtype)
        levels = grid.nearest(values, _rounding.EVERY_GROUP)
        result.codes[part], result.groups[part] = grid.pack(levels, result.in_features)
    return result


def describe_unpacked(
    codes: Tensor, groups: Tensor, bits: int, group_size: int, depth: int, dtype: torch.dtype
) -> Output:
    check_format(bits, group_size)
    _checks.tensor("codes", codes)
    _checks.beside(codes, "groups", groups, promotes=True, first="codes")
    _checks.floating("dtype", dtype)
    shapes = stored_shapes(codes.shape[0] if codes.dim() else 0, depth, bits, group_size)
    for name, tensor, shape, kind in (
        (
            "codes",
            codes,
            shapes[0],
            FP8 if codes.dtype == FP8 and bits == 8 else integer_dtype(bits),
        ),
        ("groups", groups, shapes[1], torch.int32),
    ):
        if tensor.dtype != kind:
            raise BadArgument(RuntimeError, name, f"has dtype {tensor.dtype}", str(kind))
        if tuple(tensor.shape) != shape:
            raise _checks.bad_shape(name, tensor, f"{shape}, for {depth} weights a row")
    return Output((codes.shape[0], depth), dtype)


_DEQUANTIZE = Op(
    "_dequantize(Tensor codes, Tensor groups, int bits, int group_size, SymInt depth,"
    " ScalarType dtype, *, str? variant=None) -> Tensor",
    describe_unpacked,
    unpacked,
    {"unpacked": "a thread for each eight codes"},
    shown_as="dequantize",
)
