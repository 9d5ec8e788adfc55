"""Wraps the backend's calls while a trace is on, so that tracing costs nothing at other times."""

import asyncio
import bisect
import functools
import itertools
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

from aiogpu._backends.protocol import Backend, Event, Stream, here
from aiogpu._patches import Function, Patches

Kind = Literal["launch", "transfer", "plain", "wait"]
_NOT_TEXT = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


class Span(NamedTuple):
    """One stretch of a task's stream. Times are seconds since the trace began."""

    row: int
    """Tells tasks of the same name apart."""
    task: str
    kind: Kind
    name: str
    """Of a wait: the work that it waited for."""
    start: float
    end: float


@dataclass(slots=True)
class _Row:
    number: int
    task: str = "unnamed"


class _Entry:
    __slots__ = ("row", "kind", "name", "seq", "lap", "span", "cause")

    row: _Row
    kind: Kind
    name: str
    seq: int  # of the stream's last event before it
    lap: Any
    span: Span | None
    cause: tuple[Stream, int]


class _Thread(threading.local):
    open: tuple[Stream, _Entry] | None = None
    launching = False


class Recorder:
    def __init__(self, backend: Backend, limit: int) -> None:
        self.dropped = 0
        self._limit = limit
        self._stopwatch = stopwatch = backend.stopwatch()
        self._began = perf_counter()
        self._entries: list[_Entry] = []
        self._work: dict[Stream, list[_Entry]] = {}
        self._rows: WeakKeyDictionary[object, _Row] = WeakKeyDictionary()  # by lane
        self._numbers = itertools.count()
        self._thread = _Thread()
        self._patches = patches = Patches()
        streams = backend.stream_type
        for name in ("call", "occupy", "upload", "download", "copy"):
            kind: Kind = "launch" if name in ("call", "occupy") else "transfer"
            patches.wrap(streams, name, self._launching(kind, 0))
        patches.wrap(backend, "run", self._launching("launch", 0))
        for owner, name in stopwatch.launches:
            patches.wrap(owner, name, self._launching("launch", 1))
        for owner, name in stopwatch.plain_calls:
            patches.wrap(owner, name, self._plain)
        patches.wrap(streams, "wait", self._waiting)
        for name in ("record", "leave"):  # a hand-off, and the end of a step
            patches.wrap(streams, name, self._ending_plain_code)

    def stop(self) -> None:
        self._patches.undo()
        self._close()

    def spans(self) -> tuple[list[Span], int]:
        """Those that the device has finished, and how many it has not."""
        for entry in self._entries:
            if entry.span is None and (times := self._stopwatch.read(entry.lap)):
                name = self._cause(*entry.cause) if entry.kind == "wait" else entry.name
                start, end = (time - self._began for time in times)
                entry.span = Span(entry.row.number, entry.row.task, entry.kind, name, start, end)
                entry.lap = None
        spans = [entry.span for entry in self._entries if entry.span]
        return sorted(spans, key=lambda span: span.start), len(self._entries) - len(spans)

    def _launching(self, kind: Kind, first: int) -> Callable[[Function], Function]:
        thread = self._thread

        def wrapper(queue: Function) -> Function:
            def launch(*args: Any, **kwargs: Any) -> Any:
                if thread.launching:
                    return queue(*args, **kwargs)
                self._open(args[first], kind, args[first + 1].name)
                thread.launching = True
                try:
                    return queue(*args, **kwargs)
                finally:
                    thread.launching = False
                    self._close()

            return launch

        return wrapper

    def _plain(self, function: Function) -> Function:
        thread = self._thread

        def call(*args: Any, **kwargs: Any) -> Any:
            if not (thread.open or thread.launching) and here.lane is not None:
                self._open(here.lane.claim(), "plain", "array code")
            return function(*args, **kwargs)

        return call

    def _waiting(self, wait: Function) -> Function:
        thread = self._thread

        def call(stream: Stream, event: Event) -> None:
            # A new array's guard makes the stream wait in the middle of other work.
            paused = thread.open
            if entry := self._open(stream, "wait", "wait"):
                entry.cause = event.stream, event.seq
            launching, thread.launching = thread.launching, True
            try:
                wait(stream, event)
            finally:
                thread.launching = launching
                self._close()
            if paused:
                self._open(paused[0], paused[1].kind, paused[1].name)

        return call

    def _ending_plain_code(self, method: Function) -> Function:
        thread = self._thread

        def call(stream: Stream, *args: Any) -> Any:
            if thread.open and not thread.launching:
                self._close()
            return method(stream, *args)

        return call

    def _open(self, stream: Stream, kind: Kind, name: str) -> _Entry | None:
        self._close()
        if here.lane is None or not self._patches:
            return None
        if len(self._entries) >= self._limit:
            self.dropped += kind != "plain"
            return None
        entry = _Entry()
        entry.row = self._row()
        entry.kind, entry.name, entry.seq, entry.span = kind, _text(name), stream.seq, None
        entry.lap = self._stopwatch.start(stream, f"{entry.row.task}: {entry.name}")
        if entry.lap is None:
            return None
        self._thread.open = stream, entry
        return entry

    def _close(self) -> None:
        thread = self._thread
        if opened := thread.open:
            thread.open = None
            stream, entry = opened
            self._stopwatch.stop(stream, entry.lap)
            self._entries.append(entry)
            if entry.kind != "wait":
                self._work.setdefault(stream, []).append(entry)

    def _row(self) -> _Row:
        lane = here.lane.owner if here.lane.threaded else here.lane
        row = self._rows.get(lane) or self._rows.setdefault(lane, _Row(next(self._numbers)))
        # Its first waits may come before asyncio has made it the running task.
        task: Any = asyncio._get_running_loop() and asyncio.current_task()
        if task and getattr(task, "_aiogpu", None) is lane:
            row.task = _text(task.get_name())
        return row

    def _cause(self, stream: Stream, seq: int) -> str:
        work = self._work.get(stream, [])
        if n := bisect.bisect_left(work, seq, key=lambda entry: entry.seq):
            return f"{work[n - 1].name} of {work[n - 1].row.task}"
        return "earlier work"


@functools.lru_cache(1024)
def _text(name: object) -> str:
    """Without the characters that XML, UTF-8 or a terminal would not take as text."""
    return _NOT_TEXT.sub("\ufffd", str(name))
