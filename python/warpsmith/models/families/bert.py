"""transformers' BERT."""

from typing import Any

import torch
from torch import Tensor

from .._parts import activate, add_and_normalise, project, project_and_drop
from .._rules import Rule
from ..patterns import attention
from ._transformers import (
    ATTENTION_REMEDY,
    attend,
    cache_among,
    checkpointed,
    heads_of,
    is_usual,
    types_in,
)


def _attention(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args or not is_usual(self, kwargs):
        return type(self).forward(self, hidden_states, *args, **kwargs)
    q, k, v = (
        heads_of(project(part, hidden_states), self.attention_head_size)
        for part in (self.query, self.key, self.value)
    )
    mask = kwargs.pop("attention_mask", None)
    return attend(self, (q, k, v), mask, cache_among(kwargs), self.dropout.p, kwargs), None


def _intermediate(self: Any, hidden_states: Tensor) -> Tensor:
    return activate(self.dense, self.intermediate_act_fn, hidden_states)


def _output(self: Any, hidden_states: Tensor, input_tensor: Tensor) -> Tensor:
    # cuBLAS takes most products in float32, and adds no residual.
    if hidden_states.dtype == torch.float32:
        update = project_and_drop(self.dense, self.dropout, hidden_states)
        return add_and_normalise(self.LayerNorm, update, input_tensor)[0]
    return self.LayerNorm(project_and_drop(self.dense, self.dropout, hidden_states, input_tensor))


@checkpointed
def _layer(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if self.is_decoder or self.chunk_size_feed_forward or len(args) > 2:
        return type(self).forward(self, hidden_states, *args, **kwargs)
    # Only a decoder looks at the encoder's states.
    kwargs.pop("encoder_hidden_states", None)
    kwargs.pop("encoder_attention_mask", None)
    attended, _ = self.attention(hidden_states, *args[:1], **kwargs)
    return self.output(self.intermediate(attended), attended)


RULES = [
    Rule(
        types_in("bert", "BertLayer"),
        _layer,
        "its parts, called with less work for the host",
        "hidden_states attention_mask encoder_hidden_states encoder_attention_mask cache kwargs",
        ["attention", "intermediate", "output"],
    ),
    Rule(
        types_in("bert", "BertSelfAttention"),
        _attention,
        "scaled_dot_product_attention",
        "hidden_states attention_mask cache kwargs",
        ["query", "key", "value", "dropout"],
        attention.refusal,
        ATTENTION_REMEDY,
    ),
    Rule(
        types_in("bert", "BertIntermediate"),
        _intermediate,
        "linear with its activation",
        "hidden_states",
        ["dense", "intermediate_act_fn"],
    ),
    Rule(
        types_in("bert", "BertSelfOutput", "BertOutput"),
        _output,
        "linear with its residual",
        "hidden_states input_tensor",
        ["dense", "dropout", "LayerNorm"],
    ),
]
