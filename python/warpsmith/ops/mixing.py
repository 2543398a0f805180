"""The private op for what a linear attention layer does between its projections in decoding.

csrc/kernels/linear_attention/mixer.h describes its arguments.
"""

from typing import Any

from torch import Tensor

from ._op import Op
from ._outputs import Output
from .causal_conv import CONV_STEP
from .gated_delta import STEP
from .gated_norm import GATED_NORM


def in_three_calls(*arguments: Any, starts: Tensor | None = None) -> Tensor:
    """With `starts`, a sequence has any number of tokens."""
    input, gate, g, beta, filter, a_log, dt_bias, weight, eps, conv_states, states, slots = (
        arguments
    )
    mixed = CONV_STEP.call(input, filter, None, conv_states, slots, "silu", starts, None)
    of_values, (key_size, value_size) = gate.shape[1] * gate.shape[2], states.shape[2:]
    q, k, v = mixed.split([(mixed.shape[1] - of_values) // 2] * 2 + [of_values], 1)
    heads = q.unflatten(1, (-1, key_size)), k.unflatten(1, (-1, key_size))
    tokens = *heads, v.unflatten(1, (-1, value_size)), g, beta
    output = STEP.call(*tokens, states, slots, None, True, starts, a_log, dt_bias, None)
    return GATED_NORM.call(output, gate, weight, eps, "silu", None)


MIX = Op(
    "_mix(Tensor input, Tensor gate, Tensor g, Tensor beta, Tensor filter, Tensor a_log,"
    " Tensor dt_bias, Tensor weight, float eps, Tensor(a!) conv_states, Tensor(b!) states,"
    " Tensor slots, *, str? variant=None) -> Tensor",
    lambda _, gate, *others: Output(gate.shape, gate.dtype),
    in_three_calls,
    {"fused": "a block takes one key head of one sequence, from its convolution to its norm"},
)
