"""The layers of `torch.nn`, which are known by their exact type."""

from typing import Any

from torch import Tensor, nn

from .. import nn as ours
from ..ops.convolution import conv2d
from ..ops.elementwise import gelu, silu
from ..ops.matmul import linear
from ..ops.softmax import log_softmax, softmax
from . import weights
from ._fp8 import USES_FP8, trains_in_fp8
from ._patching import as_forward
from ._rules import Rule
from .patterns.convolution import Patches, is_depthwise, takes_patches

_PATCHES = Patches(may_relayout=False)
as_forward(ours.Linear.forward)  # like the other stand-ins, it is ours without `optimize`


def _linear(self: nn.Linear, input: Tensor) -> Tensor:
    if trains_in_fp8(self):
        return weights.linear(input, self, None)
    return linear(input, self.weight, self.bias)


def _gelu(self: nn.GELU, input: Tensor) -> Tensor:
    return gelu(input, self.approximate)


def _silu(self: nn.SiLU, input: Tensor) -> Tensor:
    return nn.SiLU.forward(self, input) if self.inplace else silu(input)


def _softmax(self: nn.Softmax, input: Tensor) -> Tensor:
    return nn.Softmax.forward(self, input) if self.dim is None else softmax(input, self.dim)


def _log_softmax(self: nn.LogSoftmax, input: Tensor) -> Tensor:
    return nn.LogSoftmax.forward(self, input) if self.dim is None else log_softmax(input, self.dim)


def _options(conv: nn.Conv2d) -> tuple[Any, ...]:
    return conv.stride, conv.padding, conv.dilation, conv.groups


def _conv2d(self: nn.Conv2d, input: Tensor) -> Tensor:
    if _conv2d_refusal(self):
        return nn.Conv2d.forward(self, input)
    convolve: Any = conv2d if self.groups > 1 else _PATCHES
    return convolve(input, self.weight, self.bias, *_options(self))


def _conv2d_refusal(conv: nn.Conv2d) -> str | None:
    shape = conv.weight.shape
    is_ours = is_depthwise(shape, conv.groups) or takes_patches(shape, *_options(conv))
    if conv.padding_mode == "zeros" and is_ours:
        return None
    return "cuDNN is faster, except depthwise and on an image's patches"


def _rule(forward: Any, gives: str, **options: Any) -> Rule:
    return Rule(as_forward(forward), lambda _: gives, **options)


RULES: dict[type, Rule] = {
    nn.Linear: Rule(
        as_forward(_linear), lambda x: "linear" + ", in fp8 while training" * (USES_FP8 in vars(x))
    ),
    nn.LayerNorm: _rule(ours.LayerNorm.forward, "layer_norm"),
    nn.RMSNorm: _rule(ours.RMSNorm.forward, "rms_norm"),
    nn.GELU: _rule(_gelu, "gelu"),
    nn.SiLU: _rule(_silu, "silu", refusal=lambda x: "it works in place" if x.inplace else None),
    nn.Softmax: _rule(_softmax, "softmax"),
    nn.LogSoftmax: _rule(_log_softmax, "log_softmax"),
    nn.CrossEntropyLoss: _rule(ours.CrossEntropyLoss.forward, "cross_entropy"),
    nn.Conv2d: _rule(_conv2d, "conv2d, or linear on patches", refusal=_conv2d_refusal),
}
