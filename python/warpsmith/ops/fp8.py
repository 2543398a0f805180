"""The private ops of fp8 products: rounding a matrix, and multiplying rounded ones.

csrc/kernels/quantized/to_fp8.h has the rule of the rounding.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ._op import Op
from ._outputs import Output
from ._rounding import FP8, FP8_BLOCK, LARGEST_FP8, LEAST_SCALE, ROW_MULTIPLE, grouped, pack_codes
from .decoding import Norm
from .elementwise import ACTIVATIONS, GATE_BACKWARD
from .quantized import QuantizedWeight


class Fp8(NamedTuple):
    """A matrix whose rows are padded with zeros. It has a scale for each row or for each 1×128."""

    codes: Tensor
    scales: Tensor

    @staticmethod
    def of(weight: QuantizedWeight) -> "Fp8":
        return Fp8(weight.codes, weight.groups.view(torch.float32))

    def values(self, dtype: torch.dtype) -> Tensor:
        size = FP8_BLOCK if self.scales.shape[1] > 1 else self.codes.shape[1]
        scales = self.scales.repeat_interleave(size, 1)[:, : self.codes.shape[1]]
        return self.codes.to(dtype) * scales.to(dtype)


class Source(NamedTuple):
    """What is rounded. One matrix stands for itself, perhaps normalised. Two stand for
    `activation(first) * second`, and three for `activation'(first) * second * third`.
    """

    inputs: Sequence[Tensor]
    activation: str = "silu"
    norm: Norm = Norm()

    def matrix(self) -> Tensor:
        first, *others = self.inputs
        if not others:
            return self.norm.of(first)
        wide = [x.float() for x in self.inputs]
        if len(others) == 1:
            return (ACTIVATIONS[self.activation](wide[0]) * wide[1]).to(first.dtype)
        return GATE_BACKWARD.reference(wide[2], *wide[:2], self.activation)[0].to(first.dtype)


def to_fp8(source: Source, scaling: str, transposed_scaling: str | None = None) -> tuple[Fp8, Fp8]:
    """The matrix and, if it has a scaling, its transpose. A scale belongs to a "row", to a "run" of
    1×128, or to a "block" of 128×128.
    """
    parts = TO_FP8.call(*source[:2], *source.norm, scaling, transposed_scaling, None)
    return Fp8(parts[0], parts[1].T), Fp8(parts[2], parts[3].T)


def fp8_linear(
    input: Fp8,
    weights: Sequence[Fp8],
    dtype: torch.dtype,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """As `linear` or, with two weights, `gated_linear`. Scales by run need weights in blocks."""
    parts = [part for matrix in (input, *weights) for part in matrix]
    return FP8_LINEAR.call(parts, bias, activation, residual, dtype, None)


def _rounded(matrix: Tensor, scaling: str) -> tuple[Tensor, Tensor]:
    rows, depth = matrix.shape
    values = grouped(matrix, depth if scaling == "row" else FP8_BLOCK)
    largest = values.abs().amax(2)
    if scaling == "block":
        blocks = F.pad(largest, (0, 0, 0, -rows % FP8_BLOCK)).unflatten(0, (-1, FP8_BLOCK))
        largest = blocks.amax(1).repeat_interleave(FP8_BLOCK, 0)[:rows]
    scales = (largest * (1 / LARGEST_FP8)).clamp(min=LEAST_SCALE)
    levels = (values * scales.reciprocal()[..., None]).clamp(-LARGEST_FP8, LARGEST_FP8)
    return pack_codes(levels.flatten(1)[:, :depth].to(FP8), 8), scales.T


def _to_fp8(inputs: Sequence[Tensor], activation: str, *rest: Any) -> tuple[Tensor, ...]:
    matrix, (scaling, transposed) = Source(inputs, activation, Norm(*rest[:3])).matrix(), rest[3:]
    if transposed is not None:
        return *_rounded(matrix, scaling), *_rounded(matrix.T, transposed)
    nothing = (x.empty(matrix.device) for x in _stored(0, 0, "run"))
    return *_rounded(matrix, scaling), *nothing


def _stored(rows: int, depth: int, scaling: str) -> list[Output]:
    runs = 1 if scaling == "row" else (depth + FP8_BLOCK - 1) // FP8_BLOCK
    padded = (depth + ROW_MULTIPLE - 1) // ROW_MULTIPLE * ROW_MULTIPLE
    return [Output((rows, padded), FP8), Output((runs, rows), torch.float32)]


def _describe_rounding(inputs: Sequence[Tensor], *rest: Any) -> list[Output]:
    (rows, depth), (scaling, transposed) = inputs[0].shape, rest[-2:]
    other = _stored(0, 0, "run") if transposed is None else _stored(depth, rows, transposed)
    return _stored(rows, depth, scaling) + other


def _fp8_linear(
    parts: Sequence[Tensor], bias: Any, activation: str | None, residual: Any, dtype: torch.dtype
) -> Tensor:
    wide = torch.promote_types(dtype, torch.float32)
    input, *weights = (Fp8(*x).values(wide) for x in zip(parts[::2], parts[1::2], strict=True))
    with torch.autocast(input.device.type, enabled=False):
        output, *ups = (
            F.linear(input, x, None if bias is None else bias.to(wide)) for x in weights
        )
    output = output if activation is None else ACTIVATIONS[activation](output)
    output = output * ups[0] if ups else output
    return (output if residual is None else output + residual).to(dtype)


TO_FP8 = Op(
    "_to_fp8(Tensor[] inputs, str activation, Tensor? norm_weight, float norm_offset, float eps,"
    " str scaling, str? transposed_scaling, *, str? variant=None)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _describe_rounding,
    _to_fp8,
    {"rows": "a block for each row", "tiles": "a block for each 128 x 128, and their transpose"},
)
FP8_LINEAR = Op(
    "_fp8_linear(Tensor[] matrices, Tensor? bias, str? activation, Tensor? residual,"
    " ScalarType dtype, *, str? variant=None) -> Tensor",
    lambda parts, *rest: Output((parts[0].shape[0], parts[2].shape[0]), rest[-1]),
    _fp8_linear,
    {"fp8_mma": "through mma.sync (Ada and later)", "fp8_wgmma": "through TMA and wgmma (Hopper)"},
)
