"""Host work that belongs in a stream's order, such as staging a copy.

The device is never made to wait for the host. Python code needs the GIL, and many CUDA calls
hold it while they wait for every stream, so a host callback or a gate could deadlock. Instead
an event counts as reached only once the errands before it are finished too.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeAlias

import numpy as np

from aiogpu._runtime.backend import Event, HostArray, Outcome

Progress: TypeAlias = dict["Errands", int]
"""How far each queue of errands must get. Never changed in place."""

_SCAN_LIMIT = 64  # errands; behind more than these, a transfer assumes that it conflicts


class Errand:
    host: HostArray | None = None  # the user's memory that it uses
    writes_host = False

    def start(self, errands: Errands) -> None:
        """Called when the errand joins a queue."""

    def finished(self) -> bool:
        raise NotImplementedError


class Followup(Errand):
    """A short call, made by whoever first sees that the device has reached `event`."""

    def __init__(self, event: Event, call: Callable[[], object]) -> None:
        self.event = event
        self.call = call

    def finished(self) -> bool:
        if self.event.pending():
            return False
        self.call()
        return True


class Chore(Errand):
    """A long call, made in the stream's own thread. It may return device work that it queued."""

    def __init__(self, outcome: Outcome, call: Callable[[], Event | None]) -> None:
        self._job: tuple[Outcome, Callable[[], Event | None]] | None = (outcome, call)
        self.queued: Event | None = None

    def start(self, errands: Errands) -> None:
        self._future: Future[None] = errands.thread.submit(self._run)

    def finished(self) -> bool:
        return self._future.done() and not (self.queued and self.queued.pending())

    def running(self) -> bool:
        return not self._future.done()

    def then(self, callback: Callable[[], object]) -> None:
        self._future.add_done_callback(lambda _: callback())

    def join(self) -> Event | None:
        """Block until the host's part is done, and return the device's part."""
        self._future.result()
        return self.queued

    def _run(self) -> None:
        assert self._job
        (outcome, call), self._job = self._job, None
        try:
            self.queued = call()
        except Exception as error:
            outcome.fail(error)
        self.host = None


class Errands:
    """One stream's errands, which finish in order."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1, "aiogpu-errands")
        self.queue: deque[Errand] = deque()
        self.writers: deque[Chore] = deque()  # those that write into arrays that the user has
        self.last_chore: Chore | None = None
        self.added = 0
        self.finished = 0
        self._advancing = threading.Lock()

    def add(self, errand: Errand, writes_device: bool) -> int:
        self.reached(self.added)  # lets go of the buffers of those that nobody has polled
        errand.start(self)
        if isinstance(errand, Chore):
            self.last_chore = errand
        if writes_device and isinstance(errand, Chore):
            self.writers.append(errand)
        self.queue.append(errand)
        self.added += 1
        return self.added

    def reached(self, count: int) -> bool:
        if self.finished < count and self._advancing.acquire(blocking=False):
            try:
                while self.finished < count and self.queue[0].finished():
                    errand = self.queue.popleft()
                    if self.writers and self.writers[0] is errand:
                        self.writers.popleft()
                    self.finished += 1
            finally:
                self._advancing.release()
        return self.finished >= count


def unfinished(progress: Progress) -> bool:
    for errands, count in progress.items():
        if errands.finished < count and not errands.reached(count):
            return True
    return False


def last_chore(progress: Progress) -> Chore | None:
    """A chore that a thread has yet to finish, if there is one."""
    return next((e.last_chore for e in progress if e.last_chore and e.last_chore.running()), None)


def union(some: Progress, more: Progress) -> Progress:
    """What is left of both."""
    both: Progress = {}
    for errands, count in (*some.items(), *more.items()):
        if count > both.get(errands, errands.finished):
            both[errands] = count
    return both


def conflicts(progress: Progress, host: HostArray, write: bool) -> bool:
    """Whether an unfinished errand is in the way of reading or writing `host`."""
    if not (progress and unfinished(progress)):
        return False
    return any(
        len(errands.queue) > _SCAN_LIMIT
        or any(
            (write or errand.writes_host)
            and (other := errand.host) is not None
            and np.may_share_memory(other, host)
            for errand in list(errands.queue)
        )
        for errands in progress
    )


def settle(progress: Progress) -> Iterator[Event]:
    """Block until every upload into an existing array is queued, and yield what to wait for."""
    for errands in progress:
        for writer in list(errands.writers):
            if event := writer.join():
                yield event
