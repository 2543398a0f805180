"""timm's vision transformer, and the layers that ConvNeXt shares with it."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import activations
from torch import Tensor, nn

from ...ops.attention import scaled_dot_product_attention
from .._parts import (
    ACTIVATIONS,
    activate,
    add_and_normalise,
    is_idle,
    leaves_attention,
    project,
    project_and_drop,
)
from .._patching import is_bare, is_fusable
from .._rules import Rule
from .plain import embed_patches, has_patches, normalise_layer, takes_patches

ACTIVATIONS.update({activations.GELU: "gelu", activations.GELUTanh: "gelu_tanh"})


def norm_refusal(norm: Any) -> str | None:
    return "timm's fast norm has its own dtypes under autocast" if norm._fast_norm else None


def hidden_of(mlp: Any, x: Tensor) -> Tensor:
    x = activate(mlp.fc1, mlp.act, x)
    x = x if is_idle(mlp.drop1) else mlp.drop1(x)
    return x if is_idle(mlp.norm) else mlp.norm(x)


def mlp_forward(self: Any, x: Tensor, residual: Tensor | None = None) -> Tensor:
    return project_and_drop(self.fc2, self.drop2, hidden_of(self, x), residual)


def _attention(
    self: Any,
    x: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    heads = torch.unflatten(project(self.qkv, x), 2, (3, self.num_heads, self.head_dim))
    q, k, v = heads.permute(2, 0, 3, 1, 4).unbind()
    q = q if is_idle(self.q_norm) else self.q_norm(q)
    k = k if is_idle(self.k_norm) else self.k_norm(k)
    dropout = self.attn_drop.p if self.training else 0.0
    attend = (
        F.scaled_dot_product_attention
        if leaves_attention(q, dropout)
        else scaled_dot_product_attention
    )
    x = attend(q, k, v, attn_mask, dropout, is_causal)
    x = x.transpose(1, 2).flatten(2)
    x = x if is_idle(self.norm) else self.norm(x)
    return project_and_drop(self.proj, self.proj_drop, x, residual)


def _block(
    self: Any, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False
) -> Tensor:
    attention, normed = self.attn, self.norm1(x)
    if not (is_idle(self.ls1) and is_idle(self.drop_path1) and is_fusable(attention, _attention)):
        attended = attention(normed, attn_mask=attn_mask, is_causal=is_causal)
        normed, x = add_and_normalise(self.norm2, self.drop_path1(self.ls1(attended)), x)
    elif x.dtype == torch.float32:  # cuBLAS takes most such products, and adds no residual
        attended = _attention(attention, normed, attn_mask, is_causal)
        normed, x = add_and_normalise(self.norm2, attended, x)
    else:
        x = _attention(attention, normed, attn_mask, is_causal, x)
        normed = self.norm2(x)
    if is_idle(self.ls2) and is_idle(self.drop_path2) and is_fusable(self.mlp, mlp_forward):
        return mlp_forward(self.mlp, normed, x)
    return x + self.drop_path2(self.ls2(self.mlp(normed)))


def _patch_embed(self: Any, x: Tensor) -> Tensor:
    conv = self.proj
    if (
        type(conv) is nn.Conv2d
        and is_bare(conv)
        and takes_patches(conv)
        and has_patches(conv, x)
        and self.flatten
        and tuple(x.shape[2:]) == self.img_size
        and not self.dynamic_img_pad
    ):
        return self.norm(embed_patches(conv, x).flatten(2).transpose(1, 2))
    return type(self).forward(self, x)


RULES = [
    Rule(["timm.layers.norm.LayerNorm"], normalise_layer, "layer_norm", "x", [], norm_refusal),
    Rule(
        ["timm.layers.mlp.Mlp"],
        mlp_forward,
        "linear with its activation",
        "x",
        ["fc1", "act", "drop1", "norm", "fc2", "drop2"],
    ),
    Rule(
        ["timm.layers.attention.Attention"],
        _attention,
        "scaled_dot_product_attention",
        "x attn_mask is_causal",
        ["qkv", "q_norm", "k_norm", "attn_drop", "norm", "proj", "proj_drop"],
        lambda module: None if module.fused_attn else "its attention was set to be unfused",
    ),
    Rule(
        ["timm.models.vision_transformer.Block"],
        _block,
        "its residuals fused into linear",
        "x attn_mask is_causal",
        ["norm1", "attn", "ls1", "drop_path1", "norm2", "mlp", "ls2", "drop_path2"],
    ),
    Rule(
        ["timm.layers.patch_embed.PatchEmbed"],
        _patch_embed,
        "linear on patches",
        "x",
        ["proj", "norm"],
    ),
]
