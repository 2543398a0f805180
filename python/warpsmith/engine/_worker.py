"""Runs the scheduler's plans on the device, and fetches their tokens.

A step's last kernel writes its tokens into the host's memory, and also sets up the next step. So
while a batch only decodes and begins no page, a step is one launch of a graph, with no copy. A
step with drafts also finds the next ones, so that a burst of such steps can be launched at once.
"""

from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ops import decoding, drafting, sampling
from ..ops._rounding import FP8
from ._attention import Decode, Extend, Packing, Prefill, Step
from ._bundles import bundles_of, most_in_bundle
from ._graphs import Graphs
from ._memory import KvMemory, power_of_two
from ._packet import MOST_TOKENS_IN_GRAPH, Packet, Shape
from ._pages import PAGE_SIZE, pages_for
from ._runner import Runner
from ._scheduler import Plan, Row
from ._sequence import Sequence
from ._states import StepStates
from ._survey import Survey

# Steps that are queued beyond the one whose tokens the host waits for, so that the GPU never does.
STEPS_AHEAD = 2
LONGEST_BURST = 8
_LEAST_CAPACITY = 2048
# A block reads so many keys in the time that cutting them would add, on an H200. Beyond those, it
# may have one of these shares of all: half of what each of the GPU's blocks reads on average.
_KEYS_ALONE = 1536
_SHARES = 528


class Ticket(NamedTuple):
    """For a step that was launched."""

    rows: list[Row]
    turn: int
    arrival: torch.cuda.Event | None
    is_redrafted: bool  # its drafts are not the rows', but the GPU's


def _reach(rows: list[Row], steps: int) -> int:
    return max(row.first + row.length * steps for row in rows)


class Worker:
    def __init__(self, survey: Survey, memory: KvMemory, device: torch.device, slots: int) -> None:
        self._survey, self._memory, self._device = survey, memory, device
        self._groups, self._rows = len(memory.windows), power_of_two(slots)
        self._most_in_bundle = most_in_bundle(survey.largest_group)
        self._fewest_heads = min(x.heads for x in survey.layers)
        self._is_fp8 = memory.caches[0].keys.dtype == FP8
        zeros = partial(torch.zeros, device=device)
        self._latest = zeros(slots, dtype=torch.int64)
        self._seen = zeros(slots, survey.vocabulary, dtype=torch.bool)
        heads = max(x.heads for x in survey.layers)
        self._arrivals = zeros(max(decoding.MOST_SEQUENCES, self._rows) * heads, dtype=torch.int32)
        # Each row may verify a few drafts.
        most = 2 * max(MOST_TOKENS_IN_GRAPH, self._rows)
        self._words = zeros(
            Shape(most, most, most, 1, True).ends(self._groups)[-1], dtype=torch.int32
        )
        self._mailbox = self._on_host(LONGEST_BURST + 2, most, 2)
        self._outbox = self._on_host(*self._mailbox.shape[:2])
        self._turn, self._turn_on_host = zeros((), dtype=torch.int32), 0
        # For each slot, and then for padding.
        self._rules = np.zeros((slots + 1, sampling.DRAW_WORDS), np.int32)
        self._rules[-1] = np.frombuffer(sampling.Rule().packed(0, 0), np.int32)
        self._pages = np.zeros((self._groups, slots + 1, 0), np.int32)
        self._widen(_LEAST_CAPACITY)

    def _on_host(self, *sizes: int) -> Tensor:
        is_pinned = self._device.type == "cuda"
        return torch.empty(sizes, dtype=torch.int32, device="cpu", pin_memory=is_pinned)

    def _widen(self, tokens: int) -> None:
        """For sequences of that length. The tables are part of every graph."""
        self._capacity = min(power_of_two(tokens), self._survey.longest or 2**62)
        entries = pages_for(self._capacity)
        self._pages = np.pad(self._pages, ((0, 0), (0, 0), (0, entries - self._pages.shape[2])))
        sizes = self._groups, self._rows, entries
        self._row_pages = torch.zeros(sizes, dtype=torch.int32, device=self._device)
        self._constants: dict[Hashable, Tensor] = {}
        self._histories: dict[int, Tensor] = {}  # by their rows
        self._graphs = Graphs()
        # The last step's sequences and shape, if the GPU is ready to move them on again.
        self._last: tuple[list[Sequence], Shape] | None = None

    def forget_graphs(self) -> None:
        self._graphs.clear()

    def _take_changes(self, plan: Plan) -> None:
        if (longest := _reach(plan.rows, plan.steps)) > self._capacity:
            self._widen(longest)
        for group, slot, first, pages in plan.new_pages:
            # Those of a sequence that was set back at once may not fit, and are not needed.
            own = self._pages[group, slot, first : first + len(pages)]
            own[:] = pages[: len(own)]
        for sequence in (x for x in plan.admitted if x.slot >= 0):
            self._memory.states.clear(sequence.slot)
            settings, rule = sequence.settings, sequence.settings.rule
            words = rule.packed(
                sequence.stream, sequence.prompt_length, log_probs=settings.log_probs
            )
            self._rules[sequence.slot] = np.frombuffer(words, np.int32)
            self._rules[sequence.slot, sampling.SLOT] = sequence.slot
            if rule.repetition_penalty != 1:
                tokens = np.array([*sequence.tokens, *sequence.also_seen], np.int64)
                known = torch.from_numpy(tokens[tokens < self._seen.shape[1]])
                self._seen[sequence.slot].zero_().index_fill_(0, known.to(self._device), True)

    def _are_even(self, rows: list[Row]) -> bool:
        """Whether the longest would not keep the GPU waiting for one block."""
        positions = [row.first for row in rows]
        return max(positions) <= _KEYS_ALONE + sum(positions) * self._fewest_heads // _SHARES

    def _bundles_of(self, rows: list[Row]) -> Any:
        windows, slots = self._memory.windows, [row.sequence.slot for row in rows]
        if None not in windows or self._most_in_bundle < 2:
            return None
        pages = self._pages[windows.index(None)]
        if np.diff(pages[slots, 0]).all():
            return None
        positions = np.array([row.first for row in rows])
        whole = pages[slots, : positions.max() // PAGE_SIZE]
        return bundles_of(whole, positions, self._most_in_bundle)

    def _sent(
        self,
        shape: Shape,
        rows: list[Row],
        words: Tensor | None,
        steps: int = 1,
        bundles: Any = None,
    ) -> Tensor:
        """The step's packet, on the device: in `words` if they are given."""
        host = self._on_host(count := shape.ends(self._groups)[-1])
        (array := host.numpy())[:] = 0
        packet = Packet.over(array, shape, self._groups, np.int64)
        packet.fill(shape, rows, self._pages, self._rules)
        if bundles is not None:
            packet.bundles[: len(rows)] = bundles
            packet.bundles[len(rows) :, 1] = range(len(rows), shape.rows)
        pages = self._on_host(self._groups, shape.rows, pages_for(_reach(rows, steps)))
        pages.numpy()[:] = self._pages[:, packet.owners, : pages.shape[2]]
        self._row_pages[:, : shape.rows, : pages.shape[2]].copy_(pages, non_blocking=True)
        words = torch.empty_like(host, device=self._device) if words is None else words[:count]
        words.copy_(host, non_blocking=True)
        if unknown := sum(row.first >= len(row.sequence.tokens) for row in rows):
            wide, first = words[: shape.ends(0)[3]].view(torch.int64), shape.ends(0)[2] // 2
            torch.index_select(self._latest, 0, wide[first : first + unknown], out=wide[:unknown])
        return words

    def _history(self, shape: Shape) -> Tensor:
        if shape.rows not in self._histories:
            self._histories[shape.rows] = self._words.new_zeros(shape.rows, self._capacity)
        return self._histories[shape.rows]

    def _send_history(self, shape: Shape, rows: list[Row]) -> None:
        host = self._on_host(len(rows), max(row.first for row in rows) + 1)
        for line, row in zip(host.numpy(), rows, strict=True):
            line[: row.first + 1] = row.sequence.tokens
        self._history(shape)[: len(rows), : host.shape[1]].copy_(host, non_blocking=True)

    def _common(self, runner: Runner, shape: Shape, packet: Packet) -> tuple[Any, ...]:
        """The fields of every `Step`."""
        memory, pages = self._memory, self._row_pages[:, : shape.rows]
        constants = self._constants, self._capacity, runner.applies_softcap
        places = packet.inputs[1], packet.slots, pages, packet.lengths
        return memory.caches, memory.groups, *constants, *places

    def _run(
        self, runner: Runner, adapter: str | None, shape: Shape, packet: Packet, step: Step
    ) -> None:
        kept = None if shape.keeps_all else packet.kept
        starts = None if isinstance(step, Decode) else packet.starts
        states = (
            StepStates(self._memory.states, packet.owners, starts) if self._survey.states else None
        )
        logits = runner.logits(step, states, packet.inputs[0], kept, adapter)
        drawn = sampling.SAMPLE.call(logits, packet.draws, self._seen, None)
        moving = None, None
        if isinstance(step, Decode):
            first = shape.ends(self._groups)[4]
            places = self._words[first : first + (1 + self._groups) * shape.rows]
            moving = packet.inputs, places.view(-1, shape.rows)  # type: ignore[assignment]
        state = self._latest, self._seen, self._mailbox, self._turn
        sampling.ADVANCE.call(*drawn, packet.draws, *state, *moving, None)
        if isinstance(step, Extend) and shape.keeps_all:
            texts = drawn[0], packet.starts, self._history(shape), self._row_pages, PAGE_SIZE
            inputs = packet.inputs, packet.draws, packet.lengths, packet.slots
            drafting.REDRAFT.call(*texts, *inputs, self._outbox, self._turn, None)

    def _run_in_place(self, runner: Runner, adapter: str | None, shape: Shape) -> None:
        packet = Packet.over(self._words, shape, self._groups, torch.int64)
        common = self._common(runner, shape, packet)
        step: Step
        if shape.most_queries == 1:
            step = Decode(*common, self._arrivals, shape.is_fused)  # type: ignore[call-arg]
            if shape.has_bundles:
                step.bundles = decoding.Bundles(packet.bundles, self._most_in_bundle)
        else:
            step = Extend(*common, packet.starts, shape.most_queries)  # type: ignore[call-arg]
            if shape.is_spread:
                tokens = torch.arange(shape.tokens, dtype=torch.int32, device=self._device)
                rows = torch.searchsorted(packet.starts[1:-1], tokens, right=True)
                is_real = tokens < packet.starts[-1]
                own = step.pages.index_select(1, rows), (step.positions + 1).int() * is_real
                step.spread = Decode(*common[:-2], *own, self._arrivals)  # type: ignore[call-arg]
                step.spread.earlier = (tokens - packet.starts[rows]) * is_real
        self._run(runner, adapter, shape, packet, step)

    def _packing(self, lengths: list[int], slots: Any = None) -> Packing:
        def sent(values: Any) -> Tensor:
            (host := self._on_host(len(values))).numpy()[:] = values
            return host.to(self._device, non_blocking=True)

        slots = None if slots is None else sent(slots)
        return Packing(sent(np.cumsum([0, *lengths])), max(lengths), slots)

    def _keys_of(self, rows: list[Row], group: int) -> Packing:
        window, parts = self._memory.windows[group], []
        for sequence, first, length, *_ in rows:
            seen = np.arange(0 if window is None else max(first - window + 1, 0), first + length)
            parts.append(
                self._pages[group, sequence.slot, seen // PAGE_SIZE] * PAGE_SIZE + seen % PAGE_SIZE
            )
        return self._packing(list(map(len, parts)), np.concatenate(parts))

    def _prefill(self, runner: Runner, plan: Plan, rows: list[Row], *, is_first: bool) -> None:
        shape = Shape.of(rows, is_padded=False)
        packet = Packet.over(self._sent(shape, rows, None), shape, self._groups, torch.int64)
        single = sum(row.drafts is None for row in rows[: min(plan.decoding, len(rows) - 1)])
        others, keys = rows[single:], None
        if any(row.first > 0 for row in others):
            keys = [self._keys_of(others, group) for group in range(self._groups)]
        queries = self._packing([row.length for row in others])
        step = Prefill(*self._common(runner, shape, packet), single, queries, keys, is_first)  # type: ignore[call-arg]
        self._run(runner, plan.adapter, shape, packet, step)

    def _has_fixed_shape(self, plan: Plan) -> bool:
        """Whether the step should attend to the pages alone."""
        tokens = sum(row.length for row in plan.rows)
        if plan.decoding == len(plan.rows) == tokens:
            return True
        # The kernel that reads pages for long queries takes no fp8.
        is_odd = self._survey.has_wide_heads or (self._is_fp8 and plan.decoding < len(plan.rows))
        return tokens <= MOST_TOKENS_IN_GRAPH and not is_odd

    def _ticket(self, rows: list[Row], *, is_redrafted: bool = False) -> Ticket:
        turn, arrival = self._turn_on_host, None
        self._turn_on_host = (turn + 1) % len(self._mailbox)
        if self._device.type == "cuda":
            arrival = torch.cuda.current_stream(self._device).record_event()
        return Ticket(rows, turn, arrival, is_redrafted)

    def launch(self, runner: Runner, plan: Plan, *, is_first: bool) -> list[Ticket]:
        """One for each of the plan's steps. `is_first` says that the caches held nothing before."""
        self._take_changes(plan)
        # Those whose token is still on the GPU come first, and those with drafts after the others.
        rows = sorted(
            plan.rows[: plan.decoding], key=lambda x: (x.first < len(x.sequence.tokens), x.length)
        )
        rows += plan.rows[plan.decoding :]
        sequences, last, self._last = [row.sequence for row in rows], self._last, None
        if not self._has_fixed_shape(plan):
            self._prefill(runner, plan, rows, is_first=is_first)
            return [self._ticket(rows)]
        moves_on = plan.steps == 1 and all(x.length == 1 and x.first % PAGE_SIZE for x in rows)
        if last is not None and last[0] == sequences and moves_on and not plan.admitted:
            shape = last[1]
        else:
            shape, bundles = Shape.of(rows, is_padded=True), None
            if shape.most_queries == 1 and len(rows) > 1:
                bundles = self._bundles_of(rows)
                is_fused = len(rows) <= decoding.MOST_SEQUENCES or self._are_even(rows)
                shape = shape._replace(has_bundles=bundles is not None, is_fused=is_fused)
            self._sent(shape, rows, self._words, plan.steps, bundles)
        if plan.steps > 1:
            self._send_history(shape, rows)
        work, tickets = partial(self._run_in_place, runner, plan.adapter, shape), []
        is_captured = runner.has_kernels and self._survey.can_capture
        for step in range(plan.steps):
            self._graphs.run((plan.adapter, shape), work) if is_captured else work()
            tickets.append(self._ticket(rows, is_redrafted=step > 0))
        self._last = (sequences, shape) if shape.most_queries == 1 else None
        return tickets

    def collect(self, ticket: Ticket) -> tuple[list[int], list[float], list[int] | None]:
        """Waits for the step. For each draw, it gives the token, its log-probability and, if the
        GPU chose that, the token before.
        """
        if ticket.arrival is not None:
            ticket.arrival.synchronize()
        place = ticket.turn, slice(sum(row.draws for row in ticket.rows))
        words = self._mailbox.numpy()[place]
        inputs = self._outbox.numpy()[place].tolist() if ticket.is_redrafted else None
        return words[:, 0].tolist(), words.view(np.float32)[:, 1].tolist(), inputs
