"""The sequences being decoded: their state on the GPU, and the work that moves it on a token."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...ops import decoding
from ...ops.attention import varlen_attention
from ...ops.decoding import LENGTHS, SLOTS, STEPS
from ._graphs import Graphs
from ._network import Network, Places
from ._request import Request

PAGE_SIZE = 16
# Up to here the host would take longer to launch a prefill than the GPU to run it.
_MOST_TOKENS_IN_GRAPH = 512


class Form(NamedTuple):
    """All about a request that its graph depends on."""

    sequences: int
    capacity: int  # in tokens, of the longest sequence
    rule: decoding.Rule
    pad_token: int


class Packing(NamedTuple):
    """Sequences end to end."""

    starts: Tensor
    longest: int
    slots: Tensor


def pages_of(request: Request) -> Tensor:
    """That each sequence needs. Its last token is never stored."""
    return (request.lengths + request.new_tokens - 2) // PAGE_SIZE + 1


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def prefilled_tokens(request: Request) -> int:
    """Short prompts are padded, so that a few graphs serve them all."""
    tokens = int(request.lengths.clamp(max=request.chunk).sum())
    return tokens if tokens > _MOST_TOKENS_IN_GRAPH else power_of_two(max(tokens, 8))


def _starts_of(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).int()


class Batch:
    def __init__(self, network: Network, form: Form, caches: Tensor) -> None:
        def zeros(*shape: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=network.device)

        count = form.sequences
        self.form = form
        self.caches = caches
        self.tokens = zeros(form.capacity, count, dtype=torch.int64)
        self.progress = zeros(4, count, dtype=torch.int32)
        self.pages = zeros(count, form.capacity // PAGE_SIZE, dtype=torch.int32)
        self.hidden = zeros(count, network.embedding.shape[1], dtype=network.dtype)
        self.angles = zeros(count, network.head_size, dtype=torch.float32)
        self.all_angles = zeros(form.capacity, network.head_size, dtype=torch.float32)
        self.arrivals = zeros(count, network.key_heads, dtype=torch.int32)
        self.seed = zeros(dtype=torch.int64)
        has_penalty = form.rule.repetition_penalty != 1
        self.seen = zeros(count, network.vocabulary, dtype=torch.bool) if has_penalty else None
        self.logits = zeros(0, dtype=network.dtype)  # the latest
        # The prompts' tokens, positions and slots, and where each starts. Padding is one more.
        self._prompts = zeros(3, _MOST_TOKENS_IN_GRAPH, dtype=torch.int64)
        self._starts = zeros(count + 2, dtype=torch.int32)
        self._graphs = Graphs()

    def _run(self, network: Network, key: int | str, work: Callable[[], Tensor]) -> Tensor:
        return work() if network.is_reference else self._graphs.run(key, work)

    def prefill(self, network: Network, request: Request, seed: int) -> None:
        """Runs the prompts, packed end to end, and chooses the first tokens."""
        prompts, lengths, needed = request.prompts, request.lengths, pages_of(request)
        entries = torch.arange(self.pages.shape[1], device="cpu")
        pages = ((needed.cumsum(0) - needed)[:, None] + entries).where(
            entries < needed[:, None], -1
        )
        positions = torch.arange(-prompts.shape[1], 0, device="cpu") + lengths[:, None]
        slots = (
            pages.gather(1, positions.clamp(min=0) // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE
        )
        progress = lengths.new_zeros(self.progress.shape)
        progress[LENGTHS] = lengths
        self.progress.copy_(progress)
        self.pages.copy_(pages)
        self.seed.fill_(seed)
        self.all_angles.copy_(network.angles(self.form.capacity))
        if self.seen is not None:
            rows, columns = request.penalised.nonzero().T
            self.seen.zero_()[rows, prompts[rows, columns]] = True
        grid = torch.stack([prompts, positions, slots])
        if request.chunk < lengths.max():
            self.logits = self._prefill_in_chunks(network, grid, request.chunk)
            return
        total = prefilled_tokens(request)
        packed = prompts.new_zeros(3, total)
        packed[2] = -1
        packed[:, : int(lengths.sum())] = grid[:, positions >= 0]
        self._starts.copy_(torch.cat([_starts_of(lengths), lengths.new_full((1,), total)]))
        if total > _MOST_TOKENS_IN_GRAPH:
            self.logits = self._prefill(network, packed.to(network.device), int(lengths.max()))
        else:
            work = partial(self._prefill, network, self._prompts[:, :total].copy_(packed), total)
            self.logits = self._run(network, total, work)

    def _hidden(
        self, network: Network, packed: Tensor, queries: Packing, keys: Packing | None = None
    ) -> Tensor:
        """Of packed tokens. They attend to `keys` in the cache, or else to each other."""
        tokens, positions, slots = packed
        places = Places(self.all_angles[positions], slots, self.caches)
        seen = keys or queries

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            q, k = network.store(layer, q, k, v, places)
            if keys is not None:
                k, v = self.caches[layer].flatten(1, 2)[:, keys.slots]
            lengths = queries.starts, seen.starts, queries.longest, seen.longest
            scale, window = network.scales[layer], network.windows[layer]
            return varlen_attention(q, k, v, *lengths, is_causal=True, scale=scale, window=window)

        return network.hidden(network.embed(tokens), attend)

    def _prefill(self, network: Network, packed: Tensor, longest: int) -> Tensor:
        hidden = self._hidden(network, packed, Packing(self._starts, longest, packed[2]))
        return self._choose(network, hidden[self._starts[1:-1] - 1])

    def _prefill_in_chunks(self, network: Network, grid: Tensor, chunk: int) -> Tensor:
        """`grid` has the padded prompts' tokens, positions and slots."""

        def packing(part: Tensor) -> tuple[Tensor, Packing]:
            is_token = part[1] >= 0
            lengths, packed = is_token.sum(1), part[:, is_token].to(network.device)
            starts = _starts_of(lengths).to(network.device)
            return packed, Packing(starts, int(lengths.max()), packed[2])

        grid = grid[:, :, (grid[1] >= 0).any(0)]
        for first in range(0, grid.shape[2], chunk):
            packed, queries = packing(grid[:, :, first : first + chunk])
            hidden = self._hidden(network, packed, queries, packing(grid[:, :, : first + chunk])[1])
        return self._choose(network, hidden[queries.starts[1:] - 1])

    def _choose(self, network: Network, hidden: Tensor) -> Tensor:
        """Moves on by a token, and returns the logits."""
        rule, logits = self.form.rule, network.logits(hidden)
        chosen = decoding.sample(logits, self.seen, self.seed, self.progress[STEPS], rule)
        decoding.ADVANCE.call(
            chosen,
            *(self.progress, self.tokens, self.seen, self.pages),
            *(network.embedding, self.all_angles, self.hidden, self.angles),
            *(PAGE_SIZE, rule.end_tokens, self.form.pad_token, None),
        )
        return logits

    def _step(self, network: Network) -> Tensor:
        places = Places(self.angles, self.progress[SLOTS], self.caches)
        where = self.pages, self.progress[LENGTHS], self.arrivals

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            paged = decoding.Paged(self.caches[layer, 0], self.caches[layer, 1], *where)
            return network.attend_to_cache(layer, q, k, v, places, paged)

        return self._choose(network, network.hidden(self.hidden, attend))

    def step(self, network: Network) -> None:
        self.logits = self._run(network, "step", partial(self._step, network))
