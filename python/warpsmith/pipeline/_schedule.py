"""Moves one run's items through the lanes, in order.

One thread reads the source and uploads. The caller's thread launches. Another waits for results.
The caller sleeps on a single inbox, so neither a slow source nor a slow result holds up the other.
"""

import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ._lanes import Job, Lane
from ._staging import Copier
from ._stats import Stats

# A thread that is inside the source cannot be stopped. It ends when the source returns.
_SECONDS_FOR_THE_SOURCE = 1.0
# Asking these for the next item runs none of the user's code, which could block or overwrite.
INERT_SOURCES: tuple[type, ...] = (type(iter([])), type(iter(())))


class _Uploaded(NamedTuple):
    lane: Lane
    job: Job


class _Finished(NamedTuple):
    lane: Lane
    job: Job


class _Ended(NamedTuple):
    """No more items are to be launched."""

    error: BaseException | None = None


class _Broken(NamedTuple):
    """The oldest item's result is lost."""

    error: BaseException


class Schedule:
    def __init__(
        self,
        source: Iterator[Any],
        lanes: Sequence[Lane],
        room: int,
        drop_stale: bool,
        stats: Stats,
    ) -> None:
        self._source, self._lanes, self._drop_stale, self._stats = source, lanes, drop_stale, stats
        self._copier = Copier()
        self._inbox: queue.SimpleQueue[_Uploaded | _Finished | _Ended | _Broken] = (
            queue.SimpleQueue()
        )
        self._launched: queue.SimpleQueue[_Uploaded | None] = queue.SimpleQueue()
        self._uploading = threading.Lock()
        self._turn = 0
        self._latest_uploads: deque[_Uploaded] = deque(maxlen=room)
        self._jobs: weakref.WeakSet[Job] = weakref.WeakSet()
        # It guards the rest.
        self._changed = threading.Condition()
        # While the caller waits for a result, the item that will take its place may be uploaded
        # already, which hides the threads' handovers. A camera's frames would only age by that.
        self._room = room if drop_stale else room + 1
        self._waiting: _Uploaded | None = None
        self._stopped = False

    def _admit(self, uploaded: _Uploaded) -> None:
        self._room -= 1
        self._inbox.put(uploaded)

    def _feed_one(self, lane: Lane) -> bool:
        """Returns whether there may be more."""
        if len(self._latest_uploads) == self._latest_uploads.maxlen:
            # A source that lends `depth` buffers in turn is about to fill this one again.
            oldest = self._latest_uploads[0]
            oldest.lane.await_upload(oldest.job)
        if self._latest_uploads and (released := self._latest_uploads[-1].job.released):
            released.synchronize()
        start = time.perf_counter()
        try:
            item = next(self._source)
        except StopIteration:
            return False
        self._stats.source += time.perf_counter() - start
        with self._uploading:
            if self._stopped:
                return False
            uploaded = _Uploaded(lane, lane.upload(item, self._copier, self._stats))
            self._jobs.add(uploaded.job)
            events = Job(None, spans=uploaded.job.spans, released=uploaded.job.released)
            self._latest_uploads.append(_Uploaded(lane, events))
            if self._drop_stale:
                lane.await_upload(uploaded.job)  # or a fast source would queue up without end
            with self._changed:
                if self._room > 0:
                    self._admit(uploaded)
                else:
                    self._stats.dropped += self._waiting is not None
                    self._waiting = uploaded
        return True

    def _feed(self) -> None:
        ended = _Ended()
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._room or self._drop_stale or self._stopped)
                    # An item that may replace the waiting one goes to the same lane.
                    self._turn += self._waiting is None
                lane = self._lanes[(self._turn - 1) % len(self._lanes)]
                if self._stopped or not self._feed_one(lane):
                    break
        except BaseException as error:
            ended = _Ended(error)
        self._copier.close()  # while the last results are still under way
        with self._changed:
            self._changed.wait_for(lambda: self._waiting is None or self._stopped)
        self._inbox.put(ended)

    def _finish_one(self) -> bool:
        if (launched := self._launched.get()) is None:
            return False
        launched.lane.finish(launched.job, self._copier, self._stats)
        self._inbox.put(_Finished(*launched))
        return True

    def _finish(self) -> None:
        try:
            while self._finish_one():
                pass
        except BaseException as error:
            self._inbox.put(_Broken(error))

    def _make_room(self) -> None:
        with self._changed:
            self._room += 1
            if self._waiting is not None:
                self._admit(self._waiting)
                self._waiting = None
            self._changed.notify()

    def _stop_feeding(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()

    def _results(self, unstarted: list[threading.Thread]) -> Iterator[Any]:
        """Threads start after the first launch, which they would otherwise hold up."""
        ended: _Ended | None = None
        unfinished = 0
        while ended is None or unfinished:
            message = self._inbox.get()
            if isinstance(message, _Broken):
                raise message.error
            if isinstance(message, _Finished):
                unfinished -= 1
                if self._drop_stale:
                    self._make_room()
                yield message.lane.hand_over(message.job)
                message.job.value = None  # so that the next launch may reuse its pinned memory
                if not self._drop_stale:
                    self._make_room()
            elif ended is not None:
                continue
            elif isinstance(message, _Ended):
                ended = message
                self._launched.put(None)  # the finisher then ends with its last result
            else:
                try:
                    message.lane.launch(message.job)
                except Exception as error:
                    ended = _Ended(error)
                    self._stop_feeding()
                else:
                    unfinished += 1
                    self._launched.put(message)
                    while unstarted:
                        unstarted.pop(0).start()
        if ended.error is not None:
            raise ended.error

    def _let_go(self) -> None:
        self._copier.close()
        for lane in self._lanes:
            lane.drain()
        # A traceback may keep the jobs themselves alive.
        for job in list(self._jobs):
            job.value, job.held = None, []

    def __iter__(self) -> Iterator[Any]:
        feeder = threading.Thread(target=self._feed, name="warpsmith-source", daemon=True)
        finisher = threading.Thread(target=self._finish, name="warpsmith-results", daemon=True)
        try:
            if isinstance(self._source, INERT_SOURCES):
                self._turn = int(self._feed_one(self._lanes[0]))
            if self._turn == 0:
                feeder.start()
            yield from self._results([feeder, finisher] if feeder.ident is None else [finisher])
        finally:
            self._stop_feeding()
            self._launched.put(None)
            with self._uploading:
                if finisher.is_alive():
                    finisher.join()
                self._let_go()
            if feeder.is_alive():
                feeder.join(_SECONDS_FOR_THE_SOURCE)


def plain_loop(source: Iterator[Any], lane: Lane, stats: Stats) -> Iterator[Any]:
    """The same steps, one after another on the caller's thread."""
    copier = Copier()
    start = time.perf_counter()
    for item in source:
        stats.source += time.perf_counter() - start
        job = lane.upload(item, copier, stats)
        lane.launch(job)
        lane.finish(job, copier, stats)
        yield lane.hand_over(job)
        start = time.perf_counter()
