"""Direct 2-D convolution, tuned where each channel has a filter of its own."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _checks
from ._checks import BadArgument
from ._op import Op
from ._outputs import Output
from ._pytorch_calls import takes_calls_of

Ints = int | Sequence[int]

_VARIANTS = {
    "naive": "one thread a result",
    "shared": "a tile and its halo in shared memory",
    "constant": "the filter in constant memory",
    "depthwise": "a patch of results and the filter in registers, with 16-byte copies",
}


@takes_calls_of(F.conv2d)
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    variant: str | None = None,
) -> Tensor:
    """As `F.conv2d`. The tuned kernel is depthwise: 3×3, 5×5 or 7×7, with a stride of 1 or 2."""
    if isinstance(padding, str):
        # Dynamo cannot trace the checks. It makes them when it meets the op.
        if not (torch.compiler.is_compiling() and _is_known(padding, stride)):
            CONV2D.outputs([input, weight, bias, stride, padding, dilation, groups, variant])
        top, left = _named_padding(padding, weight, _pair("dilation", dilation, 1))
        if top % 2 or left % 2:
            input = F.pad(input, (0, left % 2, 0, top % 2))
        padding = (top // 2, left // 2)
    return CONV2D.call(input, weight, bias, stride, padding, dilation, groups, variant)


def _is_known(padding: str, stride: Ints) -> bool:
    return padding == "valid" or (padding == "same" and _pair("stride", stride, 1) == (1, 1))


def _named_padding(name: str, weight: Tensor, dilation: Sequence[int]) -> list[int]:
    """On both sides of each axis together."""
    sides = zip(weight.shape[2:], dilation, strict=True)
    return [(taps - 1) * step if name == "same" else 0 for taps, step in sides]


def _pair(name: str, value: Any, least: int) -> tuple[int, int]:
    listed = value if isinstance(value, list | tuple) else [value]
    for entry in listed:
        _checks.instance(name, entry, (numbers.Integral, torch.SymInt), "an integer, or two")
    if len(listed) not in (1, 2) or min(listed) < least:
        wanted = f"one or two integers of {least} or more"
        came = listed[0] if len(listed) == 1 else value
        raise BadArgument(RuntimeError, name, f"is {came}", wanted)
    return listed[0], listed[-1]


def _is_channels_last(tensor: Tensor) -> bool:
    if tensor.dim() != 4 or tensor.is_contiguous():
        return False
    return tensor.shape[1] > 1 and tensor.stride(1) == 1


def _images(shape: Sequence[int], input: Tensor, weight: Tensor) -> Output:
    is_last = len(shape) == 4 and (_is_channels_last(input) or _is_channels_last(weight))
    return Output(shape, _checks.product_dtype(input), (0, 2, 3, 1) if is_last else None)


def _check_tensors(input: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> None:
    _checks.tensor("input", input)
    _checks.beside(input, "weight", weight)
    _checks.instance("groups", groups, (numbers.Integral, torch.SymInt), "an integer")
    if input.dim() not in (3, 4):
        raise _checks.bad_shape("input", input, "[N, C, H, W] or [C, H, W]")
    if weight.dim() != 4 or 0 in (weight.shape[0], *weight.shape[2:]):
        raise _checks.bad_shape("weight", weight, "[outputs, inputs of a group, height, width]")
    if groups < 1 or weight.shape[0] % groups:
        wanted = f"a divisor of `weight`'s {weight.shape[0]} outputs"
        raise BadArgument(RuntimeError, "groups", f"is {groups}", wanted)
    if input.shape[-3] != (channels := weight.shape[1] * groups):
        wanted = f"{channels} channels, for `weight` {tuple(weight.shape)} in {groups} groups"
        raise _checks.bad_shape("input", input, wanted)
    if bias is not None:
        _checks.beside(input, "bias", bias)
        if bias.shape != weight.shape[:1]:
            raise _checks.bad_shape("bias", bias, f"({weight.shape[0]},)")


def _describe(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    groups: int,
) -> Output:
    _check_tensors(input, weight, bias, groups)
    strides, dilations = _pair("stride", stride, 1), _pair("dilation", dilation, 1)
    if not isinstance(padding, str):
        added = [2 * side for side in _pair("padding", padding, 0)]
    elif _is_known(padding, stride):
        added = _named_padding(padding, weight, dilations)
    else:
        wanted = "integers, 'valid', or with a stride of 1 'same'"
        raise BadArgument(RuntimeError, "padding", f"is {padding!r}", wanted)

    sizes = []
    for axis, size in enumerate(input.shape[-2:]):
        reach = (weight.shape[2 + axis] - 1) * dilations[axis] + 1
        if size + added[axis] < reach or (size == 0 and 0 not in input.shape[:-2]):
            wanted = f"images that hold `weight`, {tuple(weight.shape)}, once they are padded"
            raise _checks.bad_shape("input", input, wanted)
        sizes.append((size + added[axis] - reach) // strides[axis] + 1)
    # As in PyTorch, no channels in give none out.
    channels = weight.shape[0] if input.shape[-3] > 0 else 0
    return _images((*input.shape[:-3], channels, *sizes), input, weight)


def _reference(input: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    # Under vmap, PyTorch takes a list of one number to mean one spatial dimension.
    single = (each[0] if isinstance(each, list) and len(each) == 1 else each for each in geometry)
    return F.conv2d(input, weight, bias, *single)


def _gradient(place: int, grad: Tensor, input: Tensor, weight: Tensor, *geometry: Any) -> Tensor:
    if input.dim() == 3:
        result = _gradient(place, grad[None], input[None], weight, *geometry)
        return result[0] if place == 0 else result
    stride, padding, dilation, groups = geometry
    pairs = [(values[0], values[-1]) for values in (stride, padding, dilation)]
    wanted = (place == 0, place == 1, False)
    # Autograd must not take the tensor whose gradient this is for something that it depends on.
    operands = (input.detach(), weight) if place == 0 else (input, weight.detach())
    return torch.ops.aten.convolution_backward(
        grad, *operands, None, *pairs, False, (0, 0), groups, wanted
    )[place]


CONV2D = Op(
    "conv2d(Tensor input, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0,"
    " int[2] dilation=1, int groups=1, *, str? variant=None) -> Tensor",
    _describe,
    _reference,
    _VARIANTS,
)

_GRADIENT = (
    "(Tensor grad, Tensor input, Tensor weight, int[2] stride, int[2] padding, int[2] dilation,"
    " int groups, *, str? variant=None) -> Tensor"
)
Op(
    f"_conv2d_input_backward{_GRADIENT}",
    lambda grad, input, weight, *_: _images(input.shape, input, weight)._replace(dtype=input.dtype),
    lambda *arguments: _gradient(0, *arguments),
    _VARIANTS,
)
Op(
    f"_conv2d_weight_backward{_GRADIENT}",
    lambda grad, input, weight, *_: Output(weight.shape, weight.dtype),
    lambda *arguments: _gradient(1, *arguments),
    _VARIANTS,
)
