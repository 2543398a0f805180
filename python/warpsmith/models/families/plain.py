"""The layers of `torch.nn`."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ... import nn as ours
from ...ops.convolution import conv2d
from ...ops.elementwise import gelu, silu
from ...ops.matmul import linear
from ...ops.softmax import log_softmax, softmax
from .._parts import activate, activation_of
from .._rules import Rule

# cuDNN's tensor-core kernels want more channels than an image has.
_MOST_IMAGE_CHANNELS = 4


normalise_layer: Callable[[Any, Tensor], Tensor] = ours.LayerNorm.forward


def _gelu(self: nn.GELU, input: Tensor) -> Tensor:
    return gelu(input, self.approximate)


def _silu(self: nn.SiLU, input: Tensor) -> Tensor:
    return nn.SiLU.forward(self, input) if self.inplace else silu(input)


def _softmax(self: nn.Softmax, input: Tensor) -> Tensor:
    return nn.Softmax.forward(self, input) if self.dim is None else softmax(input, self.dim)


def _log_softmax(self: nn.LogSoftmax, input: Tensor) -> Tensor:
    return nn.LogSoftmax.forward(self, input) if self.dim is None else log_softmax(input, self.dim)


def takes_patches(conv: nn.Conv2d) -> bool:
    return (
        conv.kernel_size == conv.stride
        and conv.kernel_size != (1, 1)
        and (conv.padding, conv.dilation, conv.groups) == ((0, 0), (1, 1), 1)
        and conv.in_channels <= _MOST_IMAGE_CHANNELS
    )


def embed_patches(conv: nn.Conv2d, images: Tensor) -> Tensor:
    """Such a convolution as one product. The result is channels-last."""
    height, width = conv.kernel_size
    rows, columns = images.shape[2] // height, images.shape[3] // width
    patches = images[..., : rows * height, : columns * width]
    patches = patches.unflatten(3, (columns, width)).unflatten(2, (rows, height))
    # Whichever order copies the longer runs.
    if images.is_contiguous():
        patches, weight = patches.permute(0, 2, 4, 1, 3, 5), conv.weight
    else:
        patches, weight = patches.permute(0, 2, 4, 3, 5, 1), conv.weight.permute(0, 2, 3, 1)
    return linear(patches.flatten(3), weight.flatten(1), conv.bias).permute(0, 3, 1, 2)


def has_patches(conv: nn.Conv2d, images: Tensor) -> bool:
    """Anything else is for PyTorch to take, or to refuse."""
    return (
        images.dim() == 4
        and images.shape[1] == conv.in_channels
        and images.shape[2] >= conv.kernel_size[0]
        and images.shape[3] >= conv.kernel_size[1]
    )


def _conv2d(self: nn.Conv2d, input: Tensor) -> Tensor:
    if self.groups > 1:
        return conv2d(
            input, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups
        )
    # The result must lie as PyTorch's would.
    is_channels_last = input.is_contiguous(memory_format=torch.channels_last)
    if is_channels_last and not input.is_contiguous() and has_patches(self, input):
        return embed_patches(self, input)
    return nn.Conv2d.forward(self, input)


def _conv2d_refusal(conv: nn.Conv2d) -> str | None:
    is_depthwise = 1 < conv.groups == conv.in_channels == conv.out_channels
    if conv.padding_mode == "zeros" and (is_depthwise or takes_patches(conv)):
        return None
    return "cuDNN is faster, except depthwise and on an image's patches"


def _sequential(self: nn.Sequential, input: Tensor) -> Tensor:
    layers, place = list(self), 0
    while place < len(layers):
        pair = layers[place : place + 2]
        if len(pair) == 2 and type(pair[0]) is nn.Linear and activation_of(pair[1]):
            input, place = activate(pair[0], pair[1], input), place + 2
        else:
            input, place = pair[0](input), place + 1
    return input


def _sequential_refusal(sequence: nn.Sequential) -> str | None:
    pairs = itertools.pairwise(sequence)
    if any(type(first) is nn.Linear and activation_of(second) for first, second in pairs):
        return None
    return "no Linear in it is followed by an activation"


def _in_torch(*names: str) -> list[str]:
    return [f"{getattr(nn, name).__module__}.{name}" for name in names]


RULES = [
    Rule(_in_torch("Linear"), ours.Linear.forward, "linear"),
    Rule(_in_torch("LayerNorm"), normalise_layer, "layer_norm"),
    Rule(_in_torch("RMSNorm"), ours.RMSNorm.forward, "rms_norm"),
    Rule(_in_torch("GELU"), _gelu, "gelu"),
    Rule(
        _in_torch("SiLU"),
        _silu,
        "silu",
        refusal=lambda module: "it works in place" if module.inplace else None,
    ),
    Rule(_in_torch("Softmax"), _softmax, "softmax"),
    Rule(_in_torch("LogSoftmax"), _log_softmax, "log_softmax"),
    Rule(_in_torch("CrossEntropyLoss"), ours.CrossEntropyLoss.forward, "cross_entropy"),
    Rule(_in_torch("Conv2d"), _conv2d, "conv2d, or linear on patches", refusal=_conv2d_refusal),
    Rule(
        _in_torch("Sequential"),
        _sequential,
        "linear with its activation",
        refusal=_sequential_refusal,
    ),
]
