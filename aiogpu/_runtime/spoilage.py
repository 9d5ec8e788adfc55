"""Follows a failed launch's garbage from array to array, also before the failure is known.

A segment's `failure` is a failed launch, a `Doubt` or a `Guess`, and passes to those that use it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import ContextVar

from aiogpu._runtime.blocks import Failure, Segment, failures_about
from aiogpu._runtime.failures import Clock, Failures, Outcome, lock
from aiogpu._runtime.streams import Stream

_POLL_EVERY = 64  # segments in doubt. A program that never awaits must not pile them up

_careless: ContextVar[tuple[Failures, ...]] = ContextVar("aiogpu.careless", default=())


class Doubt:
    """Stands for a failure that the device has yet to report, until `settle`."""

    __slots__ = ("failed", "_segments", "_heirs", "_unsettled")

    def __init__(self, segment: Segment, *causes: Doubt) -> None:
        """With `causes`, it settles once they have."""
        self.failed: Outcome | None = None
        self._segments = [segment]
        self._heirs: list[Doubt] = []
        self._unsettled = len(causes) or 1
        with lock:
            failures_about.add(id(self))
            for cause in causes:
                cause._heirs.append(self)
            earlier, segment.failure = segment.failure, self
            if isinstance(earlier, Outcome):
                self.suspect(earlier)
            elif isinstance(earlier, Doubt) and not causes:
                Doubt(segment, earlier, self)

    def spoil(self, segment: Segment) -> None:
        with lock:
            if not self._unsettled:
                if self.failed is not None:
                    self.failed.spoil(segment)
            elif (earlier := segment.failure) is None:
                segment.failure = self
                self._segments.append(segment)
            elif not isinstance(earlier, Doubt):
                Doubt(segment, self)
            elif earlier is not self:
                Doubt(segment, earlier, self)
            due = self._segments[:1] if len(self._segments) % _POLL_EVERY == 0 else ()
        for first in due:
            first.pending()

    def meet(self, segment: Segment, failed: Outcome) -> None:
        if failed is not self.failed:
            Doubt(segment, self).suspect(failed)

    def suspect(self, failed: Outcome) -> None:
        """It stands for one failure at a time, and ends with the one that was seen last."""
        if self.failed is not None and not self.failed.is_seen(Clock.now):
            self.failed.suspect(failed)
        elif self.failed is None or not failed.is_seen(self.failed._seen_at):
            self.failed = failed
            failed.hand_over_to(self)

    def settle(self) -> None:
        """From any thread, before later events count as reached."""
        todo = [self]
        with lock:
            for doubt in todo:
                doubt._unsettled -= 1
                if not doubt._unsettled:
                    todo += doubt._close()

    def culprit(self) -> Outcome | None:
        return self.failed

    def ends_with(self, failed: Outcome) -> bool:
        return False

    def _close(self) -> list[Doubt]:
        failed, heirs = self.failed, self._heirs
        for segment in self._segments:
            if segment.failure is self:  # otherwise an heir has it
                segment.failure = None
                if failed is not None:
                    failed.spoil(segment)
        if failed is not None:
            for heir in heirs:
                heir.suspect(failed)
        self._segments, self._heirs = [], []
        failures_about.discard(id(self))
        return heirs


class Guess:
    """A function raised, and may have been meant to write these arrays, or only to read them.

    They hold no garbage. So only its own task, and those that it starts later, must not go on.
    """

    __slots__ = ("_failed",)

    def __init__(self, failed: Outcome, segment: Segment) -> None:
        self._failed = failed
        others = [each for each in _careless.get() if each.unseen and each is not failed._failures]
        _careless.set((*others, failed._failures))
        failed.spoil(segment)
        segment.failure = self

    def spoil(self, segment: Segment) -> None:
        if self.concerns_the_caller():
            self._failed.spoil(segment)

    def meet(self, segment: Segment, failed: Outcome) -> None:
        segment.failure = None
        failed.spoil(segment)

    def suspect(self, failed: Outcome) -> None:
        pass

    def culprit(self) -> Outcome:
        return self._failed

    def ends_with(self, failed: Outcome) -> bool:
        return failed is self._failed

    def concerns_the_caller(self) -> bool:
        return self._failed._failures in _careless.get()


def check_later(outcome: Outcome, stream: Stream, check: Callable[[], object]) -> None:
    """Call `check` after the stream's work so far. If it raises, the launch has failed."""
    doubt = Doubt(outcome.segment)

    def call() -> None:
        try:
            check()
        except Exception as error:
            outcome.fail(error)
        doubt.settle()

    stream.then(call)


def suspects(sources: Iterable[Segment]) -> list[Failure]:
    """What may have spoilt these writes, as far as a read that is queued now is concerned."""
    return [
        failure
        for source in sources
        if (failure := source.failure) is not None
        and (not isinstance(failure, Guess) or failure.concerns_the_caller())
    ]


def error_among(suspected: Iterable[Failure], since: int) -> BaseException | None:
    """Once that read is done. An error that was raised before `since` no longer counts."""
    for each in suspected:
        failed: Outcome | None = each.culprit()
        if failed is not None and not failed.is_seen(since):
            return failed.see()
    return None
