"""The delta rule's oracle, and the error that its kernels may add to that of rounding a result.

The chunked kernels round a few intermediate results for the tensor cores. Each such rounding acts
like a change of the same relative size in an input, and how far the recurrence carries that depends
on the data. So it is measured, by running the rule in float64 on slightly changed inputs.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops import gated_delta
from ..ops._checks import EPS32
from ..ops._delta_formulas import Tokens, token_by_token

_DRAWS = 3
# Autograd keeps each token's state. Past this many numbers, the oracle goes by chunks.
_MOST_KEPT = 2**26
# float32 sums are long, where 16-bit operands are rounded only once.
_LEAST_ROUNDING = 8 * EPS32


def recurrence(*arguments: Any) -> tuple[Tensor, Tensor]:
    """`gated_delta_rule` token by token, in float64. It reads `cu_seqlens`."""
    wide = [x.double() if isinstance(x, Tensor) else x for x in arguments[:-1]]
    tokens, states = gated_delta.widened(*wide, bounds := arguments[-1])
    if bounds is None:
        output, states = token_by_token(tokens, states)
        return output.transpose(1, 2), states
    # Even with no token in a sequence, every input then has a gradient.
    output, lasts = 0 * tokens.v + sum(x[:, :, :0].sum() for x in tokens), [states[:0]]
    for i, (first, end) in enumerate(itertools.pairwise(bounds.tolist())):
        own = Tokens(*(x[:, :, first:end] for x in tokens))
        output[:, :, first:end], last = token_by_token(own, states[i : i + 1])
        lasts.append(last)
    return output.transpose(1, 2), torch.cat(lasts)


def oracle_or_reference(*arguments: Any) -> tuple[Tensor, Tensor]:
    q, _, v, *_ = arguments
    is_oracle = v.dtype == torch.float64 and 0 < v.numel() * q.shape[-1] <= _MOST_KEPT
    return (recurrence if is_oracle else gated_delta.RULE.reference)(*arguments)


def _typical(changes: Tensor, of_state: bool) -> Tensor:
    """Of an element: by its own row, and by its head, since a row has too few draws to tell."""
    if changes.dim() == 3:  # the gates
        return 4 * changes.mean((0, 1), keepdim=True).sqrt() + changes.sqrt()
    groups = [(3,), (2,), (0, 2, 3)] if of_state else [(3,), (0, 1, 3)]
    return sum((changes.mean(dims, keepdim=True).sqrt() for dims in groups), changes.sqrt() / 2)


def atols(
    run: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    eps: float,
    state: int,
    g: int = 3,
) -> list[Tensor]:
    """For each of the results of `run`, of which number `state` is a state or its gradient.

    Number `g` of the inputs is the decay's logarithm.
    """
    generator = torch.Generator(inputs[0].device).manual_seed(0)
    size = max(eps, _LEAST_ROUNDING)

    def changed(index: int, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return x
        noise = torch.randn(x.shape, generator=generator, device=x.device).double()
        # Equal numbers are rounded alike, and those errors add up in full.
        alike = (x * 1e9 * torch.rand((), generator=generator, device=x.device)).sin().sign()
        # The decay is rounded after its exponential, however small the logarithm is.
        return x * (1 + size * (noise / 2 + 2 * alike)) + (index == g) * 2 * EPS32 * alike

    exact = run(*inputs)
    squares = [torch.zeros_like(x) for x in exact]
    for _ in range(_DRAWS):
        results = run(*itertools.starmap(changed, enumerate(inputs)))
        for total, found, expected in zip(squares, results, exact, strict=True):
            total += (found - expected).square() / _DRAWS
    return [_typical(x, i == state) if x.numel() else x for i, x in enumerate(squares)]
