"""Makes sure that a launch's exception is seen, even if nobody awaits the launch."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from traceback import walk_stack, walk_tb
from types import TracebackType

from aiogpu._errors import logger
from aiogpu._runtime.backend import Outcome
from aiogpu._runtime.frames import is_from

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Fallible(Outcome):
    """An outcome that tells its task when it fails."""

    __slots__ = ("_failures", "_number", "_awaiters", "_error", "_traceback")

    _failures: Failures
    _number: int  # of the launch, within its task
    _awaiters: int
    _error: BaseException | None
    _traceback: TracebackType | None

    def fail(self, error: BaseException) -> None:
        self._error, self._traceback = error, error.__traceback__
        self._failures.unseen[self._number] = self
        self._failures.report()

    def _lost(self) -> bool:
        """Whether a device fault came first, which its task hears of anyway."""
        raise NotImplementedError

    def _see(self) -> BaseException | None:
        """The exception, without the frames that earlier awaiters added to it."""
        if self._error is None:
            return None
        self._failures.unseen.pop(self._number, None)
        _clear_our_frames(self._traceback)
        return self._error.with_traceback(self._traceback)


def _clear_our_frames(traceback: TracebackType | None) -> None:
    """They refer to the launch, and that cycle would leave its arrays to the collector."""
    callers = walk_stack(traceback.tb_frame) if traceback else ()
    for frame, _ in [*walk_tb(traceback), *callers]:
        if is_from(frame, "aiogpu.") and not frame.f_code.co_flags & _RESUMABLE:
            with contextlib.suppress(RuntimeError):  # it is still running
                frame.clear()


class Failures:
    """The failed launches of one task that nobody has looked at. Any thread may add one."""

    __slots__ = ("launched", "unseen", "closed")

    def __init__(self) -> None:
        self.launched = 0
        self.unseen: dict[int, Fallible] = {}
        self.closed = False

    def take(self, up_to: int | None = None) -> BaseException | None:
        """The exception of the oldest one that no awaiter is about to see."""
        failed = next(self._pop(self.launched if up_to is None else up_to), None)
        return None if failed is None else failed._see()

    def close(self) -> None:
        self.closed = True
        self.report()

    def report(self) -> None:
        """Log the failures if the task is no longer there to raise them."""
        if self.closed and self.unseen:
            for failed in self._pop(self.launched):
                if not failed._lost():
                    message = "The launch of %s failed, and nobody awaited it"
                    logger.error(message, failed.name, exc_info=failed._see())

    def _pop(self, up_to: int) -> Iterator[Fallible]:
        for number, failed in list(self.unseen.items()):
            if number <= up_to and not failed._awaiters and self.unseen.pop(number, 0) is failed:
                yield failed
