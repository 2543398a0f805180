"""How the kernel of `jit.elementwise` finds each input's elements. See csrc/jit/elementwise.cuh."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops._outputs import Output

C_TYPES = {torch.float32: "float", torch.float16: "Half", torch.bfloat16: "BFloat16"}
VECTOR_BYTES = 16  # as in core/portable.h
_MAX_AXES = 8  # as in core/indexer.h


class Axis(NamedTuple):
    size: int
    stride: int


class Reader(NamedTuple):
    """A C++ type. A value of it is the tensor's address, followed by `rest`."""

    type: str
    rest: bytes = b""


NUMBER = Reader("Number")


def axes_of(tensor: Tensor, like: Output) -> list[Axis]:
    """In the output's order, fastest first, with those that follow each other in memory as one."""
    axes: list[Axis] = []
    sizes, strides = like.shape, tensor.expand(like.shape).stride()
    for dim in reversed(like.order or range(len(sizes))):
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


def with_few_axes(tensor: Tensor, like: Output) -> Tensor:
    """A copy that lies like the output, if an Indexer cannot walk the tensor itself."""
    if len(like.shape) <= _MAX_AXES or len(axes_of(tensor, like)) <= _MAX_AXES:
        return tensor
    return like._replace(dtype=tensor.dtype).empty(tensor.device).copy_(tensor)


def reader_for(tensor: Tensor, like: Output, width: int) -> Reader:
    """For a thread that takes `width` neighbours of the output."""
    axes, element = axes_of(tensor, like), C_TYPES[tensor.dtype]
    run, others = axes[0], axes[1:]
    is_aligned = run.stride == 1 and tensor.data_ptr() % (width * tensor.element_size()) == 0
    if is_aligned and not others:
        return Reader(f"Dense<{element}>")
    stays_in_run = run.size % width == 0 or not others
    if stays_in_run and run.stride == 0:
        fit = "kRepeated"
    elif stays_in_run and is_aligned and all(axis.stride % width == 0 for axis in others):
        fit = "kAligned"
    else:
        fit = "kNone"
    return Reader(f"Indexed<{element}, VectorFit::{fit}>", indexer(axes))
