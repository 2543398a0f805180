"""Chooses the tokens of each step, and gives them pages. It knows nothing of tensors.

Sequences are served in the order in which they came. When the pages run out, the youngest is set
back: it gives up its pages, and waits to be computed again.

The host runs ahead of the GPU, and the GPU keeps the host's order. So a page counts as filled once
a step that fills it is planned, and can be handed on while earlier steps still read it.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice, repeat, takewhile
from typing import NamedTuple

from ._pages import PAGE_SIZE, PagePool, key_of, pages_for
from ._sequence import Sequence

_TOKEN_BYTES = 4
# Gets a group and a number of pages that is more than its blank ones, and may enlarge its pool.
Grow = Callable[[int, int], None]


@dataclass
class Limits:
    sequences: int
    tokens: int = 8192  # of one step
    # Of a step's unfinished prompts, with their earlier tokens, which attention may have to copy.
    context: int = 2**17


class Row(NamedTuple):
    """A sequence's share of a step: `length` tokens from position `first` on."""

    sequence: Sequence
    first: int
    length: int
    draws: int  # from the logits of that many of its last tokens
    drafts: list[int] | None = None  # its last tokens, which are guesses


@dataclass
class Plan:
    adapter: str | None
    rows: list[Row] = field(default_factory=list)  # those that decode come first
    decoding: int = 0
    steps: int = 1  # with more, the GPU itself moves the rows on, by all their tokens at most
    admitted: list[Sequence] = field(default_factory=list)
    # A group of layers, a slot, an entry of its table, and the pages from there on.
    new_pages: list[tuple[int, int, int, list[int]]] = field(default_factory=list)


@dataclass
class Counts:
    prefix_hits: int = 0  # tokens
    set_backs: int = 0


class Scheduler:
    """Layers with the same window are a group, which has a pool of its own."""

    def __init__(self, windows: list[int | None], limits: Limits, counts: Counts) -> None:
        self.windows, self.limits, self.counts = windows, limits, counts
        self.pools = [PagePool() for _ in windows]
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self.has_set_back = False  # in the last call of `plan`
        # The slots in use stay below this number, since a free one is taken before a new one.
        self.most_running = limits.sequences
        self._shares_pages = True
        self._grow: Grow | None = None
        self._slots = list(range(limits.sequences))[::-1]
        self._epoch = 0
        self._adapters: deque[str | None] = deque()  # in the order of their turns

    def add(self, sequence: Sequence) -> None:
        sequence.slot, sequence.pending, sequence.computed = -1, 0, 0
        sequence.pages, sequence.keys = [], []
        self.waiting.append(sequence)
        if sequence.settings.adapter not in self._adapters:
            self._adapters.append(sequence.settings.adapter)

    def remove(self, sequence: Sequence) -> None:
        if sequence.slot < 0:
            self.waiting.remove(sequence)
        else:
            self._release(sequence)
        if not (self.running or self.waiting):
            self._adapters.clear()

    def forget(self) -> None:
        """No page that exists, or that a running sequence goes on to fill, will be found again."""
        self._epoch += 1
        for pool in self.pools:
            pool.forget()

    def demand(self, group: int) -> int:
        """The pages that would let a full batch run to its greatest length."""
        batch = islice(chain(self.running, self.waiting), self.limits.sequences)
        return sum(self.most_pages(group, x.most_tokens) + 1 for x in batch)

    def most_pages(self, group: int, tokens: int) -> int:
        """That a sequence holds at once, on its way to that many tokens."""
        window = self.windows[group]
        whole = pages_for(tokens)
        return whole if window is None else min(whole, pages_for(window + self.limits.tokens) + 1)

    def plan(
        self,
        grow: Grow,
        drafts: Mapping[Sequence, list[int]] | None = None,
        steps: int = 1,
        *,
        shares_pages: bool,
    ) -> Plan | None:
        """The next step, which serves one adapter. None if nothing can run now.

        With drafts it is to run several times, up to `steps`, if every sequence has room for that.
        """
        steps = self._steps_with(drafts, steps) if drafts else 1
        self._grow, self._shares_pages, self.has_set_back = grow, shares_pages, False
        try:
            for _ in range(len(self._adapters)):
                self._adapters.rotate(-1)
                self._fill(plan := Plan(self._adapters[-1], steps=steps), drafts or {})
                if plan.rows:
                    return plan
            return None
        finally:
            self._grow = None  # which refers to our owner

    def _steps_with(self, drafts: Mapping[Sequence, list[int]], most: int) -> int:
        for x in self.running:
            if x.computed + 1 != len(x.tokens):
                return 1
            room = min(x.most_tokens - len(x.tokens), self.limits.tokens)
            most = min(most, room // (1 + len(drafts.get(x, ()))))
        return 1 if self.waiting and self._slots else max(most, 1)

    def reject(self, sequence: Sequence) -> None:
        """After a step with drafts: what follows its accepted tokens counts as not computed."""
        sequence.computed = len(sequence.tokens) - 1

    def _fill(self, plan: Plan, drafts: Mapping[Sequence, list[int]]) -> None:
        prefills = []
        tokens, context = max(self.limits.tokens - len(self.running), 1), self.limits.context

        def prefill(sequence: Sequence) -> None:
            nonlocal tokens, context
            first = sequence.computed
            count = min(left := len(sequence.tokens) - first, tokens, sequence.settings.chunk)
            if count > 0 and context > 0 and self._make_room(plan, sequence, count):
                prefills.append(Row(sequence, first, count, int(count == left)))
                sequence.computed += count
                sequence.pending += count == left
                self._label(sequence)
                tokens, context = tokens - count, context - first - count

        # Only sequences that come later are set back, so none that is in the plan.
        for sequence in self.running:
            length, first = len(sequence.tokens) + sequence.pending, sequence.computed
            if sequence.settings.adapter != plan.adapter or length >= sequence.most_tokens:
                continue
            if length - first > 1:
                prefill(sequence)
                continue
            own = drafts.get(sequence) if drafts else None
            count = 1 if own is None else 1 + len(own)
            reach = count * plan.steps
            # Most steps begin no page.
            if (reach == 1 and first % PAGE_SIZE) or self._make_room(plan, sequence, reach):
                plan.rows.append(Row(sequence, first, count, count, own))
                sequence.computed += reach
                sequence.pending += plan.steps
        while tokens > 0 and context > 0 and not self.has_set_back:
            if (admitted := self._admitted(plan)) is None:
                break
            prefill(admitted)
        if plan.steps > 1 and all(row.length == 1 for row in plan.rows):
            # Those with drafts were set back, or have another adapter.
            for sequence, first, *_ in plan.rows:
                sequence.computed, sequence.pending = first + 1, 1
            plan.steps = 1
        plan.decoding = len(plan.rows)
        plan.rows += prefills

    def _has_room(self, needed: list[int]) -> bool:
        for group, (pool, count) in enumerate(zip(self.pools, needed, strict=True)):
            if pool.blank < count and self._grow is not None:
                self._grow(group, count)
        return all(pool.free >= count for pool, count in zip(self.pools, needed, strict=True))

    def _make_room(self, plan: Plan, sequence: Sequence, count: int) -> bool:
        """Pages for that many more tokens. False if the sequence has been set back instead."""
        self._leave_window(sequence)
        needed = [max(pages_for(sequence.computed + count) - len(x), 0) for x in sequence.pages]
        while not self._has_room(needed):
            youngest = self.running[-1]
            self._release(youngest)
            self.waiting.appendleft(youngest)
            self.counts.set_backs += 1
            self.has_set_back = True
            if youngest is sequence:
                return False
        for group, (pool, pages) in enumerate(zip(self.pools, sequence.pages, strict=True)):
            if taken := [pool.take() for _ in range(needed[group])]:
                plan.new_pages.append((group, sequence.slot, len(pages), taken))
                pages += taken
        return True

    def _first_seen(self, group: int, position: int) -> int:
        """The first page that a query there sees."""
        window = self.windows[group]
        return 0 if window is None else max(position - window + 1, 0) // PAGE_SIZE

    def _leave_window(self, sequence: Sequence) -> None:
        for group, pages in enumerate(sequence.pages):
            end = self._first_seen(group, sequence.computed)
            if end > 0 and pages[end - 1] >= 0:
                self._label(sequence)
                behind = list(takewhile(lambda page: page >= 0, reversed(pages[:end])))
                self.pools[group].give_back(behind)
                pages[end - len(behind) : end] = [-1] * len(behind)

    def _root_of(self, sequence: Sequence) -> bytes:
        return key_of(b"", repr((self._epoch, sequence.settings.adapter)).encode())

    def _keys_of(self, sequence: Sequence, pages: int) -> list[bytes]:
        keys, size = sequence.keys, PAGE_SIZE * _TOKEN_BYTES
        tokens = sequence.tokens[(len(keys) - 1) * PAGE_SIZE : pages * PAGE_SIZE].tobytes()
        for first in range(0, len(tokens), size):
            keys.append(key_of(keys[-1], tokens[first : first + size]))
        return keys

    def _borrowed_keys(self, sequence: Sequence, root: bytes) -> list[bytes]:
        """Those that it has in common with the youngest, since comparing is faster than hashing."""
        if not self.running or (other := self.running[-1]).keys[:1] != [root]:
            return [root]
        own, theirs = sequence.tokens.tobytes(), other.tokens.tobytes()
        sizes = range(0, min(len(theirs), len(own)) + 1, PAGE_SIZE * _TOKEN_BYTES)
        return other.keys[: bisect_left(sizes, True, key=lambda size: own[:size] != theirs[:size])]

    def _label(self, sequence: Sequence) -> None:
        """Its whole pages whose tokens are known."""
        whole = min(sequence.computed, len(sequence.tokens)) // PAGE_SIZE
        if not sequence.keys or whole <= sequence.labelled:
            return
        keys = self._keys_of(sequence, whole)
        for pool, pages in zip(self.pools, sequence.pages, strict=True):
            for entry in range(sequence.labelled, whole):
                if pages[entry] >= 0:
                    pool.label(pages[entry], keys[entry + 1])
        sequence.labelled = whole

    def _found(self, sequence: Sequence) -> list[list[int]]:
        """For each group, the pages of the longest prefix that every group has all it needs of."""
        if not self._shares_pages:
            return [[] for _ in self.pools]
        if sequence.keys[:1] != [root := self._root_of(sequence)]:
            sequence.keys = self._borrowed_keys(sequence, root)
        # The last token must run, for its logits.
        count = (len(sequence.tokens) - 1) // PAGE_SIZE
        keys = self._keys_of(sequence, count)[1 : count + 1]
        found = [list(map(pool.find, keys, repeat(-1))) for pool in self.pools]
        while True:
            firsts = [self._first_seen(group, count * PAGE_SIZE) for group in range(len(found))]
            needed = [pages[first:count] for pages, first in zip(found, firsts, strict=True)]
            gaps = [first + x.index(-1) for first, x in zip(firsts, needed, strict=True) if -1 in x]
            if not gaps:
                return [[-1] * first + x for first, x in zip(firsts, needed, strict=True)]
            count = min(gaps)

    def _admitted(self, plan: Plan) -> Sequence | None:
        """The first that waits, if there is room for all the tokens that it has so far."""
        if not self.waiting or len(self.running) >= self.most_running:
            return None
        sequence = self.waiting[0]
        if sequence.pending or sequence.settings.adapter != plan.adapter:
            return None
        found, length = self._found(sequence), len(sequence.tokens)
        shared = len(found[0])
        for pool, pages in zip(self.pools, found, strict=True):
            pool.share(pages)
        # And a page for each of the others, or it would soon be set back.
        rest, spare = length - shared * PAGE_SIZE, len(self.running)
        if not self._has_room([self.most_pages(x, rest) + spare for x in range(len(found))]):
            self._give_back(found)
            return None
        self.running.append(self.waiting.popleft())
        sequence.slot, sequence.pages = self._slots.pop(), found
        sequence.computed, sequence.labelled = shared * PAGE_SIZE, shared
        plan.admitted.append(sequence)
        plan.new_pages += [(group, sequence.slot, 0, [*x]) for group, x in enumerate(found) if x]
        self.counts.prefix_hits += sequence.computed
        return sequence

    def _give_back(self, tables: list[list[int]]) -> None:
        """The last first, so that a prefix outlives what follows it."""
        for pool, pages in zip(self.pools, tables, strict=True):
            pool.give_back(reversed(pages))

    def _release(self, sequence: Sequence) -> None:
        self._label(sequence)
        self._give_back(sequence.pages)
        self.running.remove(sequence)
        self._slots.append(sequence.slot)
        sequence.slot, sequence.computed, sequence.pages = -1, 0, []
