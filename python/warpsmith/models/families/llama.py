"""transformers' Llama, Mistral, Qwen2 and Qwen3, whose layers differ only in their options."""

from typing import Any

from torch import Tensor

from ...ops.norm import add_rms_norm, rms_norm
from ...ops.rope import rope
from .._parts import can_add, gate, project
from .._patching import is_fusable
from .._rules import Rule
from ..patterns import attention
from ._causal_loss import loss_rule
from ._transformers import (
    ATTENTION_REMEDY,
    attend,
    cache_among,
    checkpointed,
    heads_of,
    is_usual,
    types_in,
)
from ._unread_logits import CausalLMOutputWithPast


def types_of(part: str) -> list[str]:
    models = ("Llama", "Mistral", "Qwen2", "Qwen3")
    return [name for model in models for name in types_in(model.lower(), model + part)]


def _norm(self: Any, hidden_states: Tensor) -> Tensor:
    weight = self.weight
    if weight.dtype != hidden_states.dtype:  # the result is then promoted
        return type(self).forward(self, hidden_states)
    return rms_norm(hidden_states, weight.shape, weight, self.variance_epsilon).to(weight.dtype)


def feed_forward(mlp: Any, x: Tensor, residual: Tensor | None = None) -> Tensor:
    return project(mlp.down_proj, gate(mlp.gate_proj, mlp.up_proj, mlp.act_fn, x), residual)


def _mlp(self: Any, x: Tensor) -> Tensor:
    return feed_forward(self, x)


def _attention(self: Any, *args: Any, **kwargs: Any) -> Any:
    if args or not is_usual(self, kwargs):
        return type(self).forward(self, *args, **kwargs)
    x = kwargs.pop("hidden_states")
    q, k, v = (project(part, x) for part in (self.q_proj, self.k_proj, self.v_proj))
    if "q_norm" in self._modules:
        q = self.q_norm(q.unflatten(-1, (-1, self.head_dim))).flatten(-2)
        k = self.k_norm(k.unflatten(-1, (-1, self.head_dim))).flatten(-2)
    cos, sin = kwargs.pop("position_embeddings")
    q, k = rope(heads_of(q, self.head_dim), heads_of(k, self.head_dim), cos, sin)
    heads = q, k, heads_of(v, self.head_dim)
    mask = kwargs.pop("attention_mask", None)
    attended = attend(self, heads, mask, cache_among(kwargs), self.attention_dropout, kwargs)
    return project(self.o_proj, attended), None


@checkpointed
def _layer(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if args:
        return type(self).forward(self, hidden_states, *args, **kwargs)
    kwargs = {"attention_mask": None, **kwargs}
    attended, _ = self.self_attn(hidden_states=self.input_layernorm(hidden_states), **kwargs)
    norm = self.post_attention_layernorm
    if (
        is_fusable(norm, _norm)
        and can_add(hidden_states, attended)
        and norm.weight.dtype == attended.dtype
    ):
        shape, eps = norm.weight.shape, norm.variance_epsilon
        normed, total = add_rms_norm(attended, hidden_states, shape, norm.weight, eps)
        normed = normed.to(total.dtype)
    else:
        total = hidden_states + attended
        normed = norm(total)
    if is_fusable(self.mlp, _mlp):
        return feed_forward(self.mlp, normed, total)
    return total + self.mlp(normed)


RULES = [
    Rule(types_of("RMSNorm"), _norm, "rms_norm", "hidden_states", []),
    Rule(
        types_of("MLP"),
        _mlp,
        "gated_linear and linear",
        "x",
        ["gate_proj", "up_proj", "down_proj", "act_fn"],
    ),
    Rule(
        types_of("Attention"),
        _attention,
        "rope and scaled_dot_product_attention",
        "hidden_states position_embeddings attention_mask cache kwargs",
        ["q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm"],
        attention.refusal,
        ATTENTION_REMEDY,
    ),
    Rule(
        types_of("DecoderLayer"),
        _layer,
        "its residuals fused into add_rms_norm and linear",
        "hidden_states attention_mask position_ids cache use_cache position_embeddings kwargs",
        ["self_attn", "mlp", "input_layernorm", "post_attention_layernorm"],
    ),
    loss_rule(
        types_of("ForCausalLM"),
        "model",
        "input_ids attention_mask position_ids cache inputs_embeds labels use_cache logits_to_keep"
        " kwargs",
        CausalLMOutputWithPast,
    ),
]
