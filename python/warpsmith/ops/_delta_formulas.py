"""The gated delta rule in PyTorch. csrc/kernels/linear_attention/prepare.cuh explains the chunks.

Here heads come before tokens. Queries and keys are normalised and scaled already, and repeated for
each of their value heads.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ._sequences import Packing, rows_at

CHUNK = 64


class Tokens(NamedTuple):
    """`[..., tokens, size]`, where the size of the last two is 1."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor


def token_by_token(tokens: Tokens, state: Tensor) -> tuple[Tensor, Tensor]:
    outputs = [tokens.v[..., :0, :]]
    for q, k, v, g, beta in zip(*(x.unsqueeze(-2).unbind(-3) for x in tokens), strict=True):
        state = state * g.exp()
        state = state + k.mT * (beta * (v - k @ state))
        outputs.append(q @ state)
    return torch.cat(outputs, -2), state


class _Chunk(NamedTuple):
    """All that does not depend on the state."""

    values: Tensor  # the updates, if the state were zeros
    corrections: Tensor  # times the state, what they then lack
    reads: Tensor
    scores: Tensor
    writes: Tensor
    decay: Tensor

    def advance(self, state: Tensor) -> tuple[Tensor, Tensor]:
        updates = self.values - self.corrections @ state
        output = self.reads @ state + self.scores @ updates
        return output, self.decay * state + self.writes.mT @ updates


def _prepared(chunks: Tokens) -> list[_Chunk]:
    """The first dimension counts the chunks."""
    q, k, v, g, beta = chunks
    is_below = torch.ones(g.shape[-2], g.shape[-2], dtype=torch.bool, device=g.device).tril(-1)
    # Summed for each pair. A difference of running sums would cancel under strong decay.
    decays = g.where(is_below, 0).cumsum(-2).masked_fill(is_below.mT, -math.inf).exp()
    from_start = g.cumsum(-2).exp()
    solved = torch.linalg.solve_triangular(
        beta * (k @ k.mT) * decays,
        beta * torch.cat([v, from_start * k], -1),
        upper=False,
        unitriangular=True,
    )
    parts = (
        *solved.split([v.shape[-1], k.shape[-1]], -1),
        from_start * q,
        (q @ k.mT) * decays,
        decays[..., -1, :, None] * k,
        from_start[..., -1:, :],
    )
    return [_Chunk(*chunk) for chunk in zip(*(x.unbind() for x in parts), strict=True)]


def _chunk_for(tokens: int) -> int:
    return CHUNK if tokens > CHUNK // 4 else CHUNK // 4 if tokens > CHUNK // 16 else CHUNK // 16


def by_chunks(tokens: Tokens, state: Tensor) -> tuple[Tensor, Tensor]:
    length = tokens.q.shape[-2]
    size = _chunk_for(length)
    count = max(-(-length // size), 1)
    padded = (
        F.pad(x, (0, 0, 0, count * size - length)).unflatten(-2, (count, size)) for x in tokens
    )
    outputs = []
    for chunk in _prepared(Tokens(*(x.movedim(-3, 0) for x in padded))):
        output, state = chunk.advance(state)
        outputs.append(output)
    return torch.cat(outputs, -2)[..., :length, :], state


def by_packed_chunks(tokens: Tokens, states: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
    """From `[heads, tokens, size]`. Each sequence begins a chunk, as in the kernels."""
    length = tokens.q.shape[-2]
    packing = Packing(bounds, length)
    size = _chunk_for(length // max(packing.count, 1))
    firsts = packing.starts // size + torch.arange(packing.count + 1, device=bounds.device)
    numbers = torch.arange(length // size + packing.count + 1, device=bounds.device)
    owners = (torch.searchsorted(firsts, numbers, right=True) - 1).clamp(min=0)
    numbers = numbers - firsts[owners]
    positions = numbers[:, None] * size + torch.arange(size, device=bounds.device)
    exists = (positions >= 0) & (positions < packing.lengths[owners, None])
    places = packing.starts[owners, None] + positions
    chunks = Tokens(*(rows_at(x.transpose(0, 1), places, exists).transpose(1, 2) for x in tokens))

    initial = rows_at(states, owners, owners < packing.count).unbind()
    outputs, ends, state = [], [], initial[0]
    for chunk, fresh, is_first in zip(_prepared(chunks), initial, numbers == 0, strict=True):
        output, state = chunk.advance(fresh.where(is_first, state))
        outputs.append(output)
        ends.append(state)
    output = torch.cat(outputs, -2).transpose(0, 1)[
        firsts[packing.owners] * size + packing.positions
    ]
    lasts = firsts + (packing.lengths - 1).clamp(min=0) // size
    return packing.blanked(output).transpose(0, 1), torch.stack(ends)[lasts[:-1]]
