"""timm's ConvNeXt."""

from typing import Any

import torch
from torch import Tensor

from ...ops import _checks
from ...ops.matmul import linear
from .._parts import can_add, is_idle, weight_of
from .._patching import is_fusable
from .._rules import Rule
from .plain import normalise_layer
from .vit import hidden_of, mlp_forward, norm_refusal

# Scaling the weight and the bias takes a launch more than scaling the result, and saves a pass.
_LEAST_ELEMENTS_TO_FOLD = 2**22


def _layer_norm_2d(self: Any, x: Tensor) -> Tensor:
    return normalise_layer(self, x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def _block(self: Any, x: Tensor) -> Tensor:
    mlp, gamma = self.mlp, self.gamma
    is_plain = not self.use_conv_mlp and is_fusable(mlp, mlp_forward)
    is_plain = (
        is_plain and is_idle(self.drop_path) and is_idle(self.shortcut) and is_idle(mlp.drop2)
    )
    weight = weight_of(mlp.fc2) if is_plain else None
    if weight is None:
        return type(self).forward(self, x)
    hidden = hidden_of(mlp, self.norm(self.conv_dw(x).permute(0, 2, 3, 1)))
    bias, shortcut = mlp.fc2.bias, x.permute(0, 2, 3, 1)
    # gamma starts at 1e-6, and its product with a weight would vanish in float16.
    folds = gamma is None or (
        x.numel() >= _LEAST_ELEMENTS_TO_FOLD and _checks.product_dtype(hidden) != torch.float16
    )
    if folds and can_add(shortcut, hidden):
        if gamma is not None:
            weight, bias = weight * gamma[:, None], None if bias is None else bias * gamma
        return linear(hidden, weight, bias, residual=shortcut).permute(0, 3, 1, 2)
    update = linear(hidden, weight, bias)
    return (update + shortcut if gamma is None else shortcut.addcmul(update, gamma)).permute(
        0, 3, 1, 2
    )


RULES = [
    Rule(["timm.layers.norm.LayerNorm2d"], _layer_norm_2d, "layer_norm", "x", [], norm_refusal),
    Rule(
        ["timm.models.convnext.ConvNeXtBlock"],
        _block,
        "its scale and its residual fused into linear",
        "x",
        ["conv_dw", "norm", "mlp", "shortcut", "drop_path"],
        lambda block: "its layers are 1x1 convolutions" if block.use_conv_mlp else None,
    ),
]
