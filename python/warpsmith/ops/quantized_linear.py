"""Products with quantised weights."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from . import _checks
from ._checks import BadArgument
from ._op import Op
from ._outputs import Output
from ._quantized_fallback import input_gradient, product, unpacked
from .elementwise import ACTIVATIONS, check_activation
from .quantized import QuantizedWeight, describe_unpacked

VARIANTS = {
    "unpacked": "writes the weight out, for `linear`: float32, and any group size",
    "streaming": "a few rows, at the speed at which the codes are read (16 bits)",
    "mma": "tiles whose weights are unpacked in registers, for mma.sync (16 bits)",
    "wgmma": "the same for wgmma, fed by TMA (integer codes; Hopper)",
    "fp8_mma": "rounds the input to fp8 too, for mma.sync (fp8 codes; Ada and later)",
    "fp8_wgmma": "the same for wgmma (Hopper)",
}


def quantized_linear(
    input: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """As `linear`, with `weight.dequantize()` in the input's dtype. All but the weight have
    gradients.

    Where the GPU has fp8 products, an fp8 weight has an input of more than a few rows rounded to
    fp8 too, with a scale for each row or for each 1×128.
    """
    arguments = linear_arguments(
        input, weight, bias, activation=activation, residual=residual, variant=variant
    )
    return QUANTIZED_LINEAR.call(*arguments)


def linear_arguments(
    input: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None = None,
    *,
    activation: Any = None,
    residual: Any = None,
    up: QuantizedWeight | None = None,
    variant: Any = None,
) -> list[object]:
    """With `up`, which is like the weight, they are those of `gated_linear`."""
    op, name = ("quantized_linear", "weight") if up is None else ("gated_linear", "gate_weight")
    if not isinstance(weight, QuantizedWeight):
        came = f"is of type {type(weight).__name__}; wanted the result of warpsmith.quantize"
        raise TypeError(f"warpsmith.{op}: `{name}` {came}")
    if isinstance(weight.codes, Tensor) and weight.codes.dim() != 2:
        raise RuntimeError(f"warpsmith.{op}: `{name}` is {tuple(weight.shape)}; wanted one matrix")
    if isinstance(input, Tensor) and (input.dim() == 0 or input.shape[-1] != weight.in_features):
        wanted = f"{weight.in_features} columns, to multiply `{name}`, {tuple(weight.shape)}"
        raise RuntimeError(f"warpsmith.{op}: {_checks.bad_shape('input', input, wanted)}")
    if weight.order is not None and isinstance(input, Tensor) and input.device == weight.device:
        input = input.index_select(-1, weight.order)
    ups = (None, None) if up is None else (up.codes, up.groups)
    format = weight.bits, weight.group_size
    return [input, weight.codes, weight.groups, bias, *format, activation, residual, *ups, variant]


def _describe(
    input: Tensor, codes: Tensor, groups: Tensor, bias: Tensor | None, *rest: Any
) -> Output:
    bits, group_size, activation, residual, up_codes, up_groups = rest
    is_gated = up_codes is not None or up_groups is not None
    _checks.tensor("input", input)
    _checks.floating("input", input.dtype)
    _checks.beside(input, "weight", codes, promotes=True)
    if input.dim() == 0:
        raise _checks.bad_shape("input", input, "at least one dimension")
    describe_unpacked(codes, groups, bits, group_size, input.shape[-1], input.dtype)
    check_activation(activation, optional=not is_gated)
    if bias is not None:
        _checks.beside(input, "bias", bias)
        if tuple(bias.shape) != (codes.shape[0],):
            raise _checks.bad_shape("bias", bias, f"({codes.shape[0]},)")
    if is_gated:
        _checks.beside(input, "up_weight", up_codes, promotes=True)
        describe_unpacked(up_codes, up_groups, bits, group_size, input.shape[-1], input.dtype)
        if up_codes.shape != codes.shape or bias is not None or residual is not None:
            wanted = f"that of `gate_weight`, which has {codes.shape[0]}"
            raise BadArgument(RuntimeError, "up_weight", f"has {up_codes.shape[0]} rows", wanted)
    shape = (*input.shape[:-1], codes.shape[0])
    return Output(shape, _checks.dtype_with_residual(input, residual, shape))


def _with_epilogue(multiply: Any) -> Any:
    def run(input: Tensor, codes: Tensor, groups: Tensor, bias: Any, *rest: Any) -> Tensor:
        bits, group_size, activation, residual, *up = rest
        output = multiply(input, codes, groups, bias, bits, group_size)
        output = output if activation is None else ACTIVATIONS[activation](output)
        output = output if up[0] is None else output * multiply(input, *up, None, bits, group_size)
        return output if residual is None else output + residual

    return run


def _unpacking_product(
    input: Tensor, codes: Tensor, groups: Tensor, bias: Tensor | None, bits: int, group_size: int
) -> Tensor:
    dtype = _checks.product_dtype(input)
    return F.linear(input, unpacked(codes, groups, bits, group_size, input.shape[-1], dtype), bias)


def _input_gradient(grad: Tensor, *arguments: Any) -> Tensor:
    *weight, addend = arguments
    output = grad @ unpacked(*weight, grad.dtype)  # type: ignore[call-arg]
    return output if addend is None else output + addend


QUANTIZED_LINEAR = Op(
    "quantized_linear(Tensor input, Tensor codes, Tensor groups, Tensor? bias, int bits,"
    " int group_size, str? activation=None, Tensor? residual=None, Tensor? up_codes=None,"
    " Tensor? up_groups=None, *, str? variant=None) -> Tensor",
    _describe,
    _with_epilogue(_unpacking_product),
    VARIANTS,
    shown_as=lambda *arguments: "quantized_linear" if arguments[-1] is None else "gated_linear",
    low_memory=_with_epilogue(product),
)
QUANTIZED_BACKWARD = Op(
    "_quantized_linear_backward(Tensor grad, Tensor codes, Tensor groups, int bits, int group_size,"
    " SymInt depth, Tensor? addend, *, str? variant=None) -> Tensor",
    lambda grad, *rest: Output((*grad.shape[:-1], rest[-2]), grad.dtype),
    _input_gradient,
    VARIANTS,
    low_memory=input_gradient,
)
