"""One completion in the making."""

from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ..ops.sampling import Rule


@dataclass(frozen=True)
class Settings:
    """All that the loop needs of a request's options."""

    new_tokens: int
    rule: Rule = field(default_factory=Rule)
    log_probs: bool = False
    adapter: str | None = None
    chunk: int = 2**31  # the most tokens of the prompt to run in one step


class Sequence:
    """Its tokens are the prompt's and then the new ones, as far as the host knows them."""

    def __init__(self, prompt: Iterable[int], settings: Settings, stream: int = 0) -> None:
        self.tokens = array("i", prompt)
        self.prompt_length = len(self.tokens)
        self.most_tokens = self.prompt_length + settings.new_tokens
        self.settings, self.stream = settings, stream
        self.end_tokens = frozenset(settings.rule.end_tokens)
        self.log_probs: list[float] = []
        self.finish_reason: str | None = None
        # Other tokens than its own that the repetition penalty counts.
        self.also_seen: Iterable[int] = ()
        # Is asked after each new token whether the sequence should stop there.
        self.stops: Callable[[], bool] | None = None

        self.acceptance: float | None = None  # the share of its recent drafts that were right
        self.guess: tuple[int, int] | None = None  # a position, and the draft that it would get

        # What follows is the scheduler's.
        self.slot = -1
        self.pending = 0  # tokens that a step on the GPU has drawn or will draw
        self.computed = 0  # tokens whose keys and values are in the pages, or will be
        # For each group of layers. A page that has left the window is -1.
        self.pages: list[list[int]] = []
        self.keys: list[bytes] = []  # the root's, and then those of whole pages
        self.labelled = 0  # pages

    def new_tokens(self) -> list[int]:
        return self.tokens[self.prompt_length :].tolist()

    def accept(self, token: int, log_prob: float) -> None:
        if self.settings.log_probs:
            self.log_probs.append(log_prob)
        self.tokens.append(token)
        if token in self.end_tokens or (self.stops is not None and self.stops()):
            self.finish_reason = "stop"
        elif len(self.tokens) == self.most_tokens:
            self.finish_reason = "length"
