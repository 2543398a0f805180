"""What the families of transformers share."""

import functools
import inspect
import sys
from typing import Any, cast

import torch
from torch import Tensor
from transformers import activations
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.llama.modeling_llama import LlamaAttention

from ...ops._op import constant_when_compiled
from .._parts import ACTIVATIONS
from .._patching import Forward, is_original
from ..patterns.attention import any_given, attention_forward, is_sdpa_original

ACTIVATIONS.update(
    {
        activations.SiLUActivation: "silu",
        activations.GELUActivation: "gelu",
        activations.GELUTanh: "gelu_tanh",
        activations.NewGELUActivation: "gelu_tanh",
    }
)
# Releases that renamed `past_key_values` also hand a layer's keywords on to the cache.
_IS_NAMED_CACHE = "cache" in inspect.signature(LlamaAttention.forward).parameters
# Earlier releases checkpoint in `__call__`, around whichever `forward` a layer has.
_CHECKPOINTS_IN_FORWARD = "__call__" not in vars(GradientCheckpointingLayer)
ATTENTION_REMEDY = 'Call model.set_attn_implementation("sdpa"), then optimize again.'
_UNKNOWN_KEYWORDS = ("encoder_hidden_states", "output_attentions", "position_bias", "softcap")


def types_in(model: str, *names: str) -> list[str]:
    return [f"transformers.models.{model}.modeling_{model}.{name}" for name in names]


def checkpointed(forward: Forward) -> Forward:
    """For a layer whose class's own `forward` would see to gradient checkpointing."""

    @functools.wraps(forward)
    def outer(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self.gradient_checkpointing and self.training and torch.is_grad_enabled()):
            return forward(self, *args, **kwargs)
        if kwargs.get("use_cache") or cache_among(kwargs) is not None:  # which it must drop
            return type(self).forward(self, *args, **kwargs)
        return self._gradient_checkpointing_func(functools.partial(forward, self, **kwargs), *args)

    return cast(Forward, outer) if _CHECKPOINTS_IN_FORWARD else forward


@constant_when_compiled
def has_original_helpers(file: str) -> bool:
    """Whether the functions that this file's attention calls, and ours does not, are unpatched."""
    names = vars(sys.modules[file])
    if "rotate_half" in names and not (
        is_original(names["rotate_half"]) and is_original(names["apply_rotary_pos_emb"])
    ):
        return False
    return is_sdpa_original()


def is_usual(module: Any, keywords: dict[str, Any]) -> bool:
    if module.config._attn_implementation != "sdpa":
        return False
    if not has_original_helpers(type(module).forward.__module__):
        return False
    return not any_given(keywords, _UNKNOWN_KEYWORDS)


def cache_among(keywords: dict[str, Any]) -> Any:
    return keywords.get("cache", keywords.get("past_key_values"))


def heads_of(states: Tensor, head_size: int) -> Tensor:
    """From `[B, S, H * D]` to a view of `[B, H, S, D]`."""
    return torch.unflatten(states, -1, (-1, head_size)).transpose(1, 2)


def attend(
    module: Any,
    heads: tuple[Tensor, Tensor, Tensor],
    mask: Tensor | None,
    cache: Any,
    dropout: float,
    keywords: dict[str, Any],
) -> Tensor:
    """`[B, S, H * D]`. Padding, windows and packed samples are all in the model's mask."""
    q, k, v = heads
    if cache is not None:
        cache = getattr(cache, "self_attention_cache", cache)
        extra = {"kwargs": keywords} if _IS_NAMED_CACHE else {}
        k, v = cache.update(k, v, module.layer_idx, **extra)
    dropout = dropout if module.training else 0.0
    asked = keywords.get("is_causal")
    return attention_forward(module, q, k, v, mask, dropout, module.scaling, asked)[0].flatten(2)
