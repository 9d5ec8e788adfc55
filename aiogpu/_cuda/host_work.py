"""Host work that belongs in a stream's order, such as staging a copy.

The device is never made to wait for the host. Python code needs the GIL, and many CUDA calls
hold it while they wait for every stream, so a host callback or a gate could deadlock. Instead
an event counts as reached only once the host work before it is finished too.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self, TypeAlias

import numpy as np

from aiogpu._compiler.ir import HostArray
from aiogpu._runtime.failures import Outcome
from aiogpu._runtime.marks import Doubt
from aiogpu._runtime.streams import Event

Progress: TypeAlias = dict["HostQueue", int]
"""How far each queue of host work must get. Never changed in place."""

_SCAN_LIMIT = 64  # behind more host work than this, a transfer assumes that it conflicts


class HostWork:
    host: HostArray | None = None  # the user's memory that it uses
    writes_host = False

    def finished(self) -> bool:
        raise NotImplementedError


class Callback(HostWork):
    """A short call, made by whoever first sees that the device has reached `event`."""

    def __init__(self, event: Event, call: Callable[[], object]) -> None:
        self.event = event
        self.call = call

    def finished(self) -> bool:
        if self.event.pending():
            return False
        self.call()
        return True


class ThreadWork(HostWork):
    """A long call, made in the stream's own thread. It may return device work that it queued."""

    def __init__(self, outcome: Outcome) -> None:
        self._outcome: Outcome | None = outcome
        self._call: Callable[[], Event | None] | None = None
        self._done: Future[None] = Future()
        self._queued: Event | None = None
        self.doubt: Doubt | None = None  # if others may use its output meanwhile

    def of(self, call: Callable[[], Event | None]) -> Self:
        self._call = call
        return self

    def finished(self) -> bool:
        return self._done.done() and not (self._queued and self._queued.pending())

    def running(self) -> bool:
        return not self._done.done()

    def then(self, callback: Callable[[], object]) -> None:
        self._done.add_done_callback(lambda _: callback())

    def join(self) -> Event | None:
        """Block until the host's part is done, and return the device's part."""
        self._done.result()
        return self._queued

    def run(self) -> None:
        assert self._call and self._outcome
        try:
            self._queued = self._call()
        except Exception as error:
            self._outcome.fail(error)
        finally:
            self.abandon()

    def abandon(self) -> None:
        if self.doubt is not None:
            self.doubt.settle()
        self._outcome = self._call = self.host = self.doubt = None
        self._done.set_result(None)


class HostQueue:
    """One stream's host work, which finishes in order."""

    def __init__(self, set_up_thread: Callable[[], None]) -> None:
        self.thread = ThreadPoolExecutor(1, "aiogpu-stream", set_up_thread)
        self.queue: deque[HostWork] = deque()
        self.last_thread_work: ThreadWork | None = None
        self.added = 0
        self.finished = 0
        self._advancing = threading.Lock()

    def add(self, work: HostWork) -> int:
        self.reached(self.added)  # lets go of the buffers of those that nobody has polled
        if isinstance(work, ThreadWork):
            self.thread.submit(work.run)
            self.last_thread_work = work
        self.queue.append(work)
        self.added += 1
        return self.added

    def reached(self, count: int) -> bool:
        if self.finished < count and self._advancing.acquire(blocking=False):
            try:
                while self.finished < count and self.queue[0].finished():
                    self.queue.popleft()
                    self.finished += 1
            finally:
                self._advancing.release()
        return self.finished >= count


def unfinished(progress: Progress) -> bool:
    for queue, count in progress.items():
        if queue.finished < count and not queue.reached(count):
            return True
    return False


def running(progress: Progress) -> ThreadWork | None:
    """Work that a thread has yet to finish, if there is any."""
    latest = (queue.last_thread_work for queue in progress)
    return next((work for work in latest if work and work.running()), None)


def union(some: Progress, more: Progress) -> Progress:
    """What is left of both."""
    both: Progress = {}
    for queue, count in (*some.items(), *more.items()):
        if count > both.get(queue, queue.finished):
            both[queue] = count
    return both


def conflicts(progress: Progress, host: HostArray, write: bool) -> bool:
    """Whether unfinished host work is in the way of reading or writing `host`."""
    if not (progress and unfinished(progress)):
        return False
    return any(
        len(queue.queue) > _SCAN_LIMIT
        or any(
            (write or work.writes_host)
            and (other := work.host) is not None
            and np.may_share_memory(other, host)
            for work in list(queue.queue)
        )
        for queue in progress
    )
