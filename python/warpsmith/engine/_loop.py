"""The engine's one loop, for one model. The host plans a step while the GPU runs earlier ones."""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..ops.checksum import CHECKSUM
from ._memory import KvMemory, power_of_two
from ._runner import Inspector, Runner
from ._scheduler import Counts, Limits, Scheduler
from ._sequence import Sequence
from ._survey import Survey
from ._unsupported import Unsupported
from ._worker import STEPS_AHEAD, Ticket, Worker

if TYPE_CHECKING:
    from ._drafts import Drafter

# After running out of memory, steps shrink by halves down to this.
_FEWEST_TOKENS = 256
# Growing means new graphs, which a few more idle pages are not worth.
_WORTH_GROWING = 1.25


@dataclass
class Totals(Counts):
    tokens: int = 0
    drafts: int = 0
    drafts_accepted: int = 0


@contextlib.contextmanager
def decoding_on(device: torch.device) -> Iterator[None]:
    # Each is entered only if need be, since a call of `generate` waits for them.
    idle: Any = contextlib.nullcontext()
    is_cast = torch.is_autocast_enabled(device.type)
    with (
        torch.inference_mode(False) if torch.is_inference_mode_enabled() else idle,
        torch.no_grad(),
        torch.autocast(device.type, enabled=False) if is_cast else idle,
        torch.cuda.device(device) if device.type == "cuda" else idle,
    ):
        yield


class Loop:
    """One thread uses it at a time. It holds the model only through the runners that it is lent."""

    def __init__(
        self,
        slots: int,
        kv_dtype: torch.dtype | None = None,
        max_memory: float | None = None,
        *,
        shares_pages: bool = True,
    ) -> None:
        self.limits, self.totals = Limits(slots), Totals()
        self.kv_dtype, self._max_memory, self.shares_pages = kv_dtype, max_memory, shares_pages
        self.drafter: Drafter | None = None
        self.sequences: dict[Sequence, None] = {}  # those that have not ended, the oldest first
        self._inspector = Inspector()
        self._refusal: tuple[str, str] | None = None
        self._launched: deque[Ticket] = deque()
        self._worker: Worker | None = None
        self._checksum: Tensor | None = None
        self._is_cramped = self._has_newcomers = False
        self.survey: Survey
        self.memory: KvMemory
        self.scheduler: Scheduler

    def inspect(self, runner: Runner) -> Survey:
        """Comes before anything else, and whenever the model may have changed."""
        if self._inspector.has_changed(runner):
            try:
                self.start_over()
                self.survey, self._device = runner.survey(), runner.device
            except Unsupported as unsupported:
                self._refusal = str(unsupported), unsupported.remedy
            except BaseException:
                self._inspector = Inspector()
                raise
            else:
                self._refusal = None
                self.start_over()
        if self._refusal is not None:
            raise Unsupported(*self._refusal)
        self.memory.look_again()
        return self.survey

    def check_weights(self, runner: Runner) -> None:
        """Drops the prefix cache if any value in the model has changed since the last call."""
        before, self._checksum = self._checksum, CHECKSUM.call(runner.tensors(), None)
        if not self._is_blank() and (before is None or not torch.equal(before, self._checksum)):
            self.scheduler.forget()

    def _is_blank(self) -> bool:
        return all(pool.blank >= pool.size - 1 for pool in self.scheduler.pools)

    def _drop_storage(self) -> None:
        # A step that is still running would write to a mailbox that is no longer its own.
        if self._worker is not None and self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        self._launched.clear()
        self._worker = None

    def start_over(self) -> None:
        """Frees the caches and the graphs, whatever state they are in. Sequences keep their tokens,
        and wait to be computed again.
        """
        self._drop_storage()
        if "survey" in vars(self):
            self.memory = KvMemory(self.survey, self._device, self.kv_dtype, self._max_memory)
            self.scheduler = Scheduler(self.memory.windows, self.limits, self.totals)
            unfinished, self.sequences = [x for x in self.sequences if x.finish_reason is None], {}
            self.add(unfinished)
        if self.drafter is not None:
            self.drafter.release()

    def abandon(self) -> None:
        """Forgets every sequence too, and lets go of the model's modules."""
        self.sequences = {}
        self._inspector.let_go()
        self.limits.tokens, self._is_cramped = Limits.tokens, False
        self.start_over()

    def _working_bytes(self) -> int:
        logits = 4 * self.limits.sequences * self.survey.vocabulary
        # Running out has shown that this estimate was too low, so it grows as the steps shrink.
        return (
            (Limits.tokens * self.survey.token_bytes + logits) * Limits.tokens // self.limits.tokens
        )

    def _pages_for(self, tokens: int) -> list[int]:
        groups = range(len(self.memory.pages))
        return [self.scheduler.most_pages(group, tokens - 1) + 1 for group in groups]

    def shortage(self, tokens: int) -> str | None:
        """Why even one sequence of that length cannot fit, or None."""
        memory, pages = self.memory, self._pages_for(tokens)
        if all(x <= y for x, y in zip(pages, memory.pages, strict=True)):
            return None
        if (needed := memory.bytes_of(pages, 1)) > memory.budget(self._working_bytes()):
            memory.look_again()
        if needed <= (budget := memory.budget(self._working_bytes())):
            return None
        return (
            f"need {needed / 2**20:,.2f} MiB of KV cache, and it may take {budget / 2**20:,.2f} MiB"
        )

    def _grow(self, group: int, blank: int) -> None:
        memory, scheduler, pool = self.memory, self.scheduler, self.scheduler.pools[group]
        least, may_evict = max(pool.size, 1) + blank - pool.blank, pool.free >= blank
        most = memory.pages_within_budget(group, self._working_bytes(), for_idle_pages=may_evict)
        if most <= pool.size or (may_evict and most < _WORTH_GROWING * pool.size):
            return
        if self._is_cramped and len(memory.pages) > 1:
            oldest = scheduler.most_pages(group, next(iter(self.sequences)).most_tokens - 1) + 1
            if pool.size >= oldest:  # the others take turns in what it needs
                return
            pages = min(oldest, most)
        else:
            pages = memory.ample(group, least, scheduler.demand(group) + 1, most)
        memory.grow(group, pages)
        pool.grow(pages)
        if self._worker is not None:
            self._worker.forget_graphs()

    def _grow_states(self) -> None:
        """For as many sequences as there are, within the budget. The others wait."""
        states, wanted = self.memory.states, min(len(self.sequences), self.limits.sequences)
        if wanted > states.slots:
            pages = self._pages_for(max(x.most_tokens for x in self.sequences))
            most = min(
                self.memory.slots_within_budget(self._working_bytes(), pages), self.limits.sequences
            )
            if (slots := min(power_of_two(wanted), most)) > states.slots:
                states.grow(slots)
                if self._worker is not None:
                    self._worker.forget_graphs()
        self.scheduler.most_running, self._has_newcomers = states.slots, False

    def add(self, sequences: Iterable[Sequence]) -> None:
        self._has_newcomers = True
        for sequence in sequences:
            self.sequences[sequence] = None
            self.scheduler.add(sequence)

    def cancel(self, sequence: Sequence) -> None:
        if sequence in self.sequences:
            sequence.finish_reason = "cancelled"
            self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        del self.sequences[sequence]
        self.scheduler.remove(sequence)

    def drain(self) -> None:
        """Once no sequence is left: waits for the steps that ran past their ends."""
        while self._launched:
            self._collect()
        self.limits.tokens, self._is_cramped = Limits.tokens, False

    def step(self, runner: Runner) -> list[Sequence]:
        """Moves on, and returns the sequences that have new tokens. There may be none yet."""
        try:
            return self._step(runner)
        except torch.OutOfMemoryError:
            if self.limits.tokens <= _FEWEST_TOKENS:
                raise
        # Outside the handler, whose traceback holds the step's tensors.
        self.limits.tokens, self._is_cramped = self.limits.tokens // 2, True
        self.totals.set_backs += len(self.scheduler.running)
        self.start_over()
        return []

    def _step(self, runner: Runner) -> list[Sequence]:
        if self._launched and self._launched[0].is_redrafted:
            return self._collect()
        drafts, steps = None, 1
        if self.survey.states:
            if self._has_newcomers:
                self._grow_states()
        elif self.drafter is not None and (length := self.drafter.length_for(self)):
            if self._launched:  # drafts follow from the latest tokens
                return self._collect()
            drafts, steps = self.drafter.propose(self, length), self.drafter.burst(self)
        is_first = self._is_blank()
        shares_pages = self.shares_pages and not self.survey.states
        plan = self.scheduler.plan(self._grow, drafts, steps, shares_pages=shares_pages)
        if plan is None:
            return self._collect() if self._launched else self._get_unstuck()
        if self._worker is None:
            self._worker = Worker(self.survey, self.memory, self._device, self.limits.sequences)
        self._launched += self._worker.launch(runner, plan, is_first=is_first)
        return self._collect() if drafts or len(self._launched) > STEPS_AHEAD else []

    def _get_unstuck(self) -> list[Sequence]:
        """Nothing runs, and the oldest sequence does not fit. Other groups may have its memory."""
        if self.scheduler.running or not self.scheduler.waiting or self.scheduler.has_set_back:
            return []
        length = len(self.scheduler.waiting[0].tokens)
        raise torch.OutOfMemoryError(f"warpsmith: the KV cache has no room for {length} tokens")

    def _collect(self) -> list[Sequence]:
        assert self._worker is not None
        ticket = self._launched.popleft()
        tokens, log_probs, inputs = self._worker.collect(ticket)
        changed, end = [], 0
        for sequence, _, _, draws, drafts in ticket.rows:
            first, end = end, end + draws
            if draws == 0 or sequence.finish_reason is not None:
                continue
            sequence.pending -= 1
            sequence.accept(tokens[first], log_probs[first])
            if drafts is not None:
                drafts = drafts if inputs is None else inputs[first + 1 : end]
                self._verify(sequence, drafts, tokens[first:end], log_probs[first:end])
            changed.append(sequence)
            if sequence.finish_reason is not None:
                self._end(sequence)
        self.totals.tokens += len(changed)
        return changed

    def _verify(
        self, sequence: Sequence, drafts: list[int], tokens: list[int], log_probs: list[float]
    ) -> None:
        """A draft that is the token drawn at its position makes the next draw count too. So the
        tokens are those that would have come without drafts.
        """
        right = 0
        while right < len(drafts) and drafts[right] == tokens[right] and not sequence.finish_reason:
            right += 1
            sequence.accept(tokens[right], log_probs[right])
        self.scheduler.reject(sequence)
        assert self.drafter is not None
        self.drafter.learn(sequence, right, right < len(drafts))
        self.totals.tokens += right
        self.totals.drafts += len(drafts)
        self.totals.drafts_accepted += right
