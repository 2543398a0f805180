"""What an `Engine` gives its callers: requests, their pieces and their results."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeout
from dataclasses import dataclass
from typing import Any, NamedTuple

from ._sequence import Sequence
from ._text import TextStream, text_of


@dataclass(frozen=True)
class Completion:
    """`tokens` are the new ones alone. `text` is None without a tokenizer, and `log_probs` unless
    they were asked for. `finish_reason` is "stop", "length" or "cancelled".
    """

    tokens: list[int]
    text: str | None
    log_probs: list[float] | None
    finish_reason: str


@dataclass(frozen=True)
class Result(Completion):
    """All `n` completions of a prompt. Its other fields are the first one's."""

    completions: list[Completion]


class Piece(NamedTuple):
    """The next tokens, and the whole characters that they complete."""

    tokens: list[int]
    text: str | None


class Request:
    """A prompt that an engine is working on. Iterate over it, with `for` or `async for`, to get its
    first completion piece by piece.
    """

    def __init__(
        self, sequences: list[Sequence], tokenizer: Any, cancel: Callable[["Request"], None]
    ) -> None:
        self._sequences, self._tokenizer, self._cancel = sequences, tokenizer, cancel
        self._left = len(sequences)
        self._end: Future[None] = Future()
        self._listeners: list[Callable[[], object]] = []

    def _tell(self, ended: int = 0, error: BaseException | None = None) -> None:
        """The engine's thread calls this after new tokens, or when some sequences have ended."""
        self._left -= ended
        if not self._end.done() and (error is not None or self._left == 0):
            self._end.set_result(None) if error is None else self._end.set_exception(error)
        for listener in tuple(self._listeners):
            with contextlib.suppress(RuntimeError):  # its event loop has closed
                listener()

    def _completion(self, sequence: Sequence) -> Completion:
        tokens = sequence.new_tokens()
        text = None if self._tokenizer is None else text_of(self._tokenizer, tokens)
        log_probs = sequence.log_probs.copy() if sequence.settings.log_probs else None
        return Completion(tokens, text, log_probs, str(sequence.finish_reason))

    def result(self, timeout: float | None = None) -> Result:
        """Waits for the end. After `timeout` seconds it raises TimeoutError, but work goes on."""
        try:
            self._end.result(timeout)
        except FutureTimeout:
            raise TimeoutError(f"warpsmith: the request has not ended in {timeout} s") from None
        completions = list(map(self._completion, self._sequences))
        return Result(**vars(completions[0]), completions=completions)

    def cancel(self) -> None:
        """Its result then has the tokens so far. A request that has ended stays as it is."""
        if not self._end.done():
            self._cancel(self)

    def _pieces(self, wake: Callable[[], object]) -> Iterator[Piece | None]:
        """None means that the caller should wait until it is woken."""
        sequence = self._sequences[0]
        stream = None if self._tokenizer is None else TextStream(self._tokenizer)
        given = sequence.prompt_length
        self._listeners.append(wake)
        try:
            while True:
                is_last = self._end.done()
                tokens = sequence.tokens[given:].tolist()
                given += len(tokens)
                has_news = bool(tokens) or is_last
                text = stream.push(tokens, is_last=is_last) if stream and has_news else None
                if tokens or text:
                    yield Piece(tokens, text)
                if is_last:
                    return self._end.result()
                yield None
        finally:
            self._listeners.remove(wake)

    def __iter__(self) -> Iterator[Piece]:
        news = threading.Event()
        for piece in self._pieces(news.set):
            if piece is None:
                news.wait()
                news.clear()
            else:
                yield piece

    async def __aiter__(self) -> AsyncIterator[Piece]:
        news, loop = asyncio.Event(), asyncio.get_running_loop()
        for piece in self._pieces(lambda: loop.call_soon_threadsafe(news.set)):
            if piece is None:
                await news.wait()
                news.clear()
            else:
                yield piece
