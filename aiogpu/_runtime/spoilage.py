"""Follows a failed launch's garbage from array to array, also before the failure is known."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import ContextVar

from aiogpu._runtime.blocks import Failure, Segment
from aiogpu._runtime.failures import Failures, Outcome
from aiogpu._runtime.marks import Doubt, Garbage
from aiogpu._runtime.streams import Stream

_careless: ContextVar[tuple[Failures, ...]] = ContextVar("aiogpu.careless", default=())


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

    def suspect(self, garbage: Garbage) -> None:
        pass

    def culprit(self) -> Outcome:
        return self._failed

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


def culprit_among(suspected: Iterable[Failure | Outcome], since: int) -> Outcome | None:
    """Once that read is done. An error that was raised before `since` no longer counts."""
    for each in suspected:
        failed: Outcome | None = each if isinstance(each, Outcome) else each.culprit()
        if failed is not None and not failed.is_seen(since):
            return failed
    return None


def error_among(suspected: Iterable[Failure | Outcome], since: int) -> BaseException | None:
    failed = culprit_among(suspected, since)
    return None if failed is None else failed.see()
