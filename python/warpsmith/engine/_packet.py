"""What the host tells the GPU of a step: one array of words, laid out by the step's shape."""

import math
from functools import lru_cache
from itertools import accumulate, pairwise
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from ..ops.decoding import MOST_NEWEST, MOST_SEQUENCES
from ..ops.sampling import DRAW_WORDS, POSITION
from ._memory import power_of_two
from ._pages import PAGE_SIZE
from ._scheduler import Row

# Up to here the host would take longer to launch a step than the GPU to run it.
MOST_TOKENS_IN_GRAPH = 1024
# That attention's decoding kernels take of one sequence.
_FEW_QUERIES = 16
# Up to here, each token of padding would slow the projections by 2%.
_FEW_TOKENS = 8
# Reading so many keys again takes as long as the launches that it saves.
_MOST_KEYS_AGAIN = 12_000


def _padded(count: int, step: int) -> int:
    """A few sizes serve all, and none is more than half as large again."""
    if count > 2 * step:
        return -(-count // step) * step
    whole = power_of_two(count)
    return whole * 3 // 4 if whole > 2 and count <= whole * 3 // 4 else whole


class Shape(NamedTuple):
    """All about a step that its graph depends on. If `most_queries` is 1, each row decodes."""

    tokens: int
    rows: int
    draws: int
    most_queries: int
    keeps_all: bool  # every token has a draw
    is_spread: bool = False  # each draft attends as a sequence of its own
    has_bundles: bool = False
    is_fused: bool = True  # as for `Decode`

    @staticmethod
    def of(rows: list[Row], *, is_padded: bool) -> "Shape":
        _, firsts, lengths, draws, _ = zip(*rows, strict=True)
        tokens, most, keeps_all = sum(lengths), max(lengths), lengths == draws
        if not is_padded:
            return Shape(tokens, len(rows), max(sum(draws), 1), max(most, 2), keeps_all)
        if most == 1 and keeps_all:
            count = _padded(tokens, 32)
            return Shape(count, count, count, 1, keeps_all)
        is_spread = keeps_all and tokens <= MOST_SEQUENCES and most <= MOST_NEWEST
        is_spread = is_spread and sum(map(mul, firsts, lengths)) - sum(firsts) <= _MOST_KEYS_AGAIN
        if not (keeps_all and tokens <= _FEW_TOKENS):
            tokens = _padded(tokens, 128) if tokens > 128 else power_of_two(tokens)
        count = power_of_two(len(rows))
        most = max(power_of_two(most), 2) if most <= _FEW_QUERIES else tokens
        draws_room = tokens if keeps_all else max(count, power_of_two(sum(draws)))
        return Shape(tokens, count, draws_room, most, keeps_all, is_spread)

    def ends(self, groups: int) -> list[int]:
        """Of the fields of a packet, in words."""
        return _layout(self, groups)[1]


@lru_cache(256)
def _layout(shape: Shape, groups: int) -> tuple[list[tuple[int, ...]], list[int]]:
    tokens, rows, draws, *_ = shape
    wide = [(2, tokens), (draws,), (rows,)]  # of int64
    narrow = [(draws, DRAW_WORDS), (rows,), (groups, tokens), (rows + 1,), (rows, 3)]
    words = [*(2 * math.prod(x) for x in wide), *map(math.prod, narrow)]
    return [*wide, *narrow], list(accumulate(words, initial=0))


class Packet(NamedTuple):
    """Views of the words, as arrays or as tensors."""

    inputs: Any  # the tokens and their positions
    kept: Any  # for each draw, its token's place in the step
    owners: Any  # for each row, its sequence's slot, or -1 for padding
    draws: Any
    lengths: Any
    slots: Any  # in each group's KV caches
    starts: Any
    bundles: Any

    @staticmethod
    def over(words: Any, shape: Shape, groups: int, int64: Any) -> "Packet":
        sizes, ends = _layout(shape, groups)
        parts = [words[first:end] for first, end in pairwise(ends)]
        parts[:3] = [part.view(int64) for part in parts[:3]]
        return Packet(
            *[x.reshape(y) if len(y) > 1 else x for x, y in zip(parts, sizes, strict=True)]
        )

    def fill(self, shape: Shape, rows: list[Row], pages: Any, rules: Any) -> None:
        """The arrays are zeros. `pages` and `rules` have an entry for each slot, and a last one for
        padding. A token that the host does not know yet stays 0.
        """
        if shape.most_queries == 1:
            self._fill_for_decoding(rows, pages, rules)
            return
        sequences, *columns, _ = zip(*rows, strict=True)
        firsts, lengths, draws = np.array(columns)
        count, ends = len(rows), lengths.cumsum()
        self.owners[:] = -1
        self.owners[:count] = owners = np.array([x.slot for x in sequences])
        self.starts[1:] = total = ends[-1]
        self.starts[1 : count + 1] = ends
        self.lengths[:count] = firsts + lengths
        positions = np.arange(total) + (firsts + lengths - ends).repeat(lengths)
        self.inputs[1, :total] = positions
        self.slots[:, :total] = _slots(pages, owners.repeat(lengths), positions)
        self.slots[:, total:] = -1
        for (sequence, first, length, _, drafts), end in zip(rows, ends.tolist(), strict=True):
            if drafts is not None:
                self.inputs[0, end - length : end] = [sequence.tokens[first], *drafts]
            elif first < len(sequence.tokens):
                self.inputs[0, end - length : end] = sequence.tokens[first : first + length]
        drawn = draws.sum()
        self.kept[:drawn] = kept = np.arange(drawn) + (ends - draws.cumsum()).repeat(draws)
        self.draws[drawn:] = rules[-1]
        self.draws[:drawn] = rules[owners.repeat(draws)]
        self.draws[:drawn, POSITION] = positions[kept] + 1

    def _fill_for_decoding(self, rows: list[Row], pages: Any, rules: Any) -> None:
        """Padding is a sequence of one token in the scratch page."""
        columns = [(x.tokens[at] if at < len(x.tokens) else 0, at, x.slot) for x, at, *_ in rows]
        columns += [(0, 0, -1)] * (len(self.owners) - len(rows))
        self.inputs[0], self.inputs[1], self.owners[:] = _, positions, owners = np.array(columns).T
        self.slots[:] = _slots(pages, owners, positions)
        self.draws[:] = rules[owners]
        self.draws[:, POSITION] = self.lengths[:] = positions + 1


def _slots(pages: Any, owners: Any, positions: Any) -> Any:
    entries, places = np.divmod(positions, PAGE_SIZE)
    return pages[:, owners, entries] * PAGE_SIZE + places
