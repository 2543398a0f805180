"""Weights of 4 or 8 bits, and products with them. docs/quantization.md has the layout."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _checks
from ._checks import BadArgument
from ._op import Op
from ._outputs import Output
from ._quantized_fallback import product, unpacked

_ROW_MULTIPLE = 32
# Bounds the float32 copies that quantising makes.
_WEIGHTS_AT_ONCE = 2**24
# A group's range is tried at each of these shares of its full width.
_CLIPPINGS = {4: (1.0, 0.975, 0.95, 0.925, 0.9, 0.85), 8: (1.0,)}

VARIANTS = {
    "unpacked": "writes the weight out, for `linear`: many rows, float32, any group size",
    "streaming": "unpacks in registers, at the speed at which the codes are read (16 bits)",
}


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A matrix whose weights are `(code - zero) * scale`, with a scale and a zero for each group.

    `codes` is uint8. `groups` is int32, so that no change of a model's dtype rounds it.
    """

    codes: Tensor
    groups: Tensor
    bits: int
    group_size: int
    in_features: int
    dtype: torch.dtype  # of the weight that it was made from

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.codes.shape[0], self.in_features))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.groups.nbytes

    def to(self, device: torch.device | str | int) -> "QuantizedWeight":
        device = torch.device(device)
        return replace(self, codes=self.codes.to(device), groups=self.groups.to(device))

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The matrix that this stands for. In float32 it is exact."""
        format = self.bits, self.group_size, self.in_features
        return _DEQUANTIZE.call(self.codes, self.groups, *format, dtype or self.dtype, None)


torch.export.register_dataclass(QuantizedWeight, serialized_type_name="warpsmith.QuantizedWeight")


def stored_shapes(
    out_features: int, in_features: int, bits: int, group_size: int
) -> tuple[tuple[int, int], tuple[int, int]]:
    """Of the codes, and of the groups."""
    padded = (in_features + _ROW_MULTIPLE - 1) // _ROW_MULTIPLE * _ROW_MULTIPLE
    groups = (in_features + group_size - 1) // group_size
    return (out_features, padded * bits // 8), (out_features, groups)


def check_format(bits: int, group_size: int) -> None:
    for name, value in (("bits", bits), ("group_size", group_size)):
        _checks.instance(name, value, int, "an integer")
    if bits not in (4, 8):
        raise BadArgument(ValueError, "bits", f"is {bits}", "4 or 8")
    if group_size <= 0 or group_size % 8 != 0:
        raise BadArgument(ValueError, "group_size", f"is {group_size}", "a positive multiple of 8")


def check_weight(name: str, weight: Tensor) -> None:
    _checks.tensor(name, weight)
    _checks.floating(name, weight.dtype)
    if weight.dim() != 2:
        raise _checks.bad_shape(name, weight, "[out_features, in_features]")
    if weight.numel() and not weight.is_meta:
        low, high = weight.detach().aminmax()
        if not max(-float(low), float(high)) < 2.0**120 or bool(low.isnan()):
            raise BadArgument(ValueError, name, "holds NaN or infinity", "numbers below 2**120")


def quantize(weight: Tensor, bits: int = 4, group_size: int = 128) -> QuantizedWeight:
    """Rounds `[out_features, in_features]` to `bits` bits, in groups along each row.

    A row's last group may be short. At 4 bits a group's outliers are clipped where that lowers its
    squared error. It waits for the GPU, to refuse a weight that is not finite.
    """
    try:
        check_format(bits, group_size)
        check_weight("weight", weight)
    except BadArgument as bad:
        raise bad.kind(f"warpsmith.quantize: {bad}") from None
    rows, depth = weight.shape
    shapes = stored_shapes(rows, depth, bits, group_size)
    codes = weight.new_zeros(shapes[0], dtype=torch.uint8)
    groups = weight.new_zeros(shapes[1], dtype=torch.int32)
    step = max(1, _WEIGHTS_AT_ONCE // max(depth, 1))
    for start in range(0, rows if depth else 0, step):
        part = slice(start, start + step)
        codes[part], groups[part] = _quantize_rows(weight.detach()[part], bits, group_size)
    return QuantizedWeight(codes, groups, bits, group_size, depth, weight.dtype)


def _quantize_rows(weight: Tensor, bits: int, group_size: int) -> tuple[Tensor, Tensor]:
    depth, top = weight.shape[1], 2**bits - 1
    size, largest = min(group_size, depth), min(torch.finfo(weight.dtype).max, 2.0**127)
    values = F.pad(weight.float(), (0, -depth % size)).unflatten(1, (-1, size))
    # The range holds 0, so that a weight of 0 stays 0.
    low, high = values.amin(2, True).clamp(max=0), values.amax(2, True).clamp(min=0)

    def rounded(scale: Tensor, zero: Tensor) -> Tensor:
        # Rounding up must not leave the weight's dtype.
        most = (largest / scale).floor()
        return ((values / scale).round_().clamp_(-most, most) + zero).clamp_(0, top)

    best = None
    for share in _CLIPPINGS[bits]:
        # A little more, so that rounding to bfloat16 does not narrow the range.
        scale = ((high - low) * (share * (1 + 2**-8) / top)).clamp(min=2.0**-126).bfloat16().float()
        zero = (-low * share / scale).round().clamp(0, top).abs()
        error = (rounded(scale, zero) - zero).mul_(scale).sub_(values)
        error = error.div_((high - low).clamp(min=2.0**-126)).square_().sum(2, True)
        tried = torch.stack([scale, zero, error])
        best = tried if best is None else tried.where(error < best[2], best)
    assert best is not None
    codes = rounded(best[0], best[1]).to(torch.uint8).flatten(1)[:, :depth]
    codes = F.pad(codes, (0, -depth % _ROW_MULTIPLE))
    scale_bits, zero_bits = best[:2, ..., 0].view(torch.int32)
    packed = codes if bits == 8 else codes[:, 0::2] | codes[:, 1::2] << 4
    return packed, scale_bits >> 16 | zero_bits


def quantized_linear(
    input: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None = None,
    *,
    variant: str | None = None,
) -> Tensor:
    """`input @ weight.dequantize().T + bias`, in the input's dtype. The input and the bias have
    gradients.
    """
    return QUANTIZED_LINEAR.call(*linear_arguments(input, weight, bias, variant=variant))


def linear_arguments(
    input: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None = None,
    *,
    variant: str | None = None,
) -> list[object]:
    if not isinstance(weight, QuantizedWeight):
        came = f"is of type {type(weight).__name__}; wanted the result of warpsmith.quantize"
        raise TypeError(f"warpsmith.quantized_linear: `weight` {came}")
    if isinstance(input, Tensor) and (input.dim() == 0 or input.shape[-1] != weight.in_features):
        wanted = f"{weight.in_features} columns, to multiply `weight`, {tuple(weight.shape)}"
        raise RuntimeError(
            f"warpsmith.quantized_linear: {_checks.bad_shape('input', input, wanted)}"
        )
    return [input, weight.codes, weight.groups, bias, weight.bits, weight.group_size, variant]


def _describe_unpacked(
    codes: Tensor, groups: Tensor, bits: int, group_size: int, depth: int, dtype: torch.dtype
) -> Output:
    check_format(bits, group_size)
    _checks.tensor("codes", codes)
    _checks.beside(codes, "groups", groups, promotes=True, first="codes")
    _checks.floating("dtype", dtype)
    shapes = stored_shapes(codes.shape[0] if codes.dim() else 0, depth, bits, group_size)
    for name, tensor, shape, kind in (
        ("codes", codes, shapes[0], torch.uint8),
        ("groups", groups, shapes[1], torch.int32),
    ):
        if tensor.dtype != kind:
            raise BadArgument(RuntimeError, name, f"has dtype {tensor.dtype}", str(kind))
        if tuple(tensor.shape) != shape:
            raise _checks.bad_shape(name, tensor, f"{shape}, for {depth} weights a row")
    return Output((codes.shape[0], depth), dtype)


def _describe(
    input: Tensor, codes: Tensor, groups: Tensor, bias: Tensor | None, bits: int, group_size: int
) -> Output:
    _checks.tensor("input", input)
    _checks.floating("input", input.dtype)
    _checks.beside(input, "weight", codes, promotes=True)
    if input.dim() == 0:
        raise _checks.bad_shape("input", input, "at least one dimension")
    _describe_unpacked(codes, groups, bits, group_size, input.shape[-1], input.dtype)
    if bias is not None:
        _checks.beside(input, "bias", bias)
        if tuple(bias.shape) != (codes.shape[0],):
            raise _checks.bad_shape("bias", bias, f"({codes.shape[0]},)")
    return Output((*input.shape[:-1], codes.shape[0]), _checks.product_dtype(input))


def _reference(
    input: Tensor, codes: Tensor, groups: Tensor, bias: Tensor | None, bits: int, group_size: int
) -> Tensor:
    dtype = _checks.product_dtype(input)
    return F.linear(input, unpacked(codes, groups, bits, group_size, input.shape[-1], dtype), bias)


QUANTIZED_LINEAR = Op(
    "quantized_linear(Tensor input, Tensor codes, Tensor groups, Tensor? bias, int bits,"
    " int group_size, *, str? variant=None) -> Tensor",
    _describe,
    _reference,
    VARIANTS,
    low_memory=product,
)
_DEQUANTIZE = Op(
    "_dequantize(Tensor codes, Tensor groups, int bits, int group_size, SymInt depth,"
    " ScalarType dtype, *, str? variant=None) -> Tensor",
    _describe_unpacked,
    unpacked,
    {"unpacked": VARIANTS["unpacked"]},
    shown_as="dequantize",
)
