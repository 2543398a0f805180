"""What `generate` keeps for a model between calls, and how a call becomes the loop's sequences."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .. import _observe
from ..ops.sampling import stream_of
from ._call import Call, CallReader
from ._drafts import Drafter
from ._loop import Loop
from ._memory import power_of_two
from ._runner import Runner
from ._sequence import Sequence
from ._unsupported import Unsupported

# More sequences than this wait for their turns.
_MOST_SLOTS = 1024


def _sequences_of(call: Call, seed: int) -> list[Sequence]:
    sequences = []
    for index, (row, length) in enumerate(zip(call.prompts.tolist(), call.lengths, strict=True)):
        sequences.append(Sequence(row[-length:], call.settings, stream_of(seed, index)))
        if call.penalised is not None:
            sequences[-1].also_seen = call.prompts[index, call.penalised[index]].tolist()
    return sequences


def _column(sequences: list[Sequence], step: int, pad: int) -> list[int] | None:
    """Each sequence's new token of that step, once all have it or have ended."""
    column = []
    for x in sequences:
        has_token = x.prompt_length + step < len(x.tokens)
        if not has_token and x.finish_reason is None:
            return None
        column.append(x.tokens[x.prompt_length + step] if has_token else pad)
    return column if any(x.prompt_length + step < len(x.tokens) for x in sequences) else None


class Session:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._is_busy = False
        self._loop: Loop | None = None
        self.reader = CallReader()

    @contextlib.contextmanager
    def turn(self) -> Iterator["Session"]:
        with self._lock:
            if self._is_busy:
                raise Unsupported("it is called from within another call, on the same model")
            self._is_busy = True
            try:
                yield self
            finally:
                self._is_busy = False

    def clear(self) -> None:
        with self._lock:
            self._loop, self.reader = None, CallReader()

    def loop_for(self, rows: int, kv_dtype: torch.dtype | None) -> Loop:
        slots, loop = min(power_of_two(rows), _MOST_SLOTS), self._loop
        if loop is None or loop.limits.sequences < slots or loop.kv_dtype != kv_dtype:
            loop = self._loop = Loop(slots, kv_dtype)
        return loop


def check_call(loop: Loop, runner: Runner, call: Call) -> None:
    known = runner.known_tokens
    if call.prompts.numpy().astype("uint64").max() >= known:
        raise IndexError(f"warpsmith.generate: `input_ids` has tokens outside 0 to {known - 1}")
    prompt, new = max(call.lengths), call.settings.new_tokens
    if (longest := loop.survey.longest) is not None and prompt + new - 1 > longest:
        remedy = "Ask for fewer tokens."
        raise Unsupported(f"its positions change or end after {longest} tokens", remedy)
    if shortage := loop.shortage(prompt + new):
        raise torch.OutOfMemoryError(
            f"warpsmith.generate: {prompt} + {new} tokens {shortage}; ask for a smaller"
            " `max_new_tokens`"
        )


def run_call(
    loop: Loop, runner: Runner, call: Call, seed: int, drafter: Drafter | None, streamer: Any
) -> Tensor:
    """The prompts and their new tokens, on the CPU."""
    _observe.note("generate", "graph" if runner.has_kernels else "reference")
    sequences, pad, streamed = _sequences_of(call, seed), call.pad_token or 0, 0
    if streamer is not None:
        streamer.put(call.prompts)
    try:
        loop.drafter, loop.shares_pages = drafter, len(sequences) > 1
        loop.add(sequences)
        while loop.sequences:
            loop.step(runner)
            while streamer is not None and (column := _column(sequences, streamed, pad)):
                streamer.put(torch.tensor(column, device="cpu"))
                streamed += 1
        loop.drain()
        # No page serves a later call, whose last bits would then depend on this one.
        loop.scheduler.forget()
    except BaseException:
        loop.abandon()
        raise
    finally:
        loop.drafter = None
    if streamer is not None:
        streamer.end()
    rows = [x.new_tokens() for x in sequences]
    width = max(map(len, rows))
    new = torch.tensor([row + [pad] * (width - len(row)) for row in rows], device="cpu")
    return torch.cat([call.prompts, new], 1)
