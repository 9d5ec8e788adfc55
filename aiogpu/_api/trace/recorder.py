"""Observes the runtime while a trace is on, and times each stretch of each stream's work."""

import asyncio
import bisect
import functools
import itertools
import re
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple
from weakref import ref

from aiogpu._runtime.backend import Backend
from aiogpu._runtime.observers import Kind, observers
from aiogpu._runtime.streams import Event, Stream
from aiogpu._runtime.threads import CallState

_UNNAMED = re.compile(r"Task-\d+")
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
    resumed: bool = False
    """Whether it is the rest of a span that a wait cut in two."""


class _Row:
    __slots__ = ("number", "name", "task")

    def __init__(self, number: int, state: object) -> None:
        self.number = number
        self.name = _text(getattr(state, "label", None) or threading.current_thread().name)
        self.task: Callable[[], Any] = lambda: None  # weakly, or the trace would keep its result

    def rename(self, task: Any) -> None:
        name = task.get_name()
        if _UNNAMED.fullmatch(name):
            name = getattr(getattr(task, "_aiogpu_coro", None) or task.get_coro(), "__name__", name)
        self.name = _text(name)


class _Entry:
    __slots__ = ("row", "kind", "name", "stream", "seq", "start", "end", "cause", "resumed")

    row: _Row
    kind: Kind
    name: str
    stream: Stream
    seq: int  # of the stream's last event before it
    start: Any
    end: Any
    cause: tuple[Stream, int]  # of a wait
    resumed: bool


class _Thread(threading.local):
    open: _Entry | None = None
    launches = 0  # that are being queued, one inside another


class Recorder:
    """The runtime's tracer, from its construction until `stop`."""

    def __init__(self, backend: Backend, limit: int) -> None:
        self.dropped = 0
        self._limit = limit
        self._stopwatch = backend.stopwatch()
        self._began = perf_counter()
        self._entries: list[_Entry] = []
        self._spans: dict[_Entry, Span] = {}
        self._rows: dict[ref[Any], _Row] = {}  # by state
        self._numbers = itertools.count()
        self._thread = _Thread()
        observers.tracer = self

    def stop(self) -> None:
        observers.tracer = None
        self._close()

    def spans(self) -> tuple[list[Span], int]:
        """Those that the device has finished, and how many it has not."""
        entries, spans = self._entries.copy(), self._spans
        for row in list(self._rows.values()):
            if task := row.task():
                row.rename(task)
        work: dict[Stream, list[_Entry]] = {}
        for entry in entries:
            if entry.kind != "wait":
                work.setdefault(entry.stream, []).append(entry)
        for entry in entries:
            if entry not in spans and (times := self._stopwatch.read(entry.start, entry.end)):
                row, kind = entry.row, entry.kind
                name = _cause(work, *entry.cause) if kind == "wait" else entry.name
                start, end = times[0] - self._began, times[1] - self._began
                spans[entry] = Span(row.number, row.name, kind, name, start, end, entry.resumed)
        return sorted(spans.values(), key=lambda span: span.start), len(entries) - len(spans)

    def launching(self, state: object, stream: Stream, kind: Kind, name: str) -> None:
        thread = self._thread
        thread.launches += 1
        if thread.launches == 1:
            self._open(state, stream, kind, name)

    def launched(self) -> None:
        self._thread.launches -= 1
        self.worked()

    def working(self, state: object, stream: Stream) -> None:
        if not self._thread.launches:
            self._open(state, stream, "plain", "array code")

    def worked(self) -> None:
        if not self._thread.launches:
            self._close()

    def wait(self, state: object, stream: Stream, event: Event) -> None:
        # The tracker may make the stream wait in the middle of other work.
        paused = self._thread.open
        if entry := self._open(state, stream, "wait", "wait"):
            entry.cause = event.stream, event.seq
        try:
            stream.wait(event)
        finally:
            self._close()
        if paused and (entry := self._open(state, paused.stream, paused.kind, paused.name)):
            entry.resumed = True

    def _open(self, state: Any, stream: Stream, kind: Kind, name: str) -> _Entry | None:
        thread = self._thread
        self._close()
        if len(self._entries) >= self._limit:
            self.dropped += kind != "plain"
            return None
        if type(state) is CallState:
            state = state.owner
        rows, key = self._rows, ref(state)
        row = rows.get(key) or rows.setdefault(key, _Row(next(self._numbers), state))
        if task := row.task() or _running_task(state, row):
            row.rename(task)
        name = _text(name)
        if (start := self._stopwatch.start(stream, row.name, name)) is None:
            return None
        entry = thread.open = _Entry()
        entry.row, entry.kind, entry.name = row, kind, name
        entry.stream, entry.seq, entry.start = stream, stream.seq, start
        entry.resumed = False
        return entry

    def _close(self) -> None:
        thread = self._thread
        if entry := thread.open:
            thread.open = None
            entry.end = self._stopwatch.stop(entry.stream, entry.start)
            self._entries.append(entry)


def _running_task(state: object, row: _Row) -> Any:
    """None for a task's first waits, which come before asyncio has made it the running task."""
    task: Any = asyncio._get_running_loop() and asyncio.current_task()
    if task and getattr(task, "_aiogpu", None) is state:
        row.task = ref(task)
        task.get_loop()._aiogpu.soon(row.rename, task)  # Python 3.12 names it after an eager step
    return row.task()


def _cause(work: dict[Stream, list[_Entry]], stream: Stream, seq: int) -> str:
    entries = work.get(stream, [])
    if n := bisect.bisect_left(entries, seq, key=lambda entry: entry.seq):
        return f"{entries[n - 1].name} of {entries[n - 1].row.name}"
    return "earlier work"


@functools.lru_cache(1024)
def _text(name: object) -> str:
    """Without the characters that XML, UTF-8 or a terminal would not take as text."""
    return _NOT_TEXT.sub("\ufffd", str(name))
