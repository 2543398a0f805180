"""Speculative decoding: guessing the next few tokens, so that one step can confirm them all.

How many to guess follows from how often each sequence's guesses were right, and from an estimate
of what a step costs. No clock is read, so a call takes the same steps every time.
"""

from collections.abc import Iterable
from dataclasses import replace

from ..models._linear_attention import NO_WAY_BACK
from ..models._slower import warn_slower
from ..ops.drafting import continuation
from ._loop import Loop
from ._packet import MOST_TOKENS_IN_GRAPH
from ._runner import Runner
from ._sequence import Sequence
from ._survey import Survey
from ._unsupported import Unsupported
from ._worker import LONGEST_BURST

# With the token before them, that is what the fused projections take.
USUAL_DRAFTS = 7
MOST_DRAFTS = 15

# The weight of the latest guess in a sequence's acceptance.
_RATE = 0.15
# An H200's figures, in microseconds. Only their proportions matter.
_BYTES_A_MICROSECOND, _LAYER, _LAYER_WITH_DRAFTS, _ROUND_TRIP = 4e6, 15, 10, 300
# With this many tokens, a step's products take as long as reading their weights.
_BALANCED_TOKENS = 200


def _microseconds(survey: Survey, tokens: int) -> float:
    reading = survey.weight_bytes / _BYTES_A_MICROSECOND
    return reading * (1 + tokens / _BALANCED_TOKENS) + _LAYER * len(survey.layers)


def _may_draft(sequence: Sequence) -> bool:
    """The repetition penalty would have to count the earlier drafts."""
    room = sequence.most_tokens - len(sequence.tokens) - sequence.pending
    is_decoding = sequence.computed + 1 == len(sequence.tokens) + sequence.pending
    return is_decoding and room > 1 and sequence.settings.rule.repetition_penalty == 1


def _room_of(sequence: Sequence, length: int) -> int:
    return min(length, sequence.most_tokens - len(sequence.tokens) - 1)


class Drafter:
    _first_acceptance = 0.5

    def __init__(self, most: int = USUAL_DRAFTS) -> None:
        self.most = min(most, MOST_DRAFTS)

    def warn_if_idle(self, loop: Loop) -> None:
        if loop.survey.states:
            warn_slower("nothing is drafted", NO_WAY_BACK, "Ask for no drafts with this model.")

    def release(self) -> None:
        """Frees its memory."""

    def forget(self) -> None:
        """Drops what it has cached."""

    def learn(self, sequence: Sequence, right: int, is_then_wrong: bool) -> None:
        acceptance = self._first_acceptance if sequence.acceptance is None else sequence.acceptance
        acceptance = 1 - (1 - acceptance) * (1 - _RATE) ** right
        sequence.acceptance, sequence.guess = acceptance * (1 - _RATE * is_then_wrong), None

    def _chance(self, sequence: Sequence) -> float:
        """That its next draft is right."""
        raise NotImplementedError

    def _microseconds_to_draft(self, rows: int, length: int) -> float:
        return 0.0

    def burst(self, loop: Loop) -> int:
        """The steps that may run on one call of `propose`."""
        return 1

    def length_for(self, loop: Loop) -> int:
        """The drafts for each sequence that give the most tokens a second. It may be 0."""
        running, survey = loop.scheduler.running, loop.survey
        chances = [x for x in map(self._chance, filter(_may_draft, running)) if x > 0]
        if not chances:
            return 0
        rows, powers = len(running), chances
        best, most_rate, tokens = 0, rows / _microseconds(survey, rows), float(rows)
        extra = _ROUND_TRIP / self.burst(loop) + _LAYER_WITH_DRAFTS * len(survey.layers)
        for length in range(1, min(self.most, (MOST_TOKENS_IN_GRAPH - rows) // len(chances)) + 1):
            tokens += sum(powers)
            powers = [x * y for x, y in zip(powers, chances, strict=True)]
            time = _microseconds(survey, rows + length * len(chances)) + extra
            if (
                rate := tokens / (time + self._microseconds_to_draft(len(chances), length))
            ) > most_rate:
                best, most_rate = length, rate
        return best

    def propose(self, loop: Loop, length: int) -> dict[Sequence, list[int]]:
        """No step is running, so all the sequences' tokens are known."""
        hopeful = (x for x in loop.scheduler.running if _may_draft(x) and self._chance(x) > 0)
        return {x: drafts for x, drafts in self._drafts(hopeful, length) if drafts}

    def _drafts(
        self, sequences: Iterable[Sequence], length: int
    ) -> Iterable[tuple[Sequence, list[int]]]:
        raise NotImplementedError


class NgramDrafter(Drafter):
    """While it does not draft, it still guesses each token, to learn when drafts would pay."""

    def burst(self, loop: Loop) -> int:
        """The steps after a sequence's end are wasted, and so a short answer gets short bursts."""
        new = max(len(x.tokens) - x.prompt_length for x in loop.scheduler.running)
        return 1 if loop.survey.has_wide_heads else min(2 + new // 8, LONGEST_BURST)

    def _chance(self, sequence: Sequence) -> float:
        tokens, guess = sequence.tokens, sequence.guess
        if guess is None or guess[0] < len(tokens):
            if guess is not None and guess[1] >= 0:
                is_right = tokens[guess[0]] == guess[1]
                self.learn(sequence, int(is_right), not is_right)
            guess = sequence.guess = len(tokens), next(iter(continuation(tokens, 1)), -1)
        if guess[1] < 0:
            return 0.0
        return self._first_acceptance if sequence.acceptance is None else sequence.acceptance

    def _drafts(
        self, sequences: Iterable[Sequence], length: int
    ) -> Iterable[tuple[Sequence, list[int]]]:
        return ((x, continuation(x.tokens, _room_of(x, length))) for x in sequences)


class ModelDrafter(Drafter):
    """A smaller model runs on a loop of its own, whose prefix cache spares it all but the newest
    tokens. It draws with the same noise as the large one, so that the two tend to agree.
    """

    _first_acceptance = 0.8
    # While it does not draft, hope grows by this share in each step, so that it tries again.
    _RECOVERY = 0.005

    def __init__(self, loop: Loop, runner: Runner) -> None:
        super().__init__()
        self._loop, self._runner = loop, runner
        loop.inspect(runner)
        loop.shares_pages = True

    def warn_if_idle(self, loop: Loop) -> None:
        super().warn_if_idle(loop)
        super().warn_if_idle(self._loop)

    def forget(self) -> None:
        self._loop.scheduler.forget()

    def release(self) -> None:
        self._loop.abandon()

    def _chance(self, sequence: Sequence) -> float:
        longest, first = self._loop.survey.longest or 2**62, self._first_acceptance
        if len(sequence.tokens) + self.most > longest or self._loop.survey.states:
            return 0.0
        acceptance = first if sequence.acceptance is None else sequence.acceptance
        sequence.acceptance = acceptance + self._RECOVERY * max(first - acceptance, 0)
        return acceptance

    def _microseconds_to_draft(self, rows: int, length: int) -> float:
        return _ROUND_TRIP + length * _microseconds(self._loop.survey, rows)

    def _drafts(
        self, sequences: Iterable[Sequence], length: int
    ) -> Iterable[tuple[Sequence, list[int]]]:
        copies = {}
        for x in sequences:
            rule = x.settings.rule._replace(least_steps=0)
            settings = replace(x.settings, new_tokens=_room_of(x, length), rule=rule, adapter=None)
            copies[x] = Sequence(x.tokens, settings, x.stream + len(x.tokens) - x.prompt_length)
        self._loop.add(copies.values())
        while self._loop.sequences:
            self._loop.step(self._runner)
        self._loop.drain()
        return ((x, copy.new_tokens()) for x, copy in copies.items())


def check_vocabularies(runner: Runner, draft: Runner) -> None:
    if (runner.known_tokens, runner.device) != (draft.known_tokens, draft.device):
        raise Unsupported(
            f"the draft model has {draft.known_tokens} tokens on {draft.device}, and the model"
            f" {runner.known_tokens} on {runner.device}",
            "Use a draft model with the same vocabulary, on the same device.",
        )
