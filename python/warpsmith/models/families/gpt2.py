"""transformers' GPT-2."""

from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from ...ops.matmul import linear
from .._parts import TRANSPOSED_LINEARS, activate, add_and_normalise, project, project_and_drop
from .._patching import is_fusable
from .._rules import Rule
from ..patterns import attention
from ._causal_loss import loss_rule
from ._transformers import (
    ATTENTION_REMEDY,
    attend,
    checkpointed,
    is_usual,
    types_in,
)
from ._unread_logits import CausalLMOutputWithCrossAttentions

TRANSPOSED_LINEARS.add(Conv1D)


def _conv1d(self: Any, x: Tensor) -> Tensor:
    return linear(x, self.weight.t(), self.bias)


def _feed_forward(mlp: Any, x: Tensor, residual: Tensor | None = None) -> Tensor:
    return project_and_drop(mlp.c_proj, mlp.dropout, activate(mlp.c_fc, mlp.act, x), residual)


def _mlp(self: Any, hidden_states: Tensor) -> Tensor:
    return _feed_forward(self, hidden_states)


def _attention(
    self: Any, hidden_states: Tensor, cache: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if "past_key_values" in kwargs:
        cache = kwargs.pop("past_key_values")
    if args or not is_usual(self, kwargs):
        return type(self).forward(self, hidden_states, cache, *args, **kwargs)
    products = project(self.c_attn, hidden_states)
    # Split in this order, the gradients are joined with one copy.
    q, k, v = torch.unflatten(products, 2, (3, -1, self.head_dim)).unbind(2)
    heads = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    mask = kwargs.pop("attention_mask", None)
    attended = attend(self, heads, mask, cache, self.attn_dropout.p, kwargs)
    return project_and_drop(self.c_proj, self.resid_dropout, attended), None


@checkpointed
def _block(
    self: Any,
    hidden_states: Tensor,
    cache: Any = None,
    attention_mask: Tensor | None = None,
    encoder_hidden_states: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    if "past_key_values" in kwargs:
        cache = kwargs.pop("past_key_values")
    if args or encoder_hidden_states is not None:
        given = hidden_states, cache, attention_mask, encoder_hidden_states, *args
        return type(self).forward(self, *given, **kwargs)
    kwargs.pop("encoder_attention_mask", None)
    normed = self.ln_1(hidden_states)
    attended, _ = self.attn(normed, cache, attention_mask=attention_mask, **kwargs)
    normed, total = add_and_normalise(self.ln_2, attended, hidden_states)
    if is_fusable(self.mlp, _mlp):
        return _feed_forward(self.mlp, normed, total)
    return total + self.mlp(normed)


_LAYER_ARGUMENTS = "hidden_states cache attention_mask encoder_hidden_states encoder_attention_mask"
RULES = [
    Rule(["transformers.pytorch_utils.Conv1D"], _conv1d, "linear", "x", []),
    Rule(
        types_in("gpt2", "GPT2MLP"),
        _mlp,
        "linear with its activation",
        "hidden_states",
        ["c_fc", "c_proj", "act", "dropout"],
    ),
    Rule(
        types_in("gpt2", "GPT2Attention"),
        _attention,
        "scaled_dot_product_attention",
        f"{_LAYER_ARGUMENTS} output_attentions kwargs",
        ["c_attn", "c_proj", "attn_dropout", "resid_dropout"],
        attention.refusal,
        ATTENTION_REMEDY,
    ),
    Rule(
        types_in("gpt2", "GPT2Block"),
        _block,
        "its residuals fused into add_layer_norm and linear",
        f"{_LAYER_ARGUMENTS} use_cache kwargs",
        ["ln_1", "attn", "ln_2", "mlp"],
    ),
    loss_rule(
        types_in("gpt2", "GPT2LMHeadModel"),
        "transformer",
        "input_ids cache attention_mask token_type_ids position_ids inputs_embeds"
        " encoder_hidden_states encoder_attention_mask labels use_cache logits_to_keep kwargs",
        CausalLMOutputWithCrossAttentions,
    ),
]
