"""What plain array code must wait for, to see what it would see on a GPU.

Launches run in threads, in their stream's order. Plain operations run at once on the calling
thread, so they first wait for that thread's stream.
"""

from __future__ import annotations

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable
from contextvars import Context
from typing import Any, ClassVar

from aiogpu._runtime.backend import Event, HostArray, Observer, Outcome, Stream, current, unfinished

_clock = itertools.count()


class Job:
    """One launch, in its stream's queue."""

    __slots__ = ("outcome", "call", "context", "stream", "queued", "actor")

    def __init__(
        self,
        outcome: Outcome,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        context: Context,
        stream: Stream,
    ) -> None:
        self.outcome = outcome
        self.call = (fn, args, kwargs)
        self.context = context
        self.stream = stream
        self.queued = next(_clock)
        self.actor: object = None

    def run(self) -> None:
        try:
            self.context.run(self.outcome.compute, *self.call)
        except BaseException as error:  # such as SystemExit, which would end the thread
            self.outcome.fail(error)


class Running(threading.local):
    job: Job | None = None
    device = 0  # outside jobs and tasks


running = Running()


class Cradle:
    """The launches of a step that made arrays. Any of them may be what fills those arrays."""

    __slots__ = ("last",)

    def __init__(self) -> None:
        self.last: tuple[int, Event] | None = None  # when the latest was queued, and its end


def note_launch(event: Event) -> None:
    if (cradle := current.state.newborn) is not None:
        cradle.last = (next(_clock), event)


class Block:
    """One allocation, shared by an array and its views."""

    __slots__ = ("root", "device", "born", "cradle", "history")

    streams: ClassVar[list[Stream]] = []  # code outside tasks follows them all, as on a GPU
    observer: ClassVar[Observer | None] = None
    in_use: ClassVar[defaultdict[int, int]] = defaultdict(int)  # bytes, by device

    def __init__(self, root: HostArray) -> None:
        state = current.state or current.find_lane()
        self.root = root
        self.device = device = current_device()
        self.history: list[Any] = []
        self.cradle: Cradle | None = None
        self.in_use[device] += root.nbytes
        if state is not None:
            if state.newborn is None:
                state.newborn = Cradle()
            self.cradle = state.newborn
            self.born = next(_clock)

    def __del__(self) -> None:
        self.in_use[self.device] -= self.root.nbytes

    def is_ready(self) -> bool:
        return not (self.cradle and (last := self.cradle.last) and last[1].pending())

    def use(self, view: HostArray, write: bool) -> None:
        """Wait until this thread may touch `view`."""
        job = running.job
        state: Any = None if job else current.state or current.find_lane()
        if job is None and (state is None or state.waits or (state.stream and state.stream.busy())):
            for event in unfinished(self.streams) if state is None else state.frontier():
                self._block(event)
        if self.cradle is not None and (last := self.cradle.last):
            queued, event = last
            # A job never waits for one queued after it, which may be waiting for it in turn.
            if self.born < queued and (job is None or queued < job.queued) and event.pending():
                self._block(event)
        if (observer := self.observer) and (job is not None or state is not None):
            actor = observer.actor(state.claim().record()) if job is None else job.actor
            if actor:
                observer.access(actor, self.history, view, write)

    def _block(self, event: Event) -> None:
        if self.observer:
            self.observer.blocking()
        event.block()


def current_device() -> int:
    job, state = running.job, current.state
    device: int = (
        job.stream.place.device if job else state.place.device if state else running.device
    )
    return device
