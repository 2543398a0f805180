"""The sequences being decoded: their state on the GPU, and the work that moves it on a token."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops import decoding
from ..ops.decoding import LENGTHS, SLOTS, STEPS
from ._attention import Decode, Packing, Prefill
from ._cache import KvCache
from ._graphs import Graphs
from ._request import Request
from ._runner import Runner
from ._survey import Survey

PAGE_SIZE = 16
# Up to here the host would take longer to launch a prefill than the GPU to run it.
_MOST_TOKENS_IN_GRAPH = 512


class GraphKey(NamedTuple):
    """All about a request that its graph depends on."""

    sequences: int
    capacity: int  # in tokens, of the longest sequence
    rule: decoding.Rule
    pad_token: int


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


class DecodingState:
    def __init__(
        self, runner: Runner, survey: Survey, key: GraphKey, caches: list[KvCache]
    ) -> None:
        def zeros(*shape: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=runner.device)

        count = key.sequences
        self.key, self._survey, self._caches = key, survey, caches
        self.tokens = zeros(key.capacity, count, dtype=torch.int64)
        self.progress = zeros(4, count, dtype=torch.int32)
        self.pages = zeros(count, key.capacity // PAGE_SIZE, dtype=torch.int32)
        self.inputs = zeros(2, count, dtype=torch.int64)  # the next step's tokens and positions
        self.arrivals = zeros(count * max(x.heads for x in survey.layers), dtype=torch.int32)
        self.seed = zeros(dtype=torch.int64)
        has_penalty = key.rule.repetition_penalty != 1
        self.seen = zeros(count, survey.vocabulary, dtype=torch.bool) if has_penalty else None
        self.logits = zeros(0, dtype=runner.dtype)  # the latest
        # The prompts' tokens, positions and slots, and where each starts. Padding is one more.
        self._prompts = zeros(3, _MOST_TOKENS_IN_GRAPH, dtype=torch.int64)
        self._starts = zeros(count + 2, dtype=torch.int32)
        self._tables: dict[Hashable, Tensor] = {}
        self._graphs = Graphs()

    def _run(self, runner: Runner, key: int | str, work: Callable[[], Tensor]) -> Tensor:
        is_captured = self._survey.can_capture and not runner.is_reference
        return self._graphs.run(key, work) if is_captured else work()

    def _common(self, runner: Runner, positions: Tensor) -> tuple[Any, ...]:
        """The fields of every `Step`."""
        capacity = min(self.key.capacity, self._survey.longest or self.key.capacity)
        return self._caches, positions, self._tables, capacity, runner.applies_softcap

    def prefill(self, runner: Runner, request: Request, seed: int) -> None:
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
        if self.seen is not None:
            rows, columns = request.penalised.nonzero().T
            self.seen.zero_()[rows, prompts[rows, columns]] = True
        grid = torch.stack([prompts, positions, slots])
        if request.chunk < lengths.max():
            self.logits = self._prefill_in_chunks(runner, grid, request.chunk)
            return
        total = prefilled_tokens(request)
        packed = prompts.new_zeros(3, total)
        packed[2] = -1
        packed[:, : int(lengths.sum())] = grid[:, positions >= 0]
        self._starts.copy_(torch.cat([_starts_of(lengths), lengths.new_full((1,), total)]))
        if total > _MOST_TOKENS_IN_GRAPH:
            self.logits = self._prefill(runner, packed.to(runner.device), int(lengths.max()))
        else:
            work = partial(self._prefill, runner, self._prompts[:, :total].copy_(packed), total)
            self.logits = self._run(runner, total, work)

    def _logits(
        self, runner: Runner, packed: Tensor, kept: Tensor, queries: Packing, keys: Packing | None
    ) -> Tensor:
        step = Prefill(*self._common(runner, packed[1]), queries, keys)  # type: ignore[call-arg]
        return runner.logits(step, packed[0], kept.long())

    def _prefill(self, runner: Runner, packed: Tensor, longest: int) -> Tensor:
        queries = Packing(self._starts, longest, packed[2])
        return self._choose(self._logits(runner, packed, self._starts[1:-1] - 1, queries, None))

    def _prefill_in_chunks(self, runner: Runner, grid: Tensor, chunk: int) -> Tensor:
        """`grid` has the padded prompts' tokens, positions and slots."""

        def packing(part: Tensor) -> tuple[Tensor, Packing]:
            is_token = part[1] >= 0
            lengths, packed = is_token.sum(1), part[:, is_token].to(runner.device)
            starts = _starts_of(lengths).to(runner.device)
            return packed, Packing(starts, int(lengths.max()), packed[2])

        grid = grid[:, :, (grid[1] >= 0).any(0)]
        for first in range(0, grid.shape[2], chunk):
            packed, queries = packing(grid[:, :, first : first + chunk])
            # A sequence that has not begun yet has no last token, and any will do.
            kept, keys = (queries.starts[1:] - 1).clamp(min=0), packing(grid[:, :, : first + chunk])
            logits = self._logits(runner, packed, kept, queries, keys[1])
        return self._choose(logits)

    def _choose(self, logits: Tensor) -> Tensor:
        """Moves on by a token, and returns the logits."""
        rule = self.key.rule
        chosen = decoding.sample(logits, self.seen, self.seed, self.progress[STEPS], rule)
        state = self.progress, self.tokens, self.seen, self.pages, self.inputs
        decoding.ADVANCE.call(chosen, *state, PAGE_SIZE, rule.end_tokens, self.key.pad_token, None)
        return logits

    def _step(self, runner: Runner) -> Tensor:
        places = self.progress[SLOTS], self.pages, self.progress[LENGTHS], self.arrivals
        step = Decode(*self._common(runner, self.inputs[1]), *places)  # type: ignore[call-arg]
        return self._choose(runner.logits(step, self.inputs[0]))

    def step(self, runner: Runner) -> None:
        self.logits = self._run(runner, "step", partial(self._step, runner))
