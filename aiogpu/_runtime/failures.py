"""A launch's outcome, and making sure that its exception is seen even if nobody awaits it."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterable
from traceback import walk_stack, walk_tb
from types import CoroutineType, TracebackType
from typing import Any

from aiogpu._compiler.codes import RESUMABLE
from aiogpu._errors import logger
from aiogpu._runtime.blocks import Segment
from aiogpu._runtime.frames import is_from
from aiogpu._runtime.marks import Garbage, lock
from aiogpu._runtime.streams import Event


class Clock:
    now = 0
    """How many errors have been seen. Work that was queued before one was is still spoilt by it."""


class Outcome:
    """The value or the error of one launch. It counts once the event is reached."""

    __slots__ = (
        "name",
        "event",
        "segment",
        "value",
        "outputs",
        "_failures",
        "_number",
        "_awaiters",
        "_error",
        "_traceback",
        "_garbage",
        "_seen_at",
    )

    name: str
    event: Event
    segment: Segment  # under which its writes are noted
    value: Any
    outputs: object  # arrays that it keeps alive, since they may yet become its value
    _failures: Failures
    _number: int  # of the launch, within its task
    _awaiters: int
    _error: BaseException | None
    _traceback: TracebackType | None
    _garbage: Garbage | None  # until its error is seen
    _seen_at: int

    def compute(self, fn: Callable[..., Any], args: Iterable[Any], kwargs: dict[str, Any]) -> None:
        try:
            value = self.value = fn(*args, **kwargs)
            if type(value) is CoroutineType:
                value.close()
                raise TypeError(
                    f"launch() takes a plain function, and {self.name} is async: "
                    f"write `await {self.name}(...)`, or start it with asyncio.create_task()"
                )
        except Exception as error:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        """From any thread, before the launch's event counts as reached."""
        with lock:
            if self._error is not None:
                return
            self._error, self._traceback, self._seen_at = error, error.__traceback__, 0
            self._garbage = Garbage(self)
            self._failures.unseen[self._number] = self
            if (earlier := self.segment.failure) is not None:
                earlier.suspect(self._garbage)
            self.spoil(self.segment)
        self._failures.report()

    def spoil(self, segment: Segment) -> None:
        """Mark what a segment wrote as garbage, until somebody has seen this launch's error."""
        if (garbage := self._garbage) is not None:
            garbage.spoil(segment)

    def has_read(self, garbage: Outcome) -> None:
        """Only a download minds that. Other launches pass it on to their outputs."""

    def _lost(self) -> bool:
        """Whether a device fault came first, which its task hears of anyway."""
        raise NotImplementedError

    def is_seen(self, by: int) -> bool:
        """Whether its error had been raised somewhere, or logged, by that time of the `Clock`."""
        with lock:
            return self._number not in self._failures.unseen and self._seen_at <= by

    def see(self) -> BaseException | None:
        """The exception, without the frames that earlier awaiters added to it."""
        if self._error is None:
            return None
        with lock:
            if self._failures.unseen.pop(self._number, None) is not None:
                self._seen_at = Clock.now = Clock.now + 1
                garbage, self._garbage = self._garbage, None
                garbage.note_seen(self, Clock.now)  # type: ignore[union-attr]
        _clear_our_frames(self._traceback)
        return self._error.with_traceback(self._traceback)


def _clear_our_frames(traceback: TracebackType | None) -> None:
    """They refer to the launch, and that cycle would leave its arrays to the collector."""
    callers = walk_stack(traceback.tb_frame) if traceback else ()
    for frame, _ in [*walk_tb(traceback), *callers]:
        if is_from(frame, "aiogpu.") and not frame.f_code.co_flags & RESUMABLE:
            with contextlib.suppress(RuntimeError):  # it is still running
                frame.clear()


class Failures:
    """The failed launches of one task or thread that nobody has looked at."""

    __slots__ = ("launched", "unseen", "closed")

    def __init__(self) -> None:
        self.launched = 0
        self.unseen: OrderedDict[int, Outcome] = OrderedDict()
        self.closed = False

    def take(self, wanted: Callable[[Outcome], bool] = bool) -> BaseException | None:
        """The exception of the oldest wanted one that no awaiter is about to see."""
        failed = self.oldest(wanted)
        return None if failed is None else failed.see()

    def close(self) -> None:
        self.closed = True
        self.report()

    def report(self) -> None:
        """Log the failures if the task is no longer there to raise them."""
        while self.closed and self.unseen and (failed := self.oldest(bool)):
            error = failed.see()
            if not (hasattr(failed, "event") and failed._lost()):
                message = "The launch of %s failed, and nobody awaited it"
                logger.error(message, failed.name, exc_info=error)

    def oldest(self, wanted: Callable[[Outcome], bool]) -> Outcome | None:
        with lock:
            return next((f for f in self.unseen.values() if not f._awaiters and wanted(f)), None)
