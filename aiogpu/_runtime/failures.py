"""A launch's outcome, and making sure that its exception is seen even if nobody awaits it."""

from __future__ import annotations

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from traceback import walk_stack, walk_tb
from types import CoroutineType, TracebackType
from typing import Any

from aiogpu._compiler.codes import RESUMABLE
from aiogpu._errors import logger
from aiogpu._runtime.blocks import Segment
from aiogpu._runtime.frames import is_from
from aiogpu._runtime.streams import Event

_lock = threading.RLock()  # any thread may fail a launch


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
        "_spoilt",
        "failed_late",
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
    _spoilt: list[Segment]
    failed_late: bool  # whether later work may have been queued before its error was known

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
        with _lock:
            if self._error is not None:
                return
            self._error, self._traceback, self._spoilt = error, error.__traceback__, []
            self.failed_late = self.segment.event is not None
            self._failures.unseen[self._number] = self
            self.spoil(self.segment)
        self._failures.report()

    def spoil(self, segment: Segment) -> None:
        """Mark what a segment wrote as garbage, until somebody has seen this launch's error."""
        with _lock:
            if self._number in self._failures.unseen:
                segment.failure = self
                self._spoilt.append(segment)

    def _lost(self) -> bool:
        """Whether a device fault came first, which its task hears of anyway."""
        raise NotImplementedError

    def is_seen(self) -> bool:
        """Whether its error has been raised somewhere, or logged."""
        return self._number not in self._failures.unseen

    def see(self) -> BaseException | None:
        """The exception, without the frames that earlier awaiters added to it."""
        if self._error is None:
            return None
        with _lock:
            if self._failures.unseen.pop(self._number, None) is not None:
                while self._spoilt:
                    self._spoilt.pop().failure = None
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

    def spoiler(self, sources: Iterable[Segment]) -> Outcome | None:
        """The unseen failure that has made garbage of what these finished segments wrote."""
        for source in sources:
            if source.failure is not None:
                return source.failure  # type: ignore[return-value]
            if self.unseen and source.event and (failed := self._kernel_before(source.event)):
                return failed
        return None

    def _kernel_before(self, end: Event) -> Outcome | None:
        """A kernel's failure shows only later, when others may have read its output already."""
        return self.oldest(
            lambda failed: (
                failed.failed_late
                and failed.event.stream is end.stream
                and failed.event.seq <= end.seq
            )
        )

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
        with _lock:
            return next((f for f in self.unseen.values() if not f._awaiters and wanted(f)), None)
