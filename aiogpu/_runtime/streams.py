"""Streams and events, as the runtime needs them of every backend."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeAlias

from aiogpu._runtime.places import Place

Events: TypeAlias = tuple["Event", ...]

_PRUNE_ABOVE = 16  # events in a set; asking the device about fewer costs more than keeping them


class Event(ABC):
    """A point in a stream. Of two on one stream, the higher `seq` covers the lower."""

    __slots__ = ("stream", "seq")

    stream: Stream
    seq: int

    @abstractmethod
    def pending(self) -> bool:
        """Whether the stream has yet to get here. False after a device fault."""

    def spin_until_done(self) -> bool:
        """Wait for as long as is cheaper than suspending a task. True if the event was reached."""
        return not self.pending()

    def block(self) -> None:
        """Block this thread until the event is reached."""
        poll(self.pending)

    def notify(self, callback: Callable[[], object]) -> bool:
        """Arrange a call, on any thread, when the event may be reached. False if it needs polls."""
        return False

    def pause(self, waited: float) -> float:
        """Seconds until the next poll. Infinite if `notify` makes that needless."""
        return backoff(waited)

    def needs_the_gil(self) -> bool:
        """Whether a thread has work to do first, which constant polling would starve."""
        return False


class Stream(ABC):
    """An in-order queue of device work. No method raises because of a device fault."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.captured = False  # if its work goes into a graph, the host has nothing to wait for
        self.seq = 0  # of the newest event
        self.reached = 0  # every event up to this one is known to be reached
        self.handle: object = self  # what `current_stream()` shows the user
        self.launches: deque[tuple[int, str]] = deque(maxlen=4096)  # that may be in flight
        self.launched = 0
        self.entered: dict[object, bool] = {}  # who is on it, and may be about to queue work

    def note_launch(self, seq: int, name: str) -> None:
        launches = self.launches
        if launches and launches[-1][0] <= self.reached:
            launches.clear()
        launches.append((seq, name))
        self.launched += 1

    def enter(self, user: object = None) -> None:  # noqa: B027
        """Send this thread's plain array code here until `leave`. Its device is current."""

    def leave(self, user: object = None) -> None:  # noqa: B027
        """Ctrl-C may part the two, so a user may enter twice, or leave without having entered."""

    def activate(self) -> None:  # noqa: B027
        """Called before an operation, unless the process's latest one was on this stream too."""

    def takes_into_graph(self, uses: Iterable[object]) -> bool:
        """Whether the user is capturing it, so that these uses are their graph's, for later."""
        return False

    @abstractmethod
    def busy(self) -> bool: ...

    @abstractmethod
    def record(self) -> Event:
        """The point after everything queued so far. Any thread may call this."""

    @abstractmethod
    def wait(self, event: Event) -> None:
        """Hold later work back, on the device, until `event` is reached."""

    @abstractmethod
    def then(self, callback: Callable[[], object]) -> None:
        """Make a short call, on any thread, after the work so far and before later events count."""

    @abstractmethod
    def occupy(self, seconds: float, expired: Callable[[], None] | None) -> Callable[[], None]:
        """Keep the stream busy for `seconds`, or until the returned function is called.

        If the time runs out, `expired` is called before later events count as reached.
        """


def merge(some: Events, more: Events) -> Events:
    """The newest event of each stream."""
    if not some or not more:
        return some or more
    newest: dict[Stream, Event] = {event.stream: event for event in some}
    for event in more:
        if event.seq >= newest.get(event.stream, event).seq:
            newest[event.stream] = event
    if len(newest) > _PRUNE_ABOVE:
        return tuple(event for event in newest.values() if event.pending())
    return tuple(newest.values())


def unfinished(streams: Iterable[Stream]) -> Events:
    """An event on each of the streams that has work left."""
    return tuple(stream.record() for stream in list(streams) if stream.busy())


def backoff(waited: float) -> float:
    """How long to sleep between polls: a wait overshoots by a few percent at most."""
    return min(max(waited / 48, 30e-6), 4e-3)


def poll(pending: Callable[[], object]) -> None:
    """Sleep until `pending()` is false."""
    start = time.perf_counter()
    while pending():
        time.sleep(backoff(time.perf_counter() - start))
