"""Stand-ins for PyTorch's modules, with the same arguments and state dicts."""

from torch import Tensor, nn

from .ops.cross_entropy import cross_entropy
from .ops.matmul import linear
from .ops.norm import layer_norm, rms_norm

__all__ = ["CrossEntropyLoss", "LayerNorm", "Linear", "RMSNorm"]


class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm`, computed by `warpsmith.rms_norm`."""

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm`, computed by `warpsmith.layer_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class Linear(nn.Linear):
    """`torch.nn.Linear`, computed by `warpsmith.linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class CrossEntropyLoss(nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss`, computed by `warpsmith.cross_entropy`."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
