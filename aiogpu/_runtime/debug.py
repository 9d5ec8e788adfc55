"""Debug mode: reports calls that block the loop, and races between tasks.

Streams carry vector clocks while it is on. Two accesses race if one writes, they overlap, and
the earlier was neither finished nor waited for when the later was queued.
"""

import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from aiogpu._errors import logger
from aiogpu._patches import Function, Patches
from aiogpu._runtime.backend import Backend, Event, HostArray, Stream, current
from aiogpu._runtime.frames import is_from
from aiogpu._runtime.state import Lane

_LIBRARIES = ("aiogpu.", "cupy.", "cupyx.", "numpy.", "threading.")
_HISTORY = 32  # accesses remembered for each allocation


@dataclass
class Actor:
    """One operation of one task."""

    task: str
    line: str
    order: int
    stream: Stream
    seq: int  # any event of the stream from this one on follows the operation
    follows: dict[Stream, int]
    end: Event | None


class Access(NamedTuple):
    actor: Actor
    view: HostArray
    write: bool
    line: str

    def __str__(self) -> str:
        return f"{self.actor.task} {'writes' if self.write else 'reads'} it at {self.line}"


class Debugger:
    """Observes a backend from construction until `close`."""

    def __init__(self, backend: Backend, task_name: Callable[[], str]) -> None:
        self._backend = backend
        self._task_name = task_name
        self._clocks: dict[Stream, dict[Stream, int]] = {}
        self._open: dict[Lane, list[Actor]] = {}
        self._order = itertools.count()
        self._reported: set[object] = set()
        self._patches = Patches()
        self._patches.wrap(backend.stream_type, "record", self._stamp)
        self._patches.wrap(backend.stream_type, "wait", self._follow)
        self._patches.wrap(Lane, "leave", self._end_step)
        backend.observe(self)

    def close(self) -> None:
        self._backend.observe(None)
        self._patches.undo()

    def blocking(self) -> None:
        if (
            current.runs_a_loop()
            and current.state is not None
            and self._is_news(line := _users_line())
        ):
            logger.warning(
                "%s blocks the event loop until the device catches up. Put `await "
                "aiogpu.synchronize()` before it, or use aiogpu.download() or aiogpu.to_thread()",
                line,
            )

    def actor(self, end: Event | None) -> Actor:
        stream = current.state.claim()
        follows = {s: s.reached for s in self._backend.streams}
        _join(follows, self._clocks.get(stream, {}))
        seq = stream.seq + 1 if end is None else end.seq
        actor = Actor(
            self._task_name(), _users_line(), next(self._order), stream, seq, follows, end
        )
        if end is None:
            self._open.setdefault(current.state, []).append(actor)
        return actor

    def access(self, actor: Actor, history: list[Any], view: HostArray, write: bool) -> None:
        new = Access(actor, view, write, _users_line() or actor.line)
        for old in history:
            first, second = sorted((old, new), key=lambda access: access.actor.order)
            if (
                (old.write or write)
                and _unordered(first.actor, second.actor)
                and np.shares_memory(old.view, view)
                and self._is_news((first.line, second.line))
            ):
                logger.warning(
                    "Two tasks race on an array: %s, and %s. Order them with an await, "
                    "a queue, a lock or `after=`",
                    first,
                    second,
                )
        history.append(new)
        del history[:-_HISTORY]

    def _is_news(self, report: object) -> bool:
        known = report in self._reported
        self._reported.add(report)
        return not known

    def _stamp(self, record: Function) -> Function:
        def stamping(stream: Stream, *args: Any) -> Event:
            event: Event = record(stream, *args)
            event.clock = self._clocks.get(stream, {})
            return event

        return stamping

    def _follow(self, wait: Function) -> Function:
        def following(stream: Stream, event: Event) -> None:
            wait(stream, event)
            clock = {s: n for s, n in self._clocks.get(stream, {}).items() if n > s.reached}
            _join(clock, {**getattr(event, "clock", {}), event.stream: event.seq})
            self._clocks[stream] = clock

        return following

    def _end_step(self, leave: Function) -> Function:
        def leaving(state: Lane) -> None:
            if actors := self._open.pop(state, None):
                end = state.stream.record()
                for actor in actors:
                    actor.end = end
            leave(state)

        return leaving


def _unordered(first: Actor, second: Actor) -> bool:
    if first.stream is second.stream or first.seq <= second.follows.get(first.stream, 0):
        return False
    # A launch of the CPU backend makes its accesses long after it was queued, so the first may
    # have finished since; `follows` is exact there. Elsewhere the device has to be asked.
    return second.end is not None or first.end is None or first.end.pending()


def _join(clock: dict[Stream, int], other: dict[Stream, int]) -> None:
    for stream, seq in other.items():
        clock[stream] = max(seq, clock.get(stream, 0))


def _users_line() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and is_from(frame, _LIBRARIES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
