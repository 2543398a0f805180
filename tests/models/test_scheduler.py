"""The page pool and the scheduler, as state machines. No model and no tensor takes part."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from warpsmith.engine._pages import PAGE_SIZE, SCRATCH, PagePool, pages_for
from warpsmith.engine._scheduler import Counts, Limits, Scheduler
from warpsmith.engine._sequence import Sequence, Settings

QUICK = settings(max_examples=150, stateful_step_count=60, deadline=None, derandomize=True)


class Pool(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pool, self.held, self.contents, self.idle = PagePool(), Counter(), {}, []

    @rule(more=st.integers(0, 3))
    def grow(self, more):
        self.pool.grow(self.pool.size + more)

    @precondition(lambda self: self.pool.free)
    @rule(key=st.none() | st.sampled_from([b"a", b"b", b"c", b"d"]))
    def take(self, key):
        had_blank, page = self.pool.blank, self.pool.take()
        assert page != SCRATCH and page not in self.held and page < self.pool.size
        assert page not in self.idle if had_blank else page == self.idle.pop(0)
        self.held[page], self.contents[page] = 1, key
        if key is not None:
            self.pool.label(page, key)
            assert self.pool.find(key) is not None

    @rule(key=st.sampled_from([b"a", b"b", b"c", b"d"]))
    def share(self, key):
        if (page := self.pool.find(key)) is not None:
            assert self.contents[page] == key
            self.pool.share([-1, page])
            self.held[page] += 1
            self.idle = [x for x in self.idle if x != page]

    @precondition(lambda self: self.held)
    @rule(data=st.data())
    def give_back(self, data):
        page = data.draw(st.sampled_from(sorted(self.held)))
        self.pool.give_back([page, -1])
        self.held -= Counter([page])
        if page not in self.held and self.pool.find(self.contents[page]) == page:
            self.idle.append(page)

    @rule()
    def forget(self):
        self.pool.forget()
        self.idle = []
        assert not any(map(self.pool.find, self.contents.values()))

    @invariant()
    def every_page_is_in_one_state(self):
        assert self.pool.in_use == len(self.held)
        assert self.pool.free - self.pool.blank == len(self.idle)


def next_token(tokens, adapter):
    return hash((*tokens, len(adapter or ""))) % 3


class Engine(RuleBasedStateMachine):
    """A slot of this cache holds all that its keys depend on. Each query checks what it sees."""

    MOST_TOKENS = 90

    @initialize(
        windows=st.sampled_from([[None], [5], [None, 20], [16, 33]]),
        slots=st.integers(1, 4),
        tokens=st.sampled_from([3, 20, 200]),
        spare=st.integers(1, 12),
        shares=st.booleans(),
    )
    def start(self, windows, slots, tokens, spare, shares):
        self.scheduler = Scheduler(windows, Limits(slots, tokens, 60), Counts())
        self.most_pages, self.shares = pages_for(self.MOST_TOKENS) + spare, shares
        self.caches, self.tables = [{} for _ in windows], [{} for _ in windows]
        self.latest, self.launched, self.live, self.all = {}, [], [], []
        self.version, self.oldest_version = 0, {}

    def grow(self, group, blank):
        pool = self.scheduler.pools[group]
        pool.grow(min(max(pool.size, 1) + blank - pool.blank, self.most_pages))

    @rule(
        stem=st.sampled_from([0, 1]),
        shared=st.integers(0, 50),
        own=st.lists(st.integers(0, 2), min_size=1, max_size=5),
        new=st.integers(1, 35),
        adapter=st.sampled_from([None, None, "a"]),
        chunk=st.sampled_from([7, 2**31]),
    )
    def add(self, stem, shared, own, new, adapter, chunk):
        sequence = Sequence([stem] * shared + own, Settings(new, adapter=adapter, chunk=chunk))
        self.scheduler.add(sequence)
        self.live.append(sequence)
        self.all.append(sequence)
        self.oldest_version[sequence] = self.version

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def cancel(self, data):
        sequence = self.live[data.draw(st.integers(0, len(self.live) - 1))]
        sequence.finish_reason = "cancelled"
        self.end(sequence)

    @rule()
    def change_the_weights(self):
        self.version += 1
        self.scheduler.forget()

    def end(self, sequence):
        self.live.remove(sequence)
        self.scheduler.remove(sequence)

    def run(self, row, adapter):
        sequence, drawn = row.sequence, []
        tokens = sequence.tokens.tolist()
        if row.first >= len(tokens):
            tokens = self.latest[sequence.slot]
        tokens = (tokens + (row.drafts or []))[: row.first + row.length]
        assert len(tokens) == row.first + row.length < sequence.most_tokens
        for window, cache, table in zip(
            self.scheduler.windows, self.caches, self.tables, strict=True
        ):
            for place in range(max(row.first - window + 1, 0) if window else 0, len(tokens)):
                slot = table[sequence.slot, place // PAGE_SIZE], place % PAGE_SIZE
                assert slot[0] > SCRATCH
                if place >= row.first:
                    cache[slot] = tokens[: place + 1], adapter, self.version
                assert cache[slot][:2] == (tokens[: place + 1], adapter)
                assert cache[slot][2] >= self.oldest_version[sequence]
        for end in range(len(tokens) - row.draws + 1, len(tokens) + 1):
            drawn.append(next_token(tokens[:end], adapter))
            self.latest[sequence.slot] = [*tokens, drawn[-1]]
        return drawn

    def moved_on(self, row, drawn, adapter):
        """As the GPU does within a burst. It guesses the same again."""
        drafts = row.drafts or []
        right = next((i for i, x in enumerate(drafts) if x != drawn[i]), len(drafts))
        text = self.latest[row.sequence.slot][: row.first + 1] + drawn[: right + 1]
        self.latest[row.sequence.slot] = text
        row = row._replace(first=row.first + right + 1)
        return row, self.run(row, adapter)

    def launch(self, drafts=None, steps=1):
        plan = self.scheduler.plan(self.grow, drafts, steps, shares_pages=self.shares)
        if plan is None:
            return False
        for group, slot, first, pages in plan.new_pages:
            self.tables[group] |= {(slot, first + i): page for i, page in enumerate(pages)}
        limits = self.scheduler.limits
        assert sum(row.length for row in plan.rows[plan.decoding :]) <= limits.tokens
        assert len({row.sequence.slot for row in plan.rows}) == len(plan.rows) <= limits.sequences
        assert all(row.sequence.settings.adapter == plan.adapter for row in plan.rows)
        self.launched.append([(row, self.run(row, plan.adapter)) for row in plan.rows])
        for _ in range(plan.steps - 1):
            assert plan.decoding == len(plan.rows) and any(row.drafts for row in plan.rows)
            self.launched.append([self.moved_on(*x, plan.adapter) for x in self.launched[-1]])
        return True

    def collect(self):
        for row, drawn in self.launched.pop(0):
            if not drawn or (sequence := row.sequence).finish_reason:
                continue
            sequence.pending -= 1
            for token, draft in zip(drawn, [*(row.drafts or ()), None], strict=True):
                sequence.accept(token, 0.0)
                if token != draft or sequence.finish_reason:
                    break
            if row.drafts:
                self.scheduler.reject(sequence)
            if sequence.finish_reason:
                self.end(sequence)

    @rule(count=st.integers(1, 20), ahead=st.integers(0, 2))
    def step(self, count, ahead):
        for _ in range(count):
            self.launch()
            while len(self.launched) > ahead:
                self.collect()

    @rule(guesses=st.lists(st.integers(0, 2), min_size=1, max_size=18), steps=st.integers(1, 8))
    def verify(self, guesses, steps):
        while self.launched:
            self.collect()
        rooms = {x: x.most_tokens - len(x.tokens) - 1 for x in self.scheduler.running}
        self.launch({x: guesses[:room] for x, room in rooms.items() if room}, steps)
        while self.launched:
            self.collect()

    @invariant()
    def no_page_leaks(self):
        for group, pool in enumerate(self.scheduler.pools):
            tables = [[x for x in y.pages[group] if x >= 0] for y in self.scheduler.running]
            assert pool.in_use == len(set().union(*tables))
            window = self.scheduler.windows[group]
            most = window and pages_for(window + max(self.scheduler.limits.tokens, 19)) + 2
            assert not window or all(len(x) <= most for x in tables)

    def teardown(self):
        """Every sequence ends, with the tokens that it would have alone."""
        for _ in range(20_000 if hasattr(self, "live") else 0):
            if not self.live:
                break
            if self.launch() or self.launched:
                self.collect()
        for sequence in getattr(self, "all", ()):
            assert sequence.finish_reason is not None
            tokens, adapter = sequence.tokens.tolist(), sequence.settings.adapter
            places = range(sequence.prompt_length, len(tokens))
            assert sequence.new_tokens() == [next_token(tokens[:end], adapter) for end in places]
        assert not any(pool.in_use for pool in getattr(getattr(self, "scheduler", 0), "pools", ()))


TestPool, TestEngine = Pool.TestCase, Engine.TestCase
TestPool.settings = TestEngine.settings = QUICK
