"""How the kernel of `jit.elementwise` finds each input's elements. See csrc/jit/elementwise.cuh."""

import ctypes
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

C_TYPES = {torch.float32: "float", torch.float16: "Half", torch.bfloat16: "BFloat16"}
_MAX_AXES = 8  # as in core/indexer.h


class Axis(NamedTuple):
    size: int
    stride: int


class Input(NamedTuple):
    """A C++ type and a value of it. `owner` keeps a copy alive until the launch."""

    type: str
    value: bytes
    owner: Tensor | None = None


def axes_of(tensor: Tensor, order: Sequence[int]) -> list[Axis]:
    """Fastest first, with neighbours that follow each other in memory as one."""
    axes: list[Axis] = []
    sizes, strides = tensor.shape, tensor.stride()
    for dim in reversed(order):
        if sizes[dim] == 1:
            continue
        if axes and strides[dim] == axes[-1].size * axes[-1].stride:
            axes[-1] = Axis(axes[-1].size * sizes[dim], axes[-1].stride)
        else:
            axes.append(Axis(sizes[dim], strides[dim]))
    return axes or [Axis(1, 1)]


def _divisor(value: int) -> bytes:
    """A Divisor of core/indexer.h."""
    shift = (value - 1).bit_length()
    return struct.pack("qQI4x", value, (((1 << shift) - value) << 64) // value + 1, shift)


def indexer(axes: Sequence[Axis]) -> bytes:
    """An Indexer of core/indexer.h."""
    inner = [*axes[:-1], *[Axis(1, 0)] * (_MAX_AXES - len(axes))]
    return b"".join(
        [
            struct.pack("i4xq", len(axes) - 1, axes[-1].stride),
            *(_divisor(axis.size) for axis in inner),
            *(struct.pack("q", axis.stride) for axis in inner),
        ]
    )


def describe_input(tensor: Tensor, order: Sequence[int], width: int) -> Input:
    """`tensor` has the output's shape, which is walked in `order`, `width` elements a thread."""
    axes = axes_of(tensor, order)
    if len(axes) > _MAX_AXES:
        return describe_input(tensor.permute(*order).contiguous(), range(len(order)), width)
    element, address = C_TYPES[tensor.dtype], struct.pack("Q", tensor.data_ptr())
    run, others = axes[0], axes[1:]
    is_aligned = run.stride == 1 and tensor.data_ptr() % (width * tensor.element_size()) == 0
    if is_aligned and not others:
        return Input(f"Dense<{element}>", address, tensor)
    stays_in_run = run.size % width == 0 or not others
    if stays_in_run and run.stride == 0:
        fit = "kRepeated"
    elif stays_in_run and is_aligned and all(axis.stride % width == 0 for axis in others):
        fit = "kAligned"
    else:
        fit = "kNone"
    return Input(f"Indexed<{element}, VectorFit::{fit}>", address + indexer(axes), tensor)


def describe_number(value: float) -> Input:
    # Unlike struct, ctypes rounds what is too large to infinity, as PyTorch does.
    return Input("Number", bytes(ctypes.c_float(value)))
