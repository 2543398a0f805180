"""Depthwise convolutions, and those that cut an image into patches."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ...ops.convolution import conv2d
from ...ops.matmul import linear
from ._nodes import Part, Rewriting

# cuDNN's tensor-core kernels want more channels than an image has.
_MOST_IMAGE_CHANNELS = 4


def is_depthwise(shape: Any, groups: int) -> bool:
    """`shape` is the weight's."""
    return 1 < groups == shape[0] and shape[1] == 1


def takes_patches(shape: Any, stride: Any, *rest: Any) -> bool:
    is_plain = rest == ((0, 0), (1, 1), 1)
    return is_plain and tuple(shape[2:]) == stride != (1, 1) and shape[1] <= _MOST_IMAGE_CHANNELS


class Depthwise(Part):
    __call__ = staticmethod(conv2d)

    def gives(self) -> str:
        return "conv2d"


@dataclass(frozen=True)
class Patches(Part):
    """Such a convolution as one product. The result is channels-last."""

    may_relayout: bool

    def gives(self) -> str:
        return "linear on patches"

    def __call__(self, images: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        _, channels, height, width = weight.shape
        is_planar = images.is_contiguous()
        # Anything else is for PyTorch to take, or to refuse.
        if not (
            images.dim() == 4
            and images.shape[1] == channels
            and images.shape[2] >= height
            and images.shape[3] >= width
            and (
                self.may_relayout
                or (images.is_contiguous(memory_format=torch.channels_last) and not is_planar)
            )
        ):
            return F.conv2d(images, weight, bias, *rest)
        rows, columns = images.shape[2] // height, images.shape[3] // width
        patches = images[..., : rows * height, : columns * width]
        patches = patches.unflatten(3, (columns, width)).unflatten(2, (rows, height))
        # Whichever order copies the longer runs.
        if is_planar:
            patches = patches.permute(0, 2, 4, 1, 3, 5)
        else:
            patches, weight = patches.permute(0, 2, 4, 3, 5, 1), weight.permute(0, 2, 3, 1)
        return linear(patches.flatten(3), weight.flatten(1), bias).permute(0, 3, 1, 2)


def use_kernels(rewriting: Rewriting) -> None:
    for node in rewriting.nodes():
        match node:
            case Node(target=F.conv2d, args=(_, weight, _, *options, int(groups))):
                if (shape := rewriting.shape_of(weight)) is None:
                    continue
                if is_depthwise(shape, groups):
                    rewriting.replace(node, Depthwise(), *node.args)
                elif takes_patches(shape, *options, groups):
                    # Only as tokens do the patches want their channels last.
                    are_tokens = all(user.target in ("flatten", "size") for user in node.users)
                    part = Patches(rewriting.may_relayout and are_tokens)
                    rewriting.replace(node, part, *node.args)
