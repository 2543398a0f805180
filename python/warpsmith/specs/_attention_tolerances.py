"""The error that attention may add to that of rounding its result.

Each weight is off by a share of itself: it is rounded for the tensor cores, and its score has
float32's errors. These are independent, so they add up as the root of their squares.
"""

import torch
from torch import Tensor

from ..ops._attention_call import Attention
from ..ops._checks import EPS32
from ..ops.attention import summed_like

# Of `eps`: seven standard deviations of a rounding at its worst.
_ROUNDINGS = 2


def atols(call: Attention, eps: float, grad: Tensor | None = None) -> list[Tensor]:
    """Of the output or, given its gradient, of the three gradients. `call` is in float64."""
    queries, keys, values = map(call.widened, call[:3])
    # Weights that underflow, in the dtype or in the exponential, and what they would have scaled.
    tiny = 2.0**-24 if eps == torch.finfo(torch.float16).eps else 2.0**-116
    longest = keys.norm(dim=-1).nan_to_num(0.0).amax() if keys.numel() else 0.0
    longest = longest * (1 + keys.shape[-1] / 32)  # a longer dot product rounds more often
    factor = abs(call.factor())
    of_rows, of_keys, of_values = [], keys.new_zeros(()), keys.new_zeros(())
    in_full = [of_keys, of_values]
    for chunk in call.chunks():
        own, weights = queries.narrow(-2, *chunk), call.weights(*chunk)
        # A whole row can share this one, which comes from the size of its scores and sums.
        shared = EPS32 * (
            8 + keys.shape[-2] ** 0.5 + factor * longest * own.norm(dim=-1)[..., None]
        )
        # Equal terms round alike, all along a dot product.
        typical = (own * (weights @ keys)).sum(-1, keepdim=True).abs()
        shared = shared + EPS32 * factor * typical * own.shape[-1] / 16
        relative = _ROUNDINGS * eps + shared
        errors = (relative * weights + tiny * (weights > 0)).square()
        of_output = (errors @ values.square()).sqrt() + shared * (weights @ values.abs())
        if grad is None:
            of_rows.append(of_output)
            continue

        grads, output = call.widened(grad).narrow(-2, *chunk), weights @ values
        # Delta is made from the rounded output.
        spread = grads * (of_output + eps * output.abs() + tiny)
        of_delta = spread.norm(dim=-1, keepdim=True) + spread.sum(-1, keepdim=True).abs()
        of_weights = grads @ values.mT - (grads * output).sum(-1, keepdim=True)
        sizes = 4 * EPS32 * grads.norm(dim=-1, keepdim=True) * values.norm(dim=-1)[..., None, :]
        of_scores = (
            weights * (relative * of_weights.abs() + sizes) + tiny * (weights > 0)
        ).square()
        of_rows.append(
            factor * ((of_scores @ keys.square()).sqrt() + of_delta * (weights @ keys.abs()))
        )
        of_scores += (weights * of_delta).square()
        of_keys = of_keys + of_scores.mT @ (factor * own).square()
        of_values = of_values + errors.mT @ grads.square()
        # Equal queries, or equal gradients, make equal errors, and those add up in full.
        signed = (weights * of_weights * relative, weights * of_delta)
        in_full[0] = in_full[0] + factor * sum((errors.mT @ own).abs() for errors in signed)
        in_full[1] = in_full[1] + ((weights * relative).mT @ grads).abs()
    rows = call.heads_first(torch.cat(of_rows, -2))
    if grad is None:
        return [rows]
    return [
        rows,
        summed_like(call, of_keys.sqrt() + in_full[0], call.key),
        summed_like(call, of_values.sqrt() + in_full[1], call.value),
    ]
