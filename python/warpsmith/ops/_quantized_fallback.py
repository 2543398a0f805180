"""Products with quantised weights without the GPU's kernels. No weight is ever unpacked whole."""

import ctypes
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._native import cpu
from . import _checks
from ._op import is_exporting_onnx
from ._rounding import FP8

# Weights that are unpacked at a time: on a CPU about its cache's worth.
_AT_ONCE = {True: 2**20, False: 2**24}
# A smaller weight is not worth compiling for.
_LEAST_FOR_COMPILED = 2**16
# By the dtype's bytes. Past these, PyTorch's product on unpacked rows is faster than ours.
_MANY_ROWS = {4: 16, 2: 32}


def _as_float(bits: Tensor, exponent_bits: int, fraction_bits: int) -> Tensor:
    """By arithmetic, since ONNX cannot read bits as another type. `bits` is not negative."""
    exponent = bits // 2**fraction_bits % 2**exponent_bits
    fraction = (bits % 2**fraction_bits + 2**fraction_bits * (exponent > 0)) * 2.0**-fraction_bits
    size = fraction * 2.0 ** (exponent.clamp(min=1) - (2.0 ** (exponent_bits - 1) - 1))
    return size.where(bits < 2 ** (exponent_bits + fraction_bits), -size)


def _scales_and_zeros(words: Tensor) -> tuple[Tensor, Tensor]:
    """In float32. A negative word's scale is float16."""
    if is_exporting_onnx():
        lower, upper = words % 65536, words // 65536 % 32768
        scales = _as_float(lower, 8, 7).where(words >= 0, _as_float(lower, 5, 10))
        return scales, _as_float(upper, 8, 7)
    lower = words.to(torch.int16)
    scales = lower.view(torch.bfloat16).float().where(words >= 0, lower.view(torch.float16))
    return scales, (words & 0x7FFF0000).view(torch.float32)


def _nibbles(words: Tensor) -> Tensor:
    """The inverse of pack_codes."""
    if is_exporting_onnx():  # which cannot shift signed numbers
        halves = torch.stack([words % 65536, words // 65536 % 65536], 2)
        units = halves.view(len(words), words.shape[1] // 4, 8)
        return torch.stack([units // 16**nibble % 16 for nibble in range(4)], 2).flatten(1)
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=words.device).view(2, 4).T
    units = words.unflatten(1, (words.shape[1] // 4, 1, 4, 1))
    return ((units >> shifts[:, None]).to(torch.uint8) & 15).flatten(1)


def unpacked(
    codes: Tensor, groups: Tensor, bits: int, group_size: int, depth: int, dtype: torch.dtype
) -> Tensor:
    is_fp8 = codes.dtype == FP8
    if is_fp8:
        codes = codes.float()
    elif bits == 4:
        codes = _nibbles(codes)
    size = min(group_size, codes.shape[1])
    codes = F.pad(codes, (0, groups.shape[1] * size - codes.shape[1]))
    codes = codes.unflatten(1, (groups.shape[1], size))
    if is_fp8:
        weights = codes * groups.view(torch.float32)[..., None]
    else:
        scales, zeros = _scales_and_zeros(groups)
        weights = (codes - zeros[..., None]) * scales[..., None]
    return weights.flatten(1)[:, :depth].to(dtype)


class Codes(NamedTuple):
    codes: Tensor
    groups: Tensor
    bits: int
    group_size: int
    depth: int

    def _compiled(self) -> ctypes.CDLL | None:
        codes, groups = self.codes, self.groups
        is_dense = codes.is_contiguous() and groups.is_contiguous()
        if self.depth % 8 or codes.shape[0] * self.depth < _LEAST_FOR_COMPILED or not is_dense:
            return None
        is_real = _checks.is_readable(codes) and _checks.is_readable(groups)
        return cpu.library(torch.backends.cpu.get_cpu_capability()) if is_real else None

    def _rows(self, first: int, count: int) -> cpu.Weight:
        row_bytes, row_groups = self.codes.shape[1] * self.codes.itemsize, self.groups.shape[1]
        codes = self.codes.data_ptr() + first * row_bytes
        groups = self.groups.data_ptr() + first * row_groups * 4
        size = min(self.group_size, self.depth)
        is_fp8 = self.codes.dtype == FP8
        return cpu.Weight(codes, groups, count, row_bytes, row_groups, self.bits, size, is_fp8)

    def _blocks(self, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        """Each holds until the next."""
        rows, compiled = self.codes.shape[0], self._compiled()
        step = max(_AT_ONCE[self.codes.is_cpu] // max(self.depth, 1), 64)
        shape = (min(step, rows) if compiled else 0, self.depth)
        block = self.codes.new_empty(shape, dtype=torch.float32)
        for first in range(0, rows, step):
            part, count = slice(first, first + step), min(step, rows - first)
            if compiled is None:
                yield part, unpacked(self.codes[part], self.groups[part], *self[2:], dtype)
                continue
            threads = torch.get_num_threads()
            compiled.warpsmith_unpack(
                self._rows(first, count), self.depth, block.data_ptr(), threads
            )
            yield part, block[:count].to(dtype)

    def times(self, input: Tensor, bias: Tensor | None) -> Tensor:
        """`input @ weight.T + bias`, of a matrix."""
        count, rows = input.shape[0], self.codes.shape[0]
        is_few = count <= _MANY_ROWS.get(input.dtype.itemsize, -1) and _checks.is_readable(input)
        if is_few and (compiled := self._compiled()):
            wide, threads = input.float().resolve_neg().contiguous(), torch.get_num_threads()
            output, whole = wide.new_empty(count, rows), self._rows(0, rows)
            compiled.warpsmith_multiply(
                whole, self.depth, wide.data_ptr(), count, output.data_ptr(), threads
            )
            return (output if bias is None else output.add_(bias)).to(input.dtype)
        output = input.new_empty(count, rows)
        for part, block in self._blocks(input.dtype):
            output[:, part] = F.linear(input, block, None if bias is None else bias[part])
        return output

    def transposed_times(self, grad: Tensor) -> Tensor:
        """`grad @ weight`"""
        wide = torch.promote_types(grad.dtype, torch.float32)
        total = grad.new_zeros(grad.shape[0], self.depth, dtype=wide)
        for part, block in self._blocks(wide):
            total.addmm_(grad[:, part].to(wide), block)
        return total.to(grad.dtype)


class _Product(torch.autograd.Function):
    """With the weight or its transpose. Each is the other's gradient."""

    @staticmethod
    def forward(
        context: Any, input: Tensor, bias: Tensor | None, is_transposed: bool, *weight: Any
    ) -> Tensor:
        context.save_for_backward(*weight[:2])
        context.format, context.is_transposed = weight[2:], is_transposed
        return _multiply(input, bias, is_transposed, Codes(*weight))

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        weight, wanted = (*context.saved_tensors, *context.format), context.needs_input_grad
        of_input = (
            _Product.apply(grad, None, not context.is_transposed, *weight) if wanted[0] else None
        )
        return of_input, grad.sum(0) if wanted[1] else None, *[None] * (1 + len(weight))


def _multiply(input: Tensor, bias: Tensor | None, is_transposed: bool, weight: Codes) -> Tensor:
    if _checks.is_autocast(input):
        with torch.autocast(input.device.type, enabled=False):
            return _multiply(input, bias, is_transposed, weight)
    return weight.transposed_times(input) if is_transposed else weight.times(input, bias)


def product(
    input: Tensor, codes: Tensor, groups: Tensor, bias: Tensor | None, bits: int, group_size: int
) -> Tensor:
    dtype, weight = (
        _checks.product_dtype(input),
        Codes(codes, groups, bits, group_size, input.shape[-1]),
    )
    rows = input.reshape(input.shape[:-1].numel(), weight.depth).to(dtype)
    bias = None if bias is None else bias.to(dtype)
    if torch.is_grad_enabled() and (
        rows.requires_grad or (bias is not None and bias.requires_grad)
    ):
        output = _Product.apply(rows, bias, False, *weight)
    else:
        output = _multiply(rows, bias, False, weight)
    return output.view(*input.shape[:-1], codes.shape[0])


def input_gradient(grad: Tensor, *arguments: Any) -> Tensor:
    """`grad @ weight + addend`, from the fields of `Codes` and the addend."""
    *weight, addend = arguments
    rows = grad.reshape(grad.shape[:-1].numel(), grad.shape[-1])
    output: Tensor = _Product.apply(rows, None, True, *weight).view(*grad.shape[:-1], weight[-1])
    return output if addend is None else output + addend
