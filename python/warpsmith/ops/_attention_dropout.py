"""The weights that attention's kernels keep under dropout, as in kernels/attention/dropout.cuh.

The gradient's reference needs them for a second derivative.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_LEVELS = 1 << 15
_WORD = 0xFFFFFFFF


def philox(words: Sequence[Tensor], rounds: int = 7) -> list[Tensor]:
    """With a key of 0. The four words of the counter are int64, and broadcast."""
    a, b, c, d = words
    for i in range(rounds):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, c = (
            (second >> 32 ^ b ^ i * 0x9E3779B9) & _WORD,
            (first >> 32 ^ d ^ i * 0xBB67AE85) & _WORD,
        )
        b, d = second & _WORD, first & _WORD
    return [a, b, c, d]


def dropout_factors(seed: Tensor, dropout: float, shape: Sequence[int], first: int) -> Tensor:
    """0 or the kept weights' factor, for scores of `shape` whose first query is number `first`."""
    *matrices, queries, keys = shape

    def counting(*ends: int) -> Tensor:
        return torch.arange(*ends, device=seed.device)

    matrix = counting(math.prod(matrices))[:, None, None]
    down = counting(first // 16, (first + queries + 15) // 16)[:, None]
    lanes = counting((keys + 15) // 16 * 32)
    pairs = torch.stack(philox([lanes, down, (matrix ^ seed) & _WORD, seed >> 32 & _WORD]), -1)
    threshold = math.floor(dropout * _LEVELS + 0.5)
    kept = torch.stack([(half & _LEVELS - 1) >= threshold for half in (pairs, pairs >> 16)], -1)
    # A block's lanes are 8 rows of 4 pairs, and a lane's words are 2 to the right by 2 down.
    blocks = kept.view(len(matrix), len(down), len(lanes) // 32, 8, 4, 2, 2, 2)
    whole = blocks.permute(0, 1, 6, 3, 2, 5, 4, 7).flatten(4).flatten(1, 3)
    own = whole[:, first % 16 : first % 16 + queries, :keys].reshape(tuple(shape))
    return own * (_LEVELS / (_LEVELS - threshold))
