"""The thread that runs an engine's loop for as long as it has requests."""

import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from .. import _backend
from ._drafts import ModelDrafter, NgramDrafter, check_vocabularies
from ._loop import Loop, decoding_on
from ._pages import PAGE_SIZE
from ._requests import Request
from ._runner import Runner
from ._sequence import Sequence
from ._unsupported import Unsupported


class Server:
    """Only its thread touches the loop. Others leave their wishes in two lists."""

    def __init__(self, model: Any, draft: Any, loop: Loop) -> None:
        self.loop, self._model, self._draft = loop, model, draft
        self._backend = _backend.current()
        self._thread = ThreadPoolExecutor(1, "warpsmith-engine")
        self._lock = threading.Lock()
        self._arrived: list[tuple[list[Request], torch.cuda.Stream | None]] = []
        self._cancelled: list[Request] = []
        self._is_awake = False
        self._requests: dict[Sequence, Request] = {}
        self._draft_loop = Loop(loop.limits.sequences)
        self.seconds = 0.0  # that it has had work
        with _backend.backend(self._backend):
            runner = self._inspected()
        if loop.drafter is not None:
            loop.drafter.warn_if_idle(loop)
        self.device, self.known_tokens = runner.device, runner.known_tokens

    def _inspected(self) -> Runner:
        try:
            runner = Runner(self._model, evaluates=True)
            with decoding_on(runner.device):
                self.loop.inspect(runner)
                if self._draft == "ngram":
                    self.loop.drafter = NgramDrafter()
                elif self._draft is not None:
                    check_vocabularies(runner, draft := Runner(self._draft, evaluates=True))
                    self.loop.drafter = ModelDrafter(self._draft_loop, draft)
        except Unsupported as unsupported:
            raise unsupported.for_engine() from None
        return runner

    def add(self, requests: list[Request]) -> None:
        stream = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None
        with self._lock:
            self._arrived.append((requests, stream))
            if not self._is_awake:
                self._thread.submit(self._serve)
                self._is_awake = True

    def cancel(self, request: Request) -> None:
        with self._lock:
            self._cancelled.append(request)

    def cancel_all(self) -> None:
        with self._lock:
            arrived = [x for requests, _ in self._arrived for x in requests]
            self._cancelled += [*arrived, *self._requests.copy().values()]

    def release(self) -> None:
        self._thread.submit(self._release).result()

    def _release(self) -> None:
        self.loop.abandon()
        self.loop.drafter = None
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def _admit(self, arrived: list[tuple[list[Request], torch.cuda.Stream | None]]) -> Runner:
        sequences = [
            x for requests, _ in arrived for request in requests for x in request._sequences
        ]
        # The caller's last work, such as an optimizer's step, comes first.
        for stream in {stream for _, stream in arrived if stream is not None}:
            torch.cuda.current_stream(self.device).wait_stream(stream)
        runner = self._inspected()
        if self.loop.shares_pages and any(x.most_tokens > PAGE_SIZE for x in sequences):
            self.loop.check_weights(runner)
        self.loop.add(sequences)
        return runner

    def _report(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if sequence.finish_reason is not None:
                self._requests.pop(sequence)._tell(ended=1)
            elif (request := self._requests[sequence])._listeners:
                request._tell()

    def _work(self) -> None:
        runner, clock = None, time.perf_counter()
        while True:
            with self._lock:
                arrived, cancelled, self._arrived, self._cancelled = (
                    self._arrived,
                    self._cancelled,
                    [],
                    [],
                )
                for requests, _ in arrived:
                    self._requests |= {
                        x: request for request in requests for x in request._sequences
                    }
                if not self._requests:
                    self._is_awake = False
                    return
            if arrived:
                runner = self._admit(arrived)
            assert runner is not None
            for sequence in (x for request in cancelled for x in request._sequences):
                if sequence in self._requests:
                    self.loop.cancel(sequence)
                    self._report([sequence])
            changed = self.loop.step(runner) if self.loop.sequences else []
            if not self.loop.sequences:
                self.loop.drain()
            before, clock = clock, time.perf_counter()
            self.seconds += clock - before
            self._report(changed)

    def _serve(self) -> None:
        while True:
            try:
                with _backend.backend(self._backend), decoding_on(self.device):
                    return self._work()
            except BaseException as error:
                # The frames hold the step's tensors, for as long as anyone keeps the error.
                traceback.clear_frames(error.__traceback__)
                self._fail(error)

    def _fail(self, error: BaseException) -> None:
        with self._lock:
            failed, self._requests = set(self._requests.values()), {}
        try:
            self.loop.abandon()
        except Exception as second:  # as after a fault on the GPU; the callers must still hear
            error.__context__ = error.__context__ or second
        for request in failed:
            request._tell(error=error)
